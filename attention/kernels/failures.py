"""Describes a kernel that can't be imported or that raises.

A failure is a text. Its first line ends a sentence whose subject is the backend, and any other lines are a traceback.
"""

import traceback


def describe_failure(summary: str, error: BaseException) -> str:
    """Returns the summary with the error's first line, and below it the whole traceback with its chained causes."""
    first_line = traceback.format_exception_only(error)[0].strip().partition("\n")[0]
    return f"{summary} ({first_line})\n{''.join(traceback.format_exception(error)).rstrip()}"


def extend_summary(failure: str, ending: str) -> str:
    """Adds to a failure's first line, so that advice isn't hidden below a traceback."""
    summary, newline, details = failure.partition("\n")
    return summary + ending + newline + details
