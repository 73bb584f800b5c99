"""`jax.jit` for the small programs that load weights and make empty arrays. A later process doesn't trace them."""

import functools
import inspect
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.backend import register_backend_cache
from jax.sharding import Sharding, make_single_device_sharding
from jax.stages import Compiled

from .disk_cache import DiskCache


class StoredJit:
    """A jitted function that is kept on disk. It must depend on its arguments alone, and take its arrays first."""

    def __init__(self, function: Callable[..., Any], static: Sequence[str], donate: Sequence[str]) -> None:
        functools.update_wrapper(self, function)
        self._name = function.__name__
        self._module = function.__module__
        self._signature = inspect.signature(function)
        self._num_arrays = len(self._signature.parameters) - len(static)
        self._jitted = jax.jit(function, static_argnames=static, donate_argnames=donate)
        self._compile = functools.lru_cache(maxsize=256)(self._load_or_compile)
        register_backend_cache(self._compile, function.__name__)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        arrays, static = self._split(arguments, keywords)
        leaves = jax.tree.leaves(arrays)
        if any(isinstance(leaf, jax.core.Tracer) for leaf in leaves) or not any(map(_sharding_of, leaves)):
            return self._jitted(*arrays, *static)
        return self.compile(*arrays, *static)(*arrays)

    def compile(self, *arguments: Any) -> Compiled:
        """Compiles for these arrays or shapes, of which at least one must be placed on its devices."""
        arrays, static = self._split(arguments, {})
        leaves, structure = jax.tree.flatten(arrays)
        return self._compile(tuple(map(_shape_of, leaves)), structure, static)

    def _split(self, arguments: Sequence[Any], keywords: dict[str, Any]) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        bound = self._signature.bind(*arguments, **keywords)
        bound.apply_defaults()
        return bound.args[: self._num_arrays], bound.args[self._num_arrays :]

    def _load_or_compile(self, shapes: tuple[Any, ...], structure: Any, static: tuple[Hashable, ...]) -> Compiled:
        sharding = next(shape.sharding for shape in shapes if shape.sharding is not None)
        return DiskCache.from_settings().prepare(
            self._name.lstrip("_"),
            (self._module, shapes, structure, static),
            devices_of(sharding),
            lambda: self._jitted.lower(*structure.unflatten(shapes), *static),
        )()


def stored_jit(*, static: Sequence[str] = (), donate: Sequence[str] = ()) -> Callable[[Callable[..., Any]], StoredJit]:
    return functools.partial(StoredJit, static=static, donate=donate)


def zeros(shape: Sequence[int], dtype: Any, place: jax.Device | Sharding) -> jax.Array:
    return make_array(jnp.zeros, shape, dtype, place)


def make_array(make: Callable[..., Any], shape: Sequence[int], dtype: Any, place: jax.Device | Sharding) -> jax.Array:
    """Runs `make(shape, dtype)` on a device or a mesh, as a stored program."""
    sharding = place if isinstance(place, Sharding) else make_single_device_sharding(place)
    return _compile_maker(make, tuple(map(int, shape)), jnp.dtype(dtype), sharding)()


def devices_of(sharding: Sharding) -> list[jax.Device]:
    """Returns a sharding's devices, in the order in which a program runs on them."""
    return list(sharding.mesh.devices.flat if isinstance(sharding, jax.NamedSharding) else sharding.device_set)


@functools.lru_cache(maxsize=256)
def _compile_maker(make: Callable[..., Any], shape: tuple[int, ...], dtype: Any, sharding: Sharding) -> Compiled:
    def lower() -> Any:
        return jax.jit(make, static_argnums=(0, 1), out_shardings=sharding).lower(shape, dtype)

    return DiskCache.from_settings().prepare("array", (make, shape, dtype, sharding), devices_of(sharding), lower)()


register_backend_cache(_compile_maker, "jax-runner's new arrays")


def _shape_of(leaf: Any) -> jax.ShapeDtypeStruct:
    kind = leaf if isinstance(leaf, jax.ShapeDtypeStruct) else jax.typeof(leaf)
    return jax.ShapeDtypeStruct(kind.shape, kind.dtype, weak_type=kind.weak_type, sharding=_sharding_of(leaf))


def _sharding_of(leaf: Any) -> Sharding | None:
    """Returns a placed value's sharding, or None for a value that goes wherever the other arguments are."""
    is_placed = leaf.committed if isinstance(leaf, jax.Array) else isinstance(leaf, jax.ShapeDtypeStruct)
    return leaf.sharding if is_placed else None
