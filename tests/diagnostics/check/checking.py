"""What the tests of `jax-runner check` share: an H100's machine as it would be found, and a way to run tasks."""

from jax_runner.diagnostics.check.figures import with_comparisons
from jax_runner.diagnostics.check.schedule import JobCapacity
from jax_runner.diagnostics.check.worker import run_tasks

H100 = {
    "platform": "gpu",
    "device": "NVIDIA H100 80GB HBM3",
    "num_devices": 1,
    "compute_capability": "9.0",
    "free_gib": 78.5,
    "host_gib": 128,
    "models": ["Llama-3.1-8B", "Llama-3.2-1B"],
    "backends": ["hopper", "portable", "xla"],
}
H100_CAPACITY = JobCapacity(cores=16, processes=42, gib=66)


def results_of(*tasks):
    """Runs the tasks of jobs in this process, and returns their results by name, compared with a made-up card."""
    results = [result for own in tasks for result in run_tasks(own)]
    assert [result.get("traceback") or result.get("error") for result in results] == [None] * len(results)
    card = {"name": "card", "copy_gb_per_s": 2, "matmul_tflop_per_s": 4}
    return {result["name"]: with_comparisons(result, [card, *results], "cpu") for result in results}
