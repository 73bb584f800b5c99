"""A GPU on which the real `LLM` starts at published sizes. Its arrays hold nothing but a place in `bfc.Allocator`.

The settings are read by the installed JAX's own code, and the engine's arrays come in their real order and sizes. Only
what needs a compiler is assumed: the work space, and the passing arrays of the kernels' trial and of the autotuner.
"""

import contextlib
import functools
import json
import math
import os
import types
from unittest import mock

import jax
import numpy as np
from jaxlib.xla_client import generate_pjrt_gpu_plugin_options

from jax_runner import LLM
from jax_runner.diagnostics.inspect.cards import CARDS
from jax_runner.entrypoints import assembly
from jax_runner.models.loading import layout, weights
from jax_runner.runner import kernel_backends
from jax_runner.runner.device import allocator, driver, startup
from jax_runner.runner.distributed import placement
from jax_runner.runner.memory import sizing, weight_store
from tests.runner import bfc
from tests.support.shapes import SHAPES

MIB = 1 << 20
GIB = 1 << 30
CONTEXT_BYTES = 512 * MIB  # CUDA's own, outside the allocator
TRIAL_BYTES = (8 * MIB, 8 * MIB, 40 * MIB)
WORK_BYTES_PER_WIDTH = 832 << 10  # 3.25 GiB for Llama-3.1-8B, about what `inspect` counts
VARIABLES = (
    "XLA_CLIENT_MEM_FRACTION",
    "XLA_PYTHON_CLIENT_MEM_FRACTION",
    "XLA_PYTHON_CLIENT_PREALLOCATE",
    "XLA_PYTHON_CLIENT_ALLOCATOR",
)
# Whether this JAX has the reservation that grows. It is asked, so that the engine's test of the version is checked.
with mock.patch.dict(os.environ, clear=True):
    CAN_GROW = "memory_fraction_policy" in generate_pjrt_gpu_plugin_options()

_abstract_model = functools.cache(weights.abstract_model)


class Array:
    def __init__(self, gpu, shape, dtype):
        self.shape = shape
        self.dtype = np.dtype(dtype)
        self.nbytes = math.prod(shape) * self.dtype.itemsize
        self.sharding = gpu
        self._chunk = None
        try:
            self._chunk = gpu.allocator.allocate(self.nbytes)
        except bfc.OutOfMemory as error:
            raise jax.errors.JaxRuntimeError(f"RESOURCE_EXHAUSTED: {error}") from None

    def __del__(self):
        if self._chunk is not None:
            self.sharding.allocator.free(self._chunk)

    def block_until_ready(self):
        return self


class ModelledGpu:
    platform = "gpu"
    device_kind = "modelled"
    local_hardware_id = 0

    def __init__(self, card, monkeypatch, folder):
        total = CARDS[card].memory_bytes
        self.card = bfc.Card(total, total - CONTEXT_BYTES)
        self.allocator = None  # until JAX starts
        self._folder = folder
        for name in VARIABLES:
            monkeypatch.delenv(name, raising=False)
        self._stand_in_for_the_machine(monkeypatch)
        self._stand_in_for_arrays(monkeypatch)

    @property
    def held(self):
        """The share of the card that JAX has taken from the driver."""
        return self.allocator.pool_bytes / self.card.total

    def start_jax(self):
        if self.allocator is None:
            options = generate_pjrt_gpu_plugin_options() | (jax.config.jax_pjrt_client_create_options or {})
            assert CAN_GROW or "memory_fraction_policy" not in options, "the plugin would refuse to start"
            policy = options.get("memory_fraction_policy", str(options.get("memory_fraction", 0.75)))
            size = float(policy.removesuffix("+")) * self.card.total
            if options.get("preallocate", True):
                limit = self.card.total if policy.endswith("+") else size
                self.allocator = bfc.Allocator(self.card, limit, initial=size, from_top=CAN_GROW)
            else:
                self.allocator = bfc.Allocator(self.card, size)
        return self

    def memory_stats(self):
        return self.allocator.stats()

    def array(self, size):
        return Array(self, (int(size),), np.uint8)

    def engine(self, model, **options):
        folder = self._folder / model
        folder.mkdir(exist_ok=True)
        (folder / "config.json").write_text(json.dumps(SHAPES[model]))
        return LLM(folder, load_format="dummy", skip_tokenizer_init=True, use_tqdm_on_load=False, **options)

    def step(self, llm):
        """Allocates as a step does. The work space is taken in one piece, which is the hardest way."""
        llm.wake_up()
        self.array(llm.engine.runner.plan.working_bytes)

    def _stand_in_for_the_machine(self, monkeypatch):
        def try_backend(layer, name, device, **options):
            self._pass_through(TRIAL_BYTES)
            return layer

        def compile_programs(plan, compile_all):
            # The autotuner has operands of its own for the largest product, the head's.
            config = plan.config
            self._pass_through([2 * config.vocab_size * config.hidden_size, 4 * 256 * config.vocab_size])
            return WORK_BYTES_PER_WIDTH * config.hidden_size

        monkeypatch.setattr(startup, "_has_started", lambda: self.allocator is not None)
        monkeypatch.setattr(startup, "_default_device", self.start_jax)
        monkeypatch.setattr(startup, "has_cuda_plugin", lambda only: True)
        monkeypatch.setattr(driver, "status", lambda: driver.Status(works=True))
        monkeypatch.setattr(driver, "memory", lambda ordinal: driver.CardMemory(self.card.total, self.card.free))
        monkeypatch.setattr(jax, "local_devices", lambda backend: [self])
        monkeypatch.setattr(jax, "default_device", lambda device: contextlib.nullcontext())
        monkeypatch.setattr(kernel_backends, "select_backend", try_backend)
        monkeypatch.setattr(assembly, "_compile_ahead", lambda programs, plan: None)
        monkeypatch.setattr(sizing, "working_bytes", compile_programs)
        monkeypatch.setattr(weights, "abstract_model", _abstract_model)  # only to save time

    def _stand_in_for_arrays(self, monkeypatch):
        def put(leaf):
            return leaf if isinstance(leaf, Array) else Array(self, leaf.shape, leaf.dtype)

        def to_host(array):
            return np.broadcast_to(np.zeros((), array.dtype), array.shape)

        for module in (allocator, layout, placement):
            monkeypatch.setattr(module, "zeros", lambda shape, dtype, device: Array(self, shape, dtype))
        monkeypatch.setattr(jax, "device_put", lambda tree, device: jax.tree.map(put, tree))
        monkeypatch.setattr(weights, "_random_tensor", lambda seed, mean, shape: Array(self, shape, np.float32))
        monkeypatch.setattr(layout, "write_at", lambda weight, *others: weight)  # it is donated
        monkeypatch.setattr(weight_store, "np", types.SimpleNamespace(array=to_host, ndarray=np.ndarray))

    def _pass_through(self, sizes):
        """Holds arrays of these sizes together, and frees them."""
        list(map(self.array, sizes))
