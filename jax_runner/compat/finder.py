"""Makes the modules that `names.py` lists. Each imports a name when it is first asked for, so none waits for JAX."""

import functools
import importlib.abc
import importlib.util
import pkgutil
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from .names import MODULES


def _with_parents(path: str) -> list[str]:
    parent = path.rpartition(".")[0]
    return [*_with_parents(parent), path] if parent else [path]


_PATHS = frozenset(path for module in MODULES for path in _with_parents(module))


class MirrorFinder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        return ModuleSpec(fullname, self, is_package=True) if fullname in _PATHS else None

    def exec_module(self, module: ModuleType) -> None:
        names = list(MODULES.get(module.__name__, ()))
        vars(module).update(
            __all__=[name for name in names if not name.startswith("_")],
            __dir__=names.copy,
            __getattr__=functools.partial(_attribute, module.__name__),
        )


_FINDER = MirrorFinder()


def install() -> None:
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)
    root = importlib.util.module_from_spec(ModuleSpec("vllm", _FINDER, is_package=True))
    _FINDER.exec_module(root)
    sys.modules["vllm"] = root


def is_mirror(module: ModuleType) -> bool:
    return getattr(module, "__loader__", None) is _FINDER


def resolve(module: str, name: str) -> Any:
    target = MODULES.get(module, {}).get(name)
    if target is None:
        raise AttributeError(f"jax-runner stands in for vLLM, and has no {module}.{name}")
    return pkgutil.resolve_name(target)


def _attribute(module: str, name: str) -> Any:
    path = f"{module}.{name}"
    # Code relies on vLLM's having imported its own modules, as in `import vllm; vllm.outputs.RequestOutput`.
    return importlib.import_module(path) if path in _PATHS else resolve(module, name)
