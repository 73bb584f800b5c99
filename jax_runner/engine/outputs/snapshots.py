"""Fields that hold the start of a growing list, and copy it only if they are read.

`llm_engine.step` returns each request's whole output at every step. Copying it would cost the square of its length, and
sharing the list would change the outputs that a caller has kept.
"""

from typing import Any


class _WithDictionary:
    """It owns the real `__dict__`, which the subclass's property would otherwise hide."""


class SnapshotFields(_WithDictionary):
    __slots__ = ("_uncopied",)
    _uncopied: dict[str, tuple[list[Any], int]]  # by field, its list and the length that the list had

    def __getattr__(self, name: str) -> Any:
        """Python calls it only for an attribute that isn't set."""
        if name == "_uncopied" or name not in getattr(self, "_uncopied", ()):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        values, length = self._uncopied[name]
        return super().__dict__.setdefault(name, values[:length])

    @property
    def __dict__(self) -> dict[str, Any]:  # type: ignore[override]
        """So that `vars`, `copy` and `pickle` see every field."""
        for name in getattr(self, "_uncopied", ()):
            getattr(self, name)
        return super().__dict__

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__


def set_snapshots(owner: SnapshotFields, **lists: list[Any]) -> None:
    """Sets these fields to the lists as they are now. Afterwards, the lists may only grow."""
    owner._uncopied = {name: (values, len(values)) for name, values in lists.items()}
    for name in lists:
        delattr(owner, name)
