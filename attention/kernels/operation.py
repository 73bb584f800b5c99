"""Chooses an operation's backend for a shape and a device."""

import dataclasses
import operator
import warnings
from collections.abc import Callable, Iterable, Iterator

import jax

from .backends import KERNEL_SETS, KernelBackend, compute_capability, import_kernels, named_kernels, unsupported_reason
from .failures import describe_failure, extend_summary
from .trial import Trial, try_on_device

type TrialRunner = Callable[..., str | None]  # like `operator.call`; the engine's remembers passes between processes


@dataclasses.dataclass(frozen=True)
class Operation[Shape, Backend: KernelBackend]:
    """An operation that has a module for each of its sets of kernels.

    Its `xla` module takes every shape. The others, `mosaic.hopper` and `mosaic.portable`, have
    `unsupported_reason(shape)`, which returns why they can't run the shape, or None if they can.

    The sets are considered in order of preference, from the named backend's on. "auto" starts with Mosaic's on a GPU,
    and is XLA on a CPU. One rule holds for all operations:

    | The backend                          | Named                  | Not named              |
    |--------------------------------------|------------------------|------------------------|
    | doesn't fit the shape or the device  | a warning, and go on   | go on                  |
    | can't be imported or fails its trial | ValueError             | a warning, and go on   |

    A named backend gives way because one option names the backend for all of a model's operations.
    """

    name: str  # for messages
    package: str  # holds the modules
    backend_type: type[Backend]
    trials: Callable[[Shape, Backend], Iterable[Trial]]
    kernel_sets: tuple[str, ...] = KERNEL_SETS  # the modules that exist

    def select(
        self, shape: Shape, name: str = "auto", device: jax.Device | None = None, run_trial: TrialRunner = operator.call
    ) -> Backend:
        """Returns a backend that works on the device, which is JAX's first by default. A CPU runs no trials."""
        device = device or jax.local_devices()[0]
        capability = compute_capability(device)
        for backend in self._fitting(shape, name, capability):
            if capability is None:
                break
            backend = dataclasses.replace(backend, num_sms=getattr(device, "core_count", backend.num_sms))
            trials = () if backend.name == "xla" else self.trials(shape, backend)
            failures = (run_trial(try_on_device, trial, device) for trial in trials)
            if not (failure := next(filter(None, failures), None)):
                break
            self._report_failure(name, backend.kernels, failure)
        return backend

    def first_choice(self, shape: Shape, name: str, capability: str | None) -> Backend:
        """Returns the backend that `select` would try first on a GPU of this compute capability (None: a CPU)."""
        return next(self._fitting(shape, name, capability))

    def candidates(self, shape: Shape, name: str, capability: str | None) -> list[Backend]:
        """Returns all the backends that `select` could take, without warning of the others. The last is XLA."""
        preferred = _preferred(name, capability)
        usable = [kernels for kernels in preferred if not self.unsupported_reason(shape, kernels, capability)]
        return [self.backend_type.for_capability(kernels, capability) for kernels in usable]

    def unsupported_reason(self, shape: Shape, name: str, capability: str | None) -> str | None:
        """Returns why none of the named backend's sets fits and can be imported, or None if one is usable."""
        examined = (self._examine(shape, kernels, capability) for kernels in named_kernels(name, capability))
        reasons = [misfit or import_failure for misfit, import_failure in examined]
        return reasons[-1] if all(reasons) else None

    def _fitting(self, shape: Shape, name: str, capability: str | None) -> Iterator[Backend]:
        """Yields the usable backends in order. The others are reported only when they are reached."""
        for kernels in _preferred(name, capability):
            misfit, import_failure = self._examine(shape, kernels, capability)
            if import_failure:
                self._report_failure(name, kernels, import_failure)
            elif not misfit:
                yield self.backend_type.for_capability(kernels, capability)
            elif name != "auto" and kernels == named_kernels(name, capability)[-1]:
                warnings.warn(f"the {name} {self.name} backend {misfit}; taking the next", stacklevel=4)

    def _examine(self, shape: Shape, kernels: str, capability: str | None) -> tuple[str | None, str | None]:
        """Returns why the kernels don't fit, and why they can't be imported. At most one of them is not None."""
        if kernels not in self.kernel_sets:
            return "has no kernels", None
        try:
            import_kernels(self.package, kernels)
        except Exception as error:  # a name that Pallas has dropped is an AttributeError
            return None, describe_failure(f"can't be imported with JAX {jax.__version__}", error)
        return unsupported_reason(self.package, shape, kernels, capability), None

    def _report_failure(self, name: str, kernels: str, failure: str) -> None:
        if name in ("mosaic", kernels):
            scope = "" if self.name == "attention" else f" for {self.name} layers"
            raise ValueError(extend_summary(f"attention_backend={name!r}{scope} {failure}", "; use 'auto' or 'xla'"))
        summary = f"the mosaic {self.name} backend, with its {kernels} kernels, {failure}"
        warnings.warn(extend_summary(summary, "; trying the next"), stacklevel=4)


def _preferred(name: str, capability: str | None) -> tuple[str, ...]:
    first = "xla" if name == "auto" and capability is None else named_kernels(name, capability)[0]
    return KERNEL_SETS[KERNEL_SETS.index(first) :]
