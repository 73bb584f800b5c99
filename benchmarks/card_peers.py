"""The jobs in which card.py's peers do the work that `jax-runner check` times."""

import json
import os
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from jax_runner.diagnostics.check.jobs import CheckJob
from jax_runner.diagnostics.check.parts import quantized_token_counts
from jax_runner.diagnostics.check.parts.batches import Batch, even_batches, timed_heads, uneven_batches
from jax_runner.diagnostics.check.parts.defaults import start_case, step_case
from jax_runner.diagnostics.check.parts.dummy_engine import sizes_for
from jax_runner.diagnostics.check.parts.experts import expert_workload
from jax_runner.diagnostics.check.parts.quantized import layer_case, layer_workload
from jax_runner.diagnostics.check.worker import Result
from jax_runner.diagnostics.shapes import SHAPES
from jax_runner.models.matmul.suite import FP8_BY_CHANNEL

# By batch, for the 8B model. The larger adds its cache, and the activations of all its prompts at once.
_TRANSFORMERS_GIB = (18, 30)
_DECODE_STEPS = 128  # on a CPU too, where fewer would take less time than two runs differ by
_FINDING = "import importlib.util, sys; print(*(name for name in sys.argv[1:] if not importlib.util.find_spec(name)))"


class Peers(NamedTuple):
    machine: Result
    torch_python: str
    vllm_python: str
    scratch: Path

    def flashinfer(self) -> list[CheckJob]:
        """Returns a job for prefill and one for decode, so that nvcc builds their kernels side by side."""
        if not self._capability:
            return [_skipping("flashinfer", "it needs an NVIDIA GPU")]
        batches = even_batches(self._capability) + uneven_batches(self._capability)
        groups = [one for one in batches if one.prompt_len], [one for one in batches if not one.prompt_len]
        jobs = [
            CheckJob("flashinfer", "attention:time_flashinfer", [self._described(group)], gib=3, turn_seconds=5)
            for group in groups
        ]
        return _if_installed(jobs, self.torch_python, "torch", "flashinfer")

    def sdpa(self) -> list[CheckJob]:
        batches = self._described(even_batches(self._capability))
        job = CheckJob("pytorch", "attention:time_sdpa", [batches], gib=3, turn_seconds=5)
        return _if_installed([job], self.torch_python, "torch")

    def products(self) -> list[CheckJob]:
        return _if_installed(list(self._product_jobs()), self.torch_python, "torch")

    def transformers(self) -> list[CheckJob]:
        """Returns a job for each batch but a GPU's largest, whose static cache would not fit beside the other jobs."""
        jobs = [
            CheckJob("transformers", "steps:time_transformers", [self._config_folder(), decode], gib, turn_seconds=15)
            for decode, gib in zip(self._decodes(), _TRANSFORMERS_GIB, strict=False)
        ]
        return _if_installed(jobs, self.torch_python, "torch", "transformers")

    def vllm(self) -> list[CheckJob]:
        length = sizes_for(self._capability).long_prompt
        prefill = {"case": step_case(self._model, "prefill", 1, length), "length": length}
        cold = self._config_folder(), start_case(self._model, "cold"), self._decodes(), [prefill], False
        warm = self._config_folder(), start_case(self._model, "warm"), [], [], True
        variables = {"VLLM_CACHE_ROOT": str(self.scratch / "vllm"), "VLLM_NO_USAGE_STATS": "1"}
        jobs = [
            CheckJob("vllm", "steps:time_vllm", arguments, turn_seconds=seconds, is_exclusive=True, variables=variables)
            for arguments, seconds in ((cold, 160), (warm, 60))
        ]
        return _if_installed(jobs, self.vllm_python, "vllm")

    @property
    def _capability(self) -> str | None:
        return self.machine["compute_capability"]

    @property
    def _model(self) -> str:
        return self.machine["models"][0]

    def _product_jobs(self) -> Iterator[CheckJob]:
        experts = expert_workload(self._capability)
        sizes = {name: getattr(experts.shape, name) for name in ("num_experts", "hidden_size", "intermediate_size")}
        sizes |= {name: getattr(experts, name) for name in ("top_k", "num_layers", "num_calls")}
        cases = {f"experts, {name}": num_tokens for name, num_tokens in experts.cases.items()}
        yield CheckJob("pytorch", "products:time_experts", [sizes, cases], gib=4, turn_seconds=8)
        layer = layer_workload(self._capability)
        for count in quantized_token_counts(self.machine):
            names = {"bfloat16": layer_case("bfloat16", count), "fp8": layer_case(FP8_BY_CHANNEL, count)}
            yield CheckJob(
                "pytorch", "products:time_layers", [layer.matrices, layer.num_layers, count, names], turn_seconds=3
            )

    def _described(self, batches: list[Batch]) -> list[dict[str, Any]]:
        config = timed_heads(self._capability)
        heads = {name: getattr(config, name) for name in ("num_heads", "num_kv_heads", "head_dim", "page_size")}
        return [
            {name: getattr(batch, name) for name in ("case", "query_lens", "seq_lens", "num_layers")}
            | {"pages": batch.shuffled_pages(config.page_size), **heads}
            for batch in batches
        ]

    def _decodes(self) -> list[dict[str, Any]]:
        size = sizes_for(self._capability)
        lengths = {"context": size.long_context, "steps": _DECODE_STEPS}
        return [
            {"case": step_case(self._model, "decode", batch, size.long_context), "batch": batch, **lengths}
            for batch in size.target_batches
        ]

    def _config_folder(self) -> str:
        folder = self.scratch / "model"
        folder.mkdir(exist_ok=True)
        (folder / "config.json").write_text(json.dumps(SHAPES[self._model] | {"model_type": "llama"}))
        return str(folder)


def _if_installed(jobs: list[CheckJob], python: str, *modules: str) -> list[CheckJob]:
    """Returns the jobs, set to run in that Python, or one that reports the peer as skipped."""
    # Another Python must not see this one's packages.
    paths = filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")])
    variables = {"PYTHONPATH": os.pathsep.join(paths), "HF_HUB_OFFLINE": "1"}
    command = [python, "-P", "-c", _FINDING, *modules]
    found = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, timeout=10, check=False)
    if found.returncode:
        return [_skipping(jobs[0].part, f"{python} doesn't run: {found.stderr}")]
    if missing := found.stdout.split():
        return [_skipping(jobs[0].part, f"{python} lacks {' and '.join(missing)}")]
    return [
        job._replace(function=f"peers.{job.function}", python=python, variables=variables | dict(job.variables))
        for job in jobs
    ]


def _skipping(part: str, reason: str) -> CheckJob:
    return CheckJob(part, "peers:skip", [part, reason], gib=0)
