"""Fields that hold the start of a growing list or text, and copy it only if they are read.

`llm_engine.step` returns each request's whole output at every step. Copying it would cost the square of its length, and
sharing the list would change the outputs that a caller has kept.
"""

from typing import Any

type Prefix = tuple[Any, int]  # something that can be sliced and only ever grows, and the length that it had


class _WithDictionary:
    """The owner of the real `__dict__`, which the subclass's property would otherwise hide."""


class LazyFields(_WithDictionary):
    __slots__ = ("_uncopied",)
    _uncopied: dict[str, Prefix]  # by field

    def __getattr__(self, name: str) -> Any:
        """Copies a field at its first use. Python calls this only for an attribute that isn't set."""
        if name == "_uncopied" or name not in getattr(self, "_uncopied", ()):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        values, length = self._uncopied[name]
        return super().__dict__.setdefault(name, values[:length])

    @property
    def __dict__(self) -> dict[str, Any]:  # type: ignore[override]
        """All fields, copied first, so that `vars`, `copy` and `pickle` see them."""
        for name in getattr(self, "_uncopied", ()):
            getattr(self, name)
        return super().__dict__

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__


def with_lazy_fields[Owner: LazyFields](owner: Owner, prefixes: dict[str, Prefix]) -> Owner:
    """Puts the prefixes in place of the fields that they are named after."""
    owner._uncopied = prefixes
    for name in prefixes:
        delattr(owner, name)
    return owner
