"""The class for each kind of model, which is all that the runner knows of the kinds."""

import re

import numpy as np
import pytest

from jax_runner.models.registry import resolve_model
from jax_runner.runner import plan
from jax_runner.runner.distributed.partitions import BY_DEVICE, BY_REPLICA
from jax_runner.runner.model_states import model_state_for
from jax_runner.runner.model_states.decoder import DecoderModelState
from jax_runner.runner.model_states.encoder_decoder import EncoderDecoderModelState
from jax_runner.runner.model_states.encoder_only import EncoderOnlyModelState
from jax_runner.runner.model_states.interface import EncoderBucket
from jax_runner.runner.programs import covering_programs, sizing_programs
from jax_runner.runner.step.program import ProgramKey, like_weights, program
from jax_runner.runner.step.request_state import SlotField
from tests import reference
from tests.support.helpers import ROOT, as_prompt, generate
from tests.support.shapes import SHAPES


@pytest.mark.parametrize(
    ("model", "kind"),
    [("tiny", DecoderModelState), ("MiniLM-L6", EncoderOnlyModelState), ("Whisper-large-v3", EncoderDecoderModelState)],
)
def test_each_kind_of_model_gets_its_class(model, kind):
    _, config = resolve_model(SHAPES[model], "auto", on_gpu=False)
    assert type(model_state_for(config)) is kind


def test_no_other_code_on_the_device_side_asks_for_the_kind():
    folders = [ROOT / "jax_runner" / name for name in ("runner", "diagnostics/inspect")]
    paths = [ROOT / "jax_runner/entrypoints/assembly.py", *(path for one in folders for path in one.rglob("*.py"))]
    asking = [path for path in paths if re.search(r"config\.encoder\b|is_bidirectional|encoder_len", path.read_text())]
    assert {path.parent.name for path in asking} == {"model_states"}


def test_a_new_kind_brings_its_own_program_and_slot_fields(make_llm, monkeypatch):
    @program(
        arrays={"weights": like_weights, "cache": BY_DEVICE, "upload": BY_REPLICA}, donate=["cache"], returns=BY_DEVICE
    )
    def encode_pictures(spec, *, weights, cache, upload):
        return cache

    key = ProgramKey(encode_pictures)
    packed = []

    def pack(admissions):
        packed.extend(one.token_ids for one in admissions)
        return np.zeros(3, np.float32)

    class WithPictures(DecoderModelState):
        def slot_fields(self, limits):
            return {
                "length": SlotField(lambda one: len(one.token_ids)),
                "first_two": SlotField(lambda one: one.token_ids[:2], (2,)),
            }

        def encoder_buckets(self, spec, limits):
            return [EncoderBucket(key, pack, limits.max_num_seqs, num_input_tokens=3, layers=(), backend="xla")]

        def needs_encoding(self, admission):
            return True

    monkeypatch.setattr(plan, "model_state_for", WithPictures)
    case = reference.load("llama")[1]
    llm = make_llm(max_num_seqs=1)
    assert generate(llm, as_prompt(case))[0].token_ids == case["tokens"]

    runner = llm.engine.runner
    extras = runner.device_state.buffers.state.extras
    assert (extras["length"].tolist(), extras["first_two"].tolist()) == ([len(case["prompt"])], [case["prompt"][:2]])
    assert packed == [case["prompt"]]
    assert key in set(runner.programs.ready) & set(covering_programs(runner.plan)) & set(sizing_programs(runner.plan))
