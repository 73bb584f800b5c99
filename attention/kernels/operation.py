"""Chooses an operation's backend for a shape and a device."""

import dataclasses
import operator
import warnings
from collections.abc import Callable, Iterable, Iterator

import jax

from .backends import (
    BACKENDS,
    KernelBackend,
    check_backend_name,
    compute_capability,
    import_kernels,
    unsupported_reason,
)
from .failures import describe_failure, extend_summary
from .trial import Trial, try_on_device

type TrialRunner = Callable[..., str | None]  # like `operator.call`; the engine's remembers passes between processes


@dataclasses.dataclass(frozen=True)
class Operation[Shape, Backend: KernelBackend]:
    """An operation that has a module of kernels for each of its backends.

    Its `xla` module takes every shape. Each other module has `unsupported_reason(shape, capability)`, which returns why
    it can't run the shape on a GPU of that compute capability (None: a CPU), or None if it can.

    Backends are considered in order of preference, from the named one on. "auto" starts at the first on a GPU, and is
    XLA on a CPU. One rule holds for all operations:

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
    backends: tuple[str, ...] = BACKENDS  # the modules that exist
    prefers_xla: Callable[[Shape], bool] = lambda shape: False  # whether "auto" takes XLA for the shape on a GPU too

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
            self._report_failure(backend.name, failure, is_named=backend.name == name)
        return backend

    def first_choice(self, shape: Shape, name: str, capability: str | None) -> Backend:
        """Returns the backend that `select` would try first on a GPU of this compute capability (None: a CPU)."""
        return next(self._fitting(shape, name, capability))

    def candidates(self, shape: Shape, name: str, capability: str | None) -> list[Backend]:
        """Returns all the backends that `select` could take, without warning of the others. The last is XLA."""
        names = self._preferred(shape, name, capability)
        usable = [option for option in names if not self.unsupported_reason(shape, option, capability)]
        return [self.backend_type.for_capability(option, capability) for option in usable]

    def unsupported_reason(self, shape: Shape, name: str, capability: str | None) -> str | None:
        """Returns why the backend doesn't fit or can't be imported, or None if it is usable."""
        misfit, import_failure = self._examine(shape, name, capability)
        return misfit or import_failure

    def _preferred(self, shape: Shape, name: str, capability: str | None) -> tuple[str, ...]:
        if name == "auto":
            return ("xla",) if capability is None or self.prefers_xla(shape) else BACKENDS
        check_backend_name(name)
        return BACKENDS[BACKENDS.index(name) :]

    def _fitting(self, shape: Shape, name: str, capability: str | None) -> Iterator[Backend]:
        """Yields the usable backends in order. The others are reported only when they are reached."""
        for option in self._preferred(shape, name, capability):
            misfit, import_failure = self._examine(shape, option, capability)
            if import_failure:
                self._report_failure(option, import_failure, is_named=option == name)
            elif not misfit:
                yield self.backend_type.for_capability(option, capability)
            elif option == name:
                warnings.warn(f"the {name} {self.name} backend {misfit}; taking the next", stacklevel=4)

    def _examine(self, shape: Shape, name: str, capability: str | None) -> tuple[str | None, str | None]:
        """Returns why the backend doesn't fit, and why it can't be imported. At most one of them is not None."""
        check_backend_name(name)
        if name not in self.backends:
            return "has no kernels", None
        try:
            import_kernels(self.package, name)
        except Exception as error:  # a name that Pallas has dropped is an AttributeError
            return None, describe_failure(f"can't be imported with JAX {jax.__version__}", error)
        return unsupported_reason(self.package, shape, name, capability), None

    def _report_failure(self, name: str, failure: str, is_named: bool) -> None:
        if is_named:
            scope = "" if self.name == "attention" else f" for {self.name} layers"
            raise ValueError(extend_summary(f"attention_backend={name!r}{scope} {failure}", "; use 'auto' or 'xla'"))
        warnings.warn(extend_summary(f"the {name} {self.name} backend {failure}", "; trying the next"), stacklevel=4)
