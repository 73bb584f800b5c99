"""Not vLLM: importing this puts `jax_runner.compat`'s modules in its place."""

import importlib.util
import sys
from pathlib import Path

if importlib.util.find_spec("jax_runner") is None:  # `python -m jax_runner run`, in a checkout that isn't installed
    sys.path.append(str(Path(__file__).parents[4]))

from jax_runner.compat.finder import install

install()
