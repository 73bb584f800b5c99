"""A runner in plain Python. Its pages hold whole contexts rather than keys, and it checks all that it reads."""

import dataclasses
import itertools
import threading
import types
import zlib

from jax_runner import SamplingParams
from jax_runner.engine.core import EngineCore
from jax_runner.engine.intake import Intake
from jax_runner.engine.llm_engine import LLMEngine
from jax_runner.engine.records import Limits, SampledBatch
from jax_runner.engine.scheduler import Scheduler
from jax_runner.runner.buckets import Dispatcher

VOCAB_SIZE = 12
EOS = 0


def next_token(context):
    return zlib.crc32(bytes(context)) % VOCAB_SIZE


def solo_run(prompt, max_tokens, ignore_eos, max_model_len):
    tokens = list(prompt)
    while len(tokens) < min(len(prompt) + max_tokens, max_model_len):
        tokens.append(next_token(tokens))
        if tokens[-1] == EOS and not ignore_eos:
            break
    return tokens[len(prompt) :]


class FakeRunner:
    num_programs = 0
    is_intact = True

    def __init__(self, limits, threshold):
        self.limits, self.threshold, self.lock = limits, threshold or limits.max_model_len, threading.RLock()
        self.slots, self.cache, self.batches = {}, {}, []

    def check_weights(self):
        pass

    def drop_buffers(self):
        self.slots, self.cache = {}, {}

    def execute(self, batch):
        self.batches.append(batch)
        assert len(set(batch.slots)) == len(batch.slots) <= self.limits.max_num_seqs
        assert min(batch.query_lens) > 0 and sum(batch.query_lens) <= self.limits.max_num_batched_tokens
        for one in batch.admissions:
            self.slots[one.slot] = types.SimpleNamespace(
                tokens=list(one.token_ids), pages=one.pages, computed=one.num_computed, prefill=len(one.token_ids)
            )
        rows = [self.slots[slot] for slot in batch.slots]
        for table, slot, entry, page in batch.new_pages:
            assert slot in batch.slots and entry == len(self.slots[slot].pages[table])
            self.slots[slot].pages[table].append(page)
        num_prefills = sum(row.computed < row.prefill for row in rows)
        assert batch.has_prefill == (num_prefills > 0)
        assert num_prefills <= (self.limits.max_num_prefills or len(rows))

        for row, count in zip(rows, batch.query_lens, strict=True):
            for table, position in itertools.product(range(len(row.pages)), range(row.computed, row.computed + count)):
                self.cache[self.place(row, table, position)] = self.key(row, table, position)
        # As on the device, all writes come before any read.
        for row, count in zip(rows, batch.query_lens, strict=True):
            for table, window in enumerate(self.limits.windows):
                for position in range(max(0, row.computed - window + 1) if window else 0, row.computed + count):
                    assert self.cache[self.place(row, table, position)] == self.key(row, table, position)
            row.computed += count
        sampled = [self.sample(row) for row in rows]
        assert all(token is None for token in sampled[batch.num_sampled_rows :])
        return types.SimpleNamespace(num_input_tokens=0, result=lambda: SampledBatch(sampled, None, None, {}))

    def place(self, row, table, position):
        entry, offset = divmod(position, self.limits.page_size)
        assert 0 <= row.pages[table][entry] < self.limits.num_pages
        return row.pages[table][entry], offset

    def key(self, row, table, position):
        """All that a real key depends on."""
        is_long = row.prefill > self.threshold
        assert position < (self.limits.max_model_len - 1 if is_long else self.threshold)
        return table, bytes(row.tokens[: position + 1]), is_long

    def sample(self, row):
        if row.computed < row.prefill:
            return None
        row.tokens.append(next_token(row.tokens))
        return row.tokens[-1]


class FakeEngine:
    def __init__(
        self,
        *,
        pages=16,
        page_size=4,
        seqs=4,
        budget=16,
        threshold=None,
        prefix_caching=True,
        overlap=True,
        buckets=None,
        windows=(None,),
        prefills=None,
    ):
        self.limits = Limits(
            max_model_len=1,
            max_num_seqs=seqs,
            max_num_batched_tokens=budget,
            page_size=page_size,
            num_blocks=pages,
            max_logprobs=0,
            windows=windows,
            max_num_prefills=prefills,
        )
        longest = max(n for n in range(300) if self.limits.pages_needed(n) <= self.limits.num_pages)
        self.limits = dataclasses.replace(self.limits, max_model_len=longest)
        self.runner = FakeRunner(self.limits, threshold)
        dispatcher = Dispatcher(max_num_seqs=seqs, max_num_batched_tokens=budget, token_buckets=buckets or [budget])
        self.scheduler = Scheduler(self.limits, prefix_caching, threshold, dispatcher.tokens_to_take)
        self.core = EngineCore(self.runner, self.scheduler, overlap)
        intake = Intake(
            tokenizer=None,
            vocab_size=VOCAB_SIZE,
            eos_ids=frozenset([EOS]),
            max_model_len=self.limits.max_model_len,
            max_logprobs=0,
            seed=0,
        )
        self.engine = LLMEngine(self.core, intake)
        self.expected, self.finished = {}, {}

    def add(self, name, prompt, max_tokens, ignore_eos=True, n=1):
        params = SamplingParams(n=n, max_tokens=max_tokens, ignore_eos=ignore_eos)
        self.engine.add_request(name, {"prompt_token_ids": prompt}, params)
        self.expected[name] = solo_run(prompt, max_tokens, ignore_eos, self.limits.max_model_len)

    def abort(self, name):
        self.engine.abort_request(name)
        if name not in self.finished:
            self.expected.pop(name, None)

    def step(self):
        self.finished |= {result.request_id: result for result in self.engine.step() if result.finished}
        holdings = [residence.holding for residence in self.scheduler.running.values()]
        held = {
            page for one in holdings for pages, at in zip(one.tables, one.firsts, strict=True) for page in pages[at:]
        }
        assert len(held) + self.scheduler.tables.pool.num_free == self.limits.num_pages

    def drain(self):
        """Runs to the end, and compares every request with its solo run."""
        for _ in range(5000):
            if not self.engine.has_unfinished_requests():
                break
            self.step()
        assert self.finished.keys() == self.expected.keys()
        for name, result in self.finished.items():
            assert [output.token_ids for output in result.outputs] == [self.expected[name]] * len(result.outputs)
        assert self.scheduler.tables.pool.num_free == self.limits.num_pages
