"""An engine's programs as they become ready: from memory, from disk or from the compiler."""

import functools
import logging
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
from jax.extend.backend import register_backend_cache
from jax.stages import Compiled
from tqdm.auto import tqdm

from ..compilation.disk_cache import DiskCache
from ..compilation.fingerprint import settings
from ..compilation.threads import Compilation, Queue, compiler_threads
from ..utils import interrupts
from .distributed.placement import Placement
from .forward import run_model
from .plan import RunnerPlan
from .programs import all_programs, model_program, shapes_to_lower
from .step.buckets import Mode
from .step.program import ProgramKey, jitted
from .step.spec import ProgramSpec

logger = logging.getLogger("jax_runner")


class CompiledPrograms:
    """Compiles the programs that programs.py lists for a plan, and raises RuntimeError for any other."""

    def __init__(self, plan: RunnerPlan, placement: Placement) -> None:
        self._plan = plan
        self._placement = placement
        self._listed = set(all_programs(plan))
        self._disk = DiskCache.from_settings()
        self._compilations: dict[ProgramKey, Compilation] = {}
        self._reported: set[ProgramKey] = set()
        self._queues: list[Queue] = []
        weakref.finalize(self, _clear, self._queues)

    @property
    def ready(self) -> list[ProgramKey]:
        return [key for key, one in list(self._compilations.items()) if one.compiled is not None]

    def get(self, key: ProgramKey) -> Callable[..., Any]:
        """Returns a program. If it isn't ready, it goes to the front of the queue and this waits for it."""
        compilation = self._compilation(key)
        return compilation.compiled or compiler_threads.wait(compilation)

    def get_all(self, keys: Sequence[ProgramKey], progress: bool = False) -> list[Compiled]:
        """Compiles programs side by side. Ctrl-C ends the wait, and drops those that haven't started."""
        compilations = self._compilations_of(keys)
        queue = compiler_threads.submit(compilations)
        try:
            waiting = tqdm(compilations, "Compiling", unit=" programs", disable=not progress)
            return [compiler_threads.wait(compilation, interrupts.deliver) for compilation in waiting]
        finally:
            queue.clear()

    def start(self, keys: Iterable[ProgramKey]) -> None:
        """Queues programs to compile in the background."""
        self._queues.append(compiler_threads.submit(self._compilations_of(keys)))

    def hurry(self, keys: Iterable[ProgramKey]) -> bool:
        """Starts to compile the programs that aren't ready, without waiting. Returns whether all are ready."""
        missing = [one for one in self._compilations_of(keys) if one.compiled is None]
        for compilation in missing:
            compiler_threads.hurry(compilation)
        return not missing

    def choose[Option](
        self, options: Iterable[Option], programs_of: Callable[[Option], list[ProgramKey]], waits: bool
    ) -> Option:
        """Returns the first option. If its programs aren't ready and `waits` is false, a ready one stands in."""
        options = iter(options)
        own = next(options)
        if self.hurry(programs_of(own)) or waits:
            return own
        for key in set(programs_of(own)) - self._reported:
            if (compilation := self._compilations[key]).has_failed:
                self._reported.add(key)
                logger.error("%s can't be compiled, so a slower program stands in", key, exc_info=compilation.error)
        ready = set(self.ready)
        return next((other for other in options if ready.issuperset(programs_of(other))), own)

    def stop(self) -> None:
        """Empties the queues. On a GPU it waits for the running compilations, whose autotuners hold memory."""
        _clear(self._queues)
        for compilation in list(self._compilations.values()):
            if compilation.is_running and self._plan.spec.platform == "gpu":
                compilation.ended.wait()

    def _compilations_of(self, keys: Iterable[ProgramKey]) -> list[Compilation]:
        return list(map(self._compilation, keys))

    def _compilation(self, key: ProgramKey) -> Compilation:
        if (compilation := self._compilations.get(key)) is None:
            # The variants that return inner layers' states are too many to list, so each counts as its bucket's.
            listed_as = model_program(key.static[0]) if key.program is run_model else key
            if listed_as not in self._listed:
                raise RuntimeError(f"{key} is not one of this engine's programs")
            spec = self._plan.spec
            leaves, structure = jax.tree.flatten(shapes_to_lower(self._plan, key))
            compilation = _shared_compilation(
                key, spec, tuple(leaves), structure, self._placement.device, self._disk, settings()
            )
            self._compilations[key] = compilation
        return compilation


class EagerPrograms(CompiledPrograms):
    """The programs under `enforce_eager`: the model is never traced, and the others compile at their first call."""

    def __init__(self, plan: RunnerPlan, placement: Placement) -> None:
        super().__init__(plan, placement)
        self._jitted = functools.cache(lambda key: jitted(key.program, plan.spec, *key.static))

    def get(self, key: ProgramKey) -> Callable[..., Any]:
        return key.program.bind(self._plan.spec, *key.static) if key.program is run_model else self._jitted(key)

    def _compilations_of(self, keys: Iterable[ProgramKey]) -> list[Compilation]:
        return []


def programs_for(plan: RunnerPlan, placement: Placement) -> CompiledPrograms:
    return (EagerPrograms if plan.dispatcher.mode is Mode.EAGER else CompiledPrograms)(plan, placement)


def _clear(queues: list[Queue]) -> None:
    for queue in queues:
        queue.clear()


# Engines of the same shape share programs, so building one again in a notebook compiles nothing.
@functools.lru_cache(maxsize=256)
def _shared_compilation(
    key: ProgramKey,
    spec: ProgramSpec,
    leaves: tuple[Any, ...],
    structure: Any,
    device: jax.Device,
    disk: DiskCache,
    jax_settings: tuple[str, ...],
) -> Compilation:
    program, static = key
    devices = [device] if spec.mesh is None else list(spec.mesh.devices.flat)
    if spec.mesh is None:
        sharding = jax.sharding.make_single_device_sharding(device)
        leaves = tuple(leaf.update(sharding=sharding) for leaf in leaves)

    def lower() -> jax.stages.Lowered:
        with jax.default_device(device):  # Pallas takes its target from this
            return jitted(program, spec, *static).lower(*structure.unflatten(leaves))

    description = program.function.__module__, static, spec, leaves, structure
    options = functools.partial(program.compiler_options, spec, *static)
    return Compilation(functools.partial(disk.prepare, program.name, description, devices, lower, options))


register_backend_cache(_shared_compilation, "jax-runner's programs")
