"""What an admission leaves in the logits processors' tables, against counting in NumPy."""

import dataclasses

import jax
import numpy as np

from jax_runner.engine.records import NO_LORA, Admission, LogitsProcessorParams, SamplingValues
from jax_runner.runner import model_runner
from jax_runner.runner.step.admission import pack_admissions
from jax_runner.runner.step.processor_tables import admit_token_counts
from jax_runner.runner.step.program import jitted
from jax_runner.sampling.logits_processors import IN_PROMPT, ONE_OUTPUT
from tests import reference
from tests.support.helpers import generate, greedy


def admission(slot, token_ids, processors):
    return Admission(slot, token_ids, [[]], 0, len(token_ids), NO_LORA, None, SamplingValues(0, 0, 0, 1, 0), processors)


def test_histories_of_several_uploads_replace_what_their_slots_held(llm):
    plan, rng = llm.engine.runner.plan, np.random.default_rng(0)
    limits, vocab = dataclasses.replace(plan.limits, max_model_len=20_000), plan.config.vocab_size
    lengths = {2: (700, 9_000), 0: (8_500, 8_513), 3: (3, 3)}  # by slot: the prompt, and that with the replayed output
    histories = {slot: rng.zipf(1.5, length) % vocab for slot, (_, length) in lengths.items()}
    admissions = [admission(1, [5, 6], None)]
    for slot, (prompt_len, _) in lengths.items():
        admissions.append(admission(slot, histories[slot].tolist(), LogitsProcessorParams(prompt_len=prompt_len)))

    tables = jax.tree.map(lambda table: jax.numpy.full(table.shape, 7, table.dtype), plan.processor_tables)
    uploads = list(pack_admissions(admissions, limits, plan.slot_fields))
    for upload in uploads:
        tables = jitted(admit_token_counts, plan.spec)(tables, upload)

    assert len(uploads) == 3
    assert all((table[1] == 7).all() for table in tables)
    for slot, (prompt_len, _) in lengths.items():
        in_prompt = np.isin(np.arange(vocab), histories[slot][:prompt_len])
        counts = np.bincount(histories[slot][prompt_len:], minlength=vocab)
        np.testing.assert_array_equal(tables.token_stats[slot], in_prompt * IN_PROMPT + counts * ONE_OUTPUT)
        assert not tables.bias[slot].any() and (tables.word_tokens[slot] == vocab).all()


def test_penalties_alone_upload_no_row_of_the_vocabulary_and_keep_no_earlier_rules(llm, monkeypatch):
    case = reference.load("llama")[1]
    [forced] = generate(llm, [case["prompt"]], greedy(max_tokens=3, allowed_token_ids=[70]))
    assert forced.token_ids == [70] * 3
    monkeypatch.delattr(model_runner, "pack_rules")
    [output] = generate(llm, [case["prompt"]], greedy(max_tokens=5, presence_penalty=1e-6))
    assert output.token_ids == case["tokens"][:5]
