"""Real checkpoints, for the tests that skip without them."""

import contextlib
import functools
import os
import threading

import pytest

from tests.reference import SMOLLM2

PATIENCE_SECONDS = 10


def require_checkpoint(name):
    """Downloads it, or finds it in the cache. Where `CI` is set, one that is missing is an error."""
    from jax_runner.models.checkpoint.checkpoint import Checkpoint

    in_ci = bool(os.environ.get("CI"))
    if not in_ci and not hub_answers():
        _go_offline()
    try:
        Checkpoint(name).weight_files()
    except ValueError as error:
        if in_ci:
            raise
        pytest.skip(f"needs the Hub or a filled cache: {error}")
    return name


@functools.cache
def hub_answers():
    """Where packets are dropped, the Hub's client would wait for minutes, and a name lookup heeds no timeout."""
    from huggingface_hub import HfApi

    answers = []

    def ask():
        with contextlib.suppress(Exception):  # the HTTP client's errors share no base with the Hub's
            answers.append(HfApi().model_info(SMOLLM2, timeout=PATIENCE_SECONDS))

    thread = threading.Thread(target=ask, daemon=True)
    thread.start()
    thread.join(PATIENCE_SECONDS)
    return bool(answers)


def _go_offline():
    from huggingface_hub import constants

    constants.HF_HUB_OFFLINE = True
    os.environ["HF_HUB_OFFLINE"] = "1"  # for child processes
