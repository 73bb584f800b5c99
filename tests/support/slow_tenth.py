"""A pytest plugin that keeps a tenth of the selected cases, so that CI runs every slow one over some commits."""

import time

import pytest


def pytest_addoption(parser):
    parser.addoption("--tenth-for", metavar="HASH", help="run the tenth of the cases that this commit's hash chooses")
    parser.addoption("--skip-after", type=float, metavar="UNIX_TIME", help="skip the cases that would start later")


def chosen_tenth(config):
    """Returns the tenth's number, from 0 to 9, or None if all cases run."""
    commit = config.getoption("tenth_for")
    return None if commit is None else int(commit, 16) % 10


def pytest_report_header(config):
    tenth = chosen_tenth(config)
    return [] if tenth is None else [f"tenth {tenth} of the cases; to run it again: --tenth-for {tenth}"]


@pytest.hookimpl(trylast=True)  # after -m and -k have selected
def pytest_collection_modifyitems(config, items):
    tenth = chosen_tenth(config)
    if tenth is not None:
        # Neighbours cost about the same, so taking every tenth case gives tenths of about equal length.
        config.hook.pytest_deselected(items=[item for index, item in enumerate(items) if index % 10 != tenth])
        items[:] = items[tenth::10]


@pytest.hookimpl(tryfirst=True)  # before any fixture is built
def pytest_runtest_setup(item):
    deadline = item.config.getoption("skip_after")
    if deadline is not None and time.time() > deadline:
        pytest.skip("the time of --skip-after has passed")
