"""Makes programs of functions. On a mesh, every device runs the whole function on its own part of each argument.

A parameter's name says how it lies on the mesh, and whether it is donated. A function returns its donated ones first.
"""

import dataclasses
import functools
import inspect
import math
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import Mesh, PartitionSpec

from ..models.config import SHARD_AXES
from .programs import sample_adjusted_tokens, sample_tokens
from .spec import ProgramSpec

BY_DEVICE, BY_REPLICA, BY_SHARD = jax.P(("data", *SHARD_AXES)), jax.P("data"), jax.P(SHARD_AXES)
_DONATED = ("cache", "state", "tables")
_FEW_ROWS = 16


# Engines of the same shape share programs, so building one again in a notebook compiles nothing.
@functools.lru_cache(maxsize=256)
def jitted(function: Callable[..., Any], spec: ProgramSpec, *static: Any) -> Any:
    """With its leading arguments fixed."""
    program, names = functools.partial(function, spec, *static), _parameters(function, static)
    donated = [index for index, name in enumerate(names) if name in _DONATED]
    if spec.mesh is not None:
        program = _on_every_device(program, spec, names)
    program.__name__ = function.__name__  # type: ignore[attr-defined]
    return jax.jit(program, donate_argnums=donated, compiler_options=_compiler_options(function, spec, static))


def _compiler_options(function: Callable[..., Any], spec: ProgramSpec, static: tuple[Any, ...]) -> dict[str, Any]:
    """A small sampler leaves the head's product to XLA.

    Held to cuBLAS, it would take 32 MiB of scratch, and for one row JAX 0.11 would copy the whole head to float32.
    """
    if function in (sample_tokens, sample_adjusted_tokens):
        rows, _ = static
        if rows * spec.decode_query_len <= _FEW_ROWS:
            return dataclasses.replace(spec, uses_cublas=False).compiler_options
    return spec.compiler_options


def lay_out(function: Callable[..., Any], spec: ProgramSpec, static: tuple[Any, ...], *arguments: Any) -> Any:
    """The shapes that a program takes, from those of one device."""
    if spec.mesh is None:
        return arguments
    names = _parameters(function, static)
    partitions = jax.tree.broadcast(tuple(_partition(name, spec) for name in names), arguments)
    return jax.tree.map(functools.partial(on_mesh, spec.mesh), arguments, partitions)


def on_mesh(mesh: Mesh, local: Any, partition: PartitionSpec) -> Any:
    """The shape of the whole array. One that is on the mesh already stays as it is."""
    if isinstance(getattr(local, "sharding", None), jax.NamedSharding):
        return local
    shape = list(local.shape)
    for axis, names in enumerate(partition):
        shape[axis] *= math.prod(mesh.shape[name] for name in jax.tree.leaves(names))
    return jax.ShapeDtypeStruct(shape, local.dtype, sharding=jax.NamedSharding(mesh, partition))


def _parameters(function: Callable[..., Any], static: tuple[Any, ...]) -> list[str]:
    parameters = list(inspect.signature(function).parameters.values())[1 + len(static) :]
    return [parameter.name for parameter in parameters if parameter.default is parameter.empty]


def _partition(name: str, spec: ProgramSpec) -> Any:
    if name == "draft_weights":
        return list(spec.draft_model.partitions if spec.draft_model else ())
    return {"weights": list(spec.partitions), "cache": BY_DEVICE, "shards": BY_SHARD}.get(name, BY_REPLICA)


def _on_every_device(function: Callable[..., Any], spec: ProgramSpec, names: list[str]) -> Any:
    """A replica's devices all compute the same tokens and state, so only the cache differs among them."""
    has_cache = "cache" in names

    def cache_apart(*arguments: Any) -> tuple[Any, Any]:
        results = function(*arguments)
        return (results[0], results[1:]) if has_cache else (None, results)

    in_specs, out_specs = tuple(_partition(name, spec) for name in names), (BY_DEVICE, BY_REPLICA)
    mapped = jax.shard_map(cache_apart, mesh=spec.mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False)

    def program(*arguments: Any) -> Any:
        cache, others = mapped(*arguments)
        return (cache, *others) if has_cache else others

    return program
