import gc
import os
import shutil

import pytest
from hypothesis import settings

from tests.reference import SMOLLM2
from tests.support import tiny, tiny_encoders
from tests.support.hub import require_checkpoint

pytest_plugins = [f"tests.support.{name}" for name in ("memory_maps", "missing_packages", "slow_tenth", "time_limit")]

settings.register_profile("seeded", derandomize=True, database=None, deadline=None)
settings.load_profile("seeded")

# Test processes share a GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# With fewer threads, interpreted Mosaic kernels would keep to one warpgroup, unlike those that ship.
os.environ.setdefault("PJRT_NPROC", "4")


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.path.name != "test_hosts.py")  # the longest, which would otherwise end alone
    items.sort(key=lambda item: item.get_closest_marker("clears_caches") is not None)


@pytest.fixture(scope="session", autouse=True)
def device(tmp_path_factory):
    """Starts JAX as the engine would, with a compilation cache that lasts for this run only."""
    import jax

    from jax_runner.runner.device.startup import open_device
    from tests.support.races import detect_races

    own = tmp_path_factory.getbasetemp()
    folder = (own.parent if "PYTEST_XDIST_WORKER" in os.environ else own) / "compiled"
    os.environ["JAX_COMPILATION_CACHE_DIR"] = str(folder)
    jax.config.update("jax_num_cpu_devices", 4)
    jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.02)
    detect_races()
    # Compiling takes most of the tests' time, and this halves it. Child processes compile as a user's would.
    with pytest.MonkeyPatch.context() as patch:
        if not shutil.which("nvidia-smi"):
            patch.setenv("XLA_FLAGS", "--xla_backend_optimization_level=0", prepend=" ")
        device = open_device(0.75)
        jax.jit(abs)(1)  # XLA reads its flags once
    gc.freeze()  # or every full collection would walk all of JAX again
    return device


@pytest.fixture(autouse=True)
def skip_without_gpu(request, device):
    if request.node.get_closest_marker("gpu") and device.platform != "gpu":
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture(scope="session")
def checkpoints(tmp_path_factory):
    """The folders of the tiny checkpoints, by name."""
    root = tmp_path_factory.mktemp("checkpoints")
    return {name: tiny.write_checkpoint(root / name, config) for name, config in tiny.CONFIGS.items()}


@pytest.fixture(scope="session")
def encoders(tmp_path_factory):
    """The same, for those that pool or transcribe."""
    root = tmp_path_factory.mktemp("encoders")
    return {name: tiny_encoders.write_checkpoint(root / name, name) for name in tiny_encoders.CONFIGS}


@pytest.fixture(scope="session")
def adapters(tmp_path_factory):
    """Requests for the tiny adapters, by name."""
    from jax_runner import LoRARequest

    root = tmp_path_factory.mktemp("adapters")
    return {name: LoRARequest(name, 1, tiny.write_adapter(root / name, name)) for name in tiny.ADAPTERS}


@pytest.fixture(scope="session")
def make_llm(checkpoints):
    """Builds an engine from a tiny checkpoint's name or a folder. Engines with these defaults share two programs."""
    from jax_runner import LLM

    def make(model="llama", **options):
        defaults = {"dtype": "float32", "max_num_seqs": 4, "token_buckets": [32], "use_tqdm_on_load": False}
        if not options.keys() & {"kv_cache_memory_bytes", "gpu_memory_utilization"}:
            defaults["num_gpu_blocks_override"] = 64
        return LLM(checkpoints.get(model, model), **defaults | options)

    return make


@pytest.fixture(scope="session")
def smollm2():
    return require_checkpoint(SMOLLM2)


@pytest.fixture
def compilations(monkeypatch):
    """A list that grows by one whenever JAX compiles a program or loads one from disk."""
    import jax

    from jax_runner.compilation import disk_cache

    events = []
    load = disk_cache._load
    monkeypatch.setattr(disk_cache, "_load", lambda *arguments: events.append("loaded") or load(*arguments))

    def listen(event, duration, **details):
        if event == "/jax/core/compile/backend_compile_duration":
            events.append(details.get("fun_name"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield events
    jax.monitoring.unregister_event_duration_listener(listen)


@pytest.fixture
def llm(make_llm):
    return make_llm()
