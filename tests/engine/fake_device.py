"""A runner in plain Python. Its pages and states hold whole contexts, and it checks all that it reads."""

import dataclasses
import itertools
import random
import threading
import types
import zlib

import numpy as np

from jax_runner import LoRARequest, SamplingParams
from jax_runner.engine.core import EngineCore
from jax_runner.engine.inputs.input_processor import InputProcessor
from jax_runner.engine.llm_engine import EngineModelConfig, LLMEngine
from jax_runner.engine.records import ABSENT, NO_LORA, NON_FINITE, REJECTED, Limits, RoutingShape, SampledBatch
from jax_runner.engine.scheduler.router import ReplicaRouter
from jax_runner.engine.scheduler.scheduler import Scheduler
from jax_runner.runner.step.buckets import Dispatcher

VOCAB_SIZE = 12
EOS = 0
ROUTING = RoutingShape(num_layers=1, top_k=2, dtype=np.dtype(np.uint8))


def fake_adapter(name):
    """The one called "wide" fits only the first index, as an adapter with its own head may."""
    return types.SimpleNamespace(key=name.encode(), num_places=1 if name == "wide" else None)


def next_token(context, adapter):
    return zlib.crc32(adapter + bytes(context)) % VOCAB_SIZE


def routing(context, is_long):
    """Of the context's last token."""
    return [[zlib.crc32(bytes(context)) % 256, is_long]]


def solo_run(prompt, max_tokens, ignore_eos, max_model_len, adapter):
    tokens = list(prompt)
    while len(tokens) < min(len(prompt) + max_tokens, max_model_len):
        tokens.append(next_token(tokens, adapter))
        if tokens[-1] == EOS and not ignore_eos:
            break
    return tokens[len(prompt) :]


class FakeRunner:
    num_programs = 0
    is_intact = True
    is_evicted = False

    def __init__(self, limits, threshold):
        self.limits, self.lock, self.batches = limits, threading.RLock(), []
        self.device_state = self
        self.replicas = [FakeReplica(limits, threshold or limits.max_model_len) for _ in range(limits.num_replicas)]

    def check_weights(self):
        pass

    def stop_compiling(self):
        pass

    def drop_buffers(self):
        for replica in self.replicas:
            replica.slots, replica.cache, replica.adapters = {}, {}, {}
            replica.states, replica.snapshots = {}, {}

    def execute(self, batches, masks):
        self.batches += batches
        results = [replica.execute(batch) for replica, batch in zip(self.replicas, batches, strict=True)]
        return types.SimpleNamespace(num_input_tokens=0, result=lambda: results)


class FakeReplica:
    def __init__(self, limits, threshold):
        self.limits, self.threshold, self.num_steps = limits, threshold, 0
        self.slots, self.cache, self.adapters, self.num_loads = {}, {}, {}, 0
        self.states = {}  # by slot
        self.snapshots = {}
        self.is_spoilt = lambda tokens: False  # whether the logits after these aren't finite

    def execute(self, batch):
        self.num_steps += 1
        assert len(set(batch.slots)) == len(batch.slots) <= self.limits.max_num_seqs
        assert all(batch.query_lens) and sum(batch.query_lens) <= self.limits.max_num_batched_tokens
        for one in batch.admissions:
            self.admit(one)
        self.copy_states(batch)
        rows = [self.slots[slot] for slot in batch.slots]
        for table, slot, entry, page in batch.new_pages:
            assert slot in batch.slots and entry == len(self.slots[slot].pages[table])
            self.slots[slot].pages[table].append(page)
        assert [row.computed >= row.prefill for row in rows] == [at < batch.num_decode_rows for at in range(len(rows))]
        assert len(rows) - batch.num_decode_rows <= (self.limits.max_num_prefills or len(rows))
        counts = [self.propose(row, count) for row, count in zip(rows, batch.query_lens, strict=True)]

        for row, count in zip(rows, counts, strict=True):
            for table, position in itertools.product(range(len(row.pages)), range(row.computed, row.computed + count)):
                self.cache[self.place(row, table, position)] = self.key(row, table, position)
        # As on the device, all writes come before any read.
        for row, count in zip(rows, counts, strict=True):
            for table, window in enumerate(self.limits.windows if count else ()):
                for position in range(max(0, row.computed - window + 1) if window else 0, row.computed + count):
                    assert self.cache[self.place(row, table, position)] == self.key(row, table, position)
        for slot, row, count in zip(batch.slots, rows, counts, strict=True) if self.limits.is_recurrent else ():
            assert not row.computed or self.states[slot] == self.key(row, None, row.computed - 1)
            self.states[slot] = self.key(row, None, row.computed + count - 1)
        routed_experts = self.route(rows, counts) if batch.wants_routed_experts else None
        sampled = [self.sample(row, count) for row, count in zip(rows, counts, strict=True)]
        assert all(run[0] == ABSENT for run in sampled[batch.num_sampled_rows :])
        return SampledBatch([token for run in sampled for token in run], None, None, {}, routed_experts)

    def copy_states(self, batch):
        for slot, snapshot in batch.snapshot_saves:
            assert 0 <= snapshot < self.limits.num_snapshots
            self.snapshots[snapshot] = self.states[slot]
        for slot, snapshot in batch.snapshot_loads:
            self.states[slot] = self.snapshots[snapshot]

    def route(self, rows, counts):
        choices = [
            routing(row.tokens[: position + 1], row.prefill > self.threshold)
            for row, count in zip(rows, counts, strict=True)
            for position in range(row.computed, row.computed + count)
        ]
        return np.array(choices, ROUTING.dtype)

    def admit(self, one):
        if one.adapter_to_load is not None:
            assert 0 <= one.lora_index < (one.adapter_to_load.num_places or self.limits.max_loras)
            self.adapters[one.lora_index] = one.adapter_to_load.key
            self.num_loads += 1
        self.slots[one.slot] = types.SimpleNamespace(
            tokens=list(one.token_ids),
            pages=one.pages,
            computed=one.num_computed,
            prefill=len(one.token_ids),
            most=one.max_computed,
            lora_index=one.lora_index,
        )

    def propose(self, row, scheduled):
        """Adds some drafts, of which some are wrong. Returns the row's real number of tokens."""
        if row.computed < row.prefill or not self.limits.num_drafts:
            return scheduled
        dice = random.Random(self.num_steps * 1000 + row.computed)
        count = min(dice.choice([scheduled, dice.randint(1, scheduled)]), row.most - row.computed)
        for _ in range(count - 1):
            row.tokens.append((next_token(row.tokens, self.adapter(row)) + (dice.random() < 0.2)) % VOCAB_SIZE)
        return count

    def adapter(self, row):
        return b"" if row.lora_index == NO_LORA else self.adapters[row.lora_index]

    def place(self, row, table, position):
        entry, offset = divmod(position, self.limits.page_size)
        assert 0 <= row.pages[table][entry] < self.limits.num_pages
        return row.pages[table][entry], offset

    def key(self, row, table, position):
        """All that a real key depends on."""
        is_long = row.prefill > self.threshold
        assert position < (self.limits.max_model_len - 1 if is_long else self.threshold)
        return table, bytes(row.tokens[: position + 1]), is_long, self.adapter(row)

    def sample(self, row, count):
        first, run = max(row.computed + 1, row.prefill), []
        row.computed += count
        positions = range(first, row.computed + 1)
        for position in positions:
            run.append(next_token(row.tokens[:position], self.adapter(row)))
            if run[-1:] != row.tokens[position : position + 1]:
                row.tokens[position:], row.computed = run[-1:], position
                break
        if run and self.is_spoilt(row.tokens[: row.computed]):
            run[-1] = NON_FINITE
        return (
            run + [REJECTED] * (len(positions) - len(run)) + [ABSENT] * (self.limits.decode_query_len - len(positions))
        )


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
        drafts=0,
        adapter_slots=2,
        replicas=1,
        snapshots=None,  # None: it has no recurrent state
        interval=4,
    ):
        drafts = drafts if snapshots is None else 0
        budget = max(budget, 1 + drafts)
        self.limits = Limits(
            max_model_len=1,
            max_num_seqs=seqs,
            max_num_batched_tokens=budget,
            page_size=page_size,
            num_blocks=pages,
            max_logprobs=0,
            windows=windows,
            is_recurrent=snapshots is not None,
            num_snapshots=snapshots or 0,
            min_snapshot_interval=interval,
            max_num_prefills=prefills,
            num_drafts=drafts,
            max_loras=adapter_slots,
            num_replicas=replicas,
        )
        longest = max(n for n in range(300) if self.limits.pages_needed(n) <= self.limits.num_pages)
        self.limits = dataclasses.replace(self.limits, max_model_len=longest)
        self.runner = FakeRunner(self.limits, threshold)
        dispatcher = Dispatcher(max_num_seqs=seqs, max_num_batched_tokens=budget, token_buckets=buckets or [budget])
        self.schedulers = [
            Scheduler(self.limits, prefix_caching, threshold, dispatcher.token_budget) for _ in range(replicas)
        ]
        self.scheduler = self.schedulers[0]
        self.core = EngineCore(self.runner, ReplicaRouter(self.schedulers, self.limits), overlap)
        input_processor = InputProcessor(
            tokenizer=None,
            vocab_size=VOCAB_SIZE,
            eos_ids=frozenset([EOS]),
            max_model_len=self.limits.max_model_len,
            max_logprobs=0,
            seed=0,
            read_adapter=lambda lora: fake_adapter(lora.lora_path),
            routing_shape=ROUTING,
            follows_priority=True,
        )
        sizes = {"max_model_len": longest, "vocab_size": VOCAB_SIZE, "hidden_size": 1, "max_logprobs": 0}
        self.engine = LLMEngine(self.core, input_processor, EngineModelConfig(model="fake", dtype="float32", **sizes))
        self.expected, self.finished = {}, {}

    def add(self, name, prompt, max_tokens, ignore_eos=True, n=1, adapter="", routed_experts=False, priority=0):
        params = SamplingParams(n=n, max_tokens=max_tokens, ignore_eos=ignore_eos, routed_experts=routed_experts)
        lora = LoRARequest(adapter, 1, adapter) if adapter else None
        self.engine.add_request(name, {"prompt_token_ids": prompt}, params, lora_request=lora, priority=priority)
        self.expected[name] = solo_run(prompt, max_tokens, ignore_eos, self.limits.max_model_len, adapter.encode())

    def abort(self, name):
        self.engine.abort_request(name)
        if name not in self.finished:
            self.expected.pop(name, None)

    def step(self):
        self.finished |= {result.request_id: result for result in self.engine.step() if result.finished}
        all_blocks = [running.blocks for running in self.scheduler.running.values()]
        held = {
            page
            for one in all_blocks
            for pages, at in zip(one.tables, one.first_held, strict=True)
            for page in pages[at:]
        }
        assert len(held) + self.scheduler.kv_cache.pool.num_free == self.limits.num_pages

    def drain(self):
        """Runs to the end, and compares every request with its solo run."""
        for _ in range(5000):
            if not self.engine.has_unfinished_requests():
                break
            self.step()
        assert self.finished.keys() == self.expected.keys()
        for name, result in self.finished.items():
            assert [output.token_ids for output in result.outputs] == [self.expected[name]] * len(result.outputs)
            for output in result.outputs:
                if output.routed_experts is not None:
                    assert output.routed_experts.tolist() == self.first_routing(result.prompt_token_ids, output)
        assert all(scheduler.kv_cache.pool.num_free == self.limits.num_pages for scheduler in self.schedulers)
        for manager in filter(None, (scheduler.snapshots for scheduler in self.schedulers)):
            assert not (manager._noted or manager._queued or manager._wanted or manager._running or manager._upcoming)
            places = [*manager.pool._blank, *manager.pool._minor.values(), *manager.pool._major.values()]
            assert sorted(places) == list(range(self.limits.num_snapshots))

    def first_routing(self, prompt, output):
        """As each position was first computed, before LongRoPE could turn the sequence long."""
        tokens = prompt + output.token_ids
        threshold = self.runner.replicas[0].threshold
        return [routing(tokens[:length], max(length, len(prompt)) > threshold) for length in range(1, len(tokens))]
