"""vLLM's module paths, for code that imports them. docs/vllm.md describes them.

`site/` holds a package named `vllm`, with a version. Python finds it only once that folder is on its path, which child
processes inherit. `names.py` lists the modules, and `finder.py` makes them.
"""

import sys
from pathlib import Path
from typing import Any

from .finder import is_mirror, resolve

SITE = str(Path(__file__).with_name("site"))


def enable() -> None:
    """Makes `import vllm` find jax-runner from now on, even if vLLM is installed."""
    imported = sys.modules.get("vllm")
    if imported is not None and not is_mirror(imported):
        raise RuntimeError("vLLM itself is already imported; restart Python, and call enable() before `import vllm`")
    if SITE not in sys.path:
        sys.path.insert(0, SITE)


def __getattr__(name: str) -> Any:
    """Gives this package the names of `vllm` itself."""
    return resolve("vllm", name)
