"""Quantizing, adapters and saving, where no process has all of a weight."""

import sys
from pathlib import Path

import jax
import pytest

from jax_runner import LLM
from jax_runner.models import save_adapter
from tests import reference
from tests.models.saving.test_saving import TENSORS, assert_equal, stored
from tests.models.training.test_lora import with_tiny_adapter
from tests.runner.test_hosts import run_on_two_hosts
from tests.support.helpers import assert_matches


def main(port, process, checkpoint, folder):
    jax.distributed.initialize(f"127.0.0.1:{port}", 2, int(process), coordinator_bind_address=f"127.0.0.1:{port}")
    options = {"max_num_seqs": 2, "token_buckets": [32], "num_gpu_blocks_override": 16, "tensor_parallel_size": 4}
    LLM(checkpoint, **options).save_pretrained(Path(folder, "model"))
    llm = LLM(checkpoint, quantization="fp8", enable_lora=True, **options)
    with pytest.raises(RuntimeError if int(process) else ValueError, match="weights that this save would lose"):
        llm.save_pretrained(Path(folder, "model"))
    llm.sleep(level=2)
    llm.update_weights(Path(folder, "model"))
    llm.wake_up()
    adapted = with_tiny_adapter(llm.model, "lora-all")
    assert_matches(llm, reference.load_quantized("llama-to-fp8+lora-all"), loras=llm.load_adapter("policy", adapted))
    save_adapter(adapted, Path(folder, "adapter"))


@pytest.mark.slow
def test_two_hosts_save_quantize_and_take_an_adapter(checkpoints, tmp_path):
    statuses, logs = run_on_two_hosts(__name__, tmp_path, checkpoints["llama"], tmp_path)
    assert statuses == [0, 0], "".join(logs)
    assert_equal(stored(tmp_path / "model"), TENSORS)
    assert len(stored(tmp_path / "adapter")) == 2 * 7 * 2


if __name__ == "__main__":
    main(*sys.argv[1:])
