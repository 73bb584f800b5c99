"""An OpenAI-compatible server. `protocol/` and `parsers/` don't use HTTP, so batch files need no `server` extra."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .running import RunningServer, bind, start_server

__all__ = ["RunningServer", "bind", "start_server"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        return getattr(importlib.import_module(".running", __name__), name)
    except ModuleNotFoundError as error:
        message = f'the server needs {error.name}; install it with pip install ".[server]" in a clone of jax-runner'
        raise ModuleNotFoundError(message, name=error.name) from error
