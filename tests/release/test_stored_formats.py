"""What users have stored stays valid: the tokens that a seed gave, and checkpoints of the NNX state."""

import jax
import pytest
from flax import nnx

from jax_runner import SamplingParams
from tests.release import FIRST

SEEDED = [
    {"temperature": 1.0},  # its seed comes from the engine's, so the engine must be new
    {"temperature": 0.8, "seed": 1, "min_p": 0.05},
    {"temperature": 1.2, "seed": 2, "top_k": 20, "top_p": 0.9, "n": 2},
    {"seed": 3, "repetition_penalty": 1.5, "frequency_penalty": -0.8, "presence_penalty": 0.3, "logit_bias": {7: 2}},
]


def test_seeded_tokens(llm):
    params = [SamplingParams(**settings, max_tokens=24, ignore_eos=True) for settings in SEEDED]
    results = llm.generate([[5, 6, 7, 5, 6]] * len(params), params, use_tqdm=False)
    found = [" ".join(map(str, output.token_ids)) for result in results for output in result.outputs]
    assert found == FIRST["seeded_tokens"]["llama"]


@pytest.mark.parametrize("name", FIRST["states"])
def test_the_paths_and_shapes_of_the_models_state(make_llm, name):
    leaves = jax.tree.leaves_with_path(nnx.state(make_llm(name).model))
    found = {jax.tree_util.keystr(path): f"{leaf.dtype}{list(leaf.shape)}" for path, leaf in leaves}
    assert found == FIRST["states"][name]
