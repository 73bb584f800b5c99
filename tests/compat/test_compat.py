"""`import vllm`, by `jax-runner run` and by `enable()`."""

import argparse
import asyncio
import functools
import gc
import importlib
import importlib.metadata
import json
import re
import shutil
import sys
import types
import weakref

import numpy as np
import pytest

import jax_runner
from jax_runner import compat
from jax_runner.cli import main
from jax_runner.compat.arguments import translate_options
from jax_runner.compat.names import MODULES
from jax_runner.config import vllm_options
from tests import reference
from tests.runner.test_drafts import NGRAM
from tests.support import tiny_encoders
from tests.support.helpers import ROOT, as_prompt, assert_matches, generate, greedy, run_python
from tests.support.recordings import encoded

CASES = reference.load("llama")[:2]
SMALL = {"dtype": "float32", "max_num_seqs": 4, "token_buckets": [32], "num_gpu_blocks_override": 64}
MANUAL = (ROOT / "docs/vllm.md").read_text()


@pytest.fixture
def vllm(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    compat.enable()
    yield importlib.import_module("vllm")
    for name in [name for name in sys.modules if name.partition(".")[0] == "vllm"]:
        del sys.modules[name]


SCRIPT = """
import importlib.metadata, json, multiprocessing, sys
version = importlib.metadata.version("vllm")  # libraries ask before they import it
from vllm.lora.request import LoRARequest

def origin():
    return LoRARequest.__module__

if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(json.dumps([sys.argv[1:], version, pool.apply(origin), "jax" in sys.modules]))
    sys.exit(7)
"""


@pytest.mark.parametrize("target", [["script.py"], ["-m", "script"]], ids=["script", "module"])
def test_run_is_python_with_this_vllm_before_an_installed_one(tmp_path, target):
    (tmp_path / "script.py").write_text(SCRIPT)
    (tmp_path / "installed/vllm").mkdir(parents=True)
    (tmp_path / "installed/vllm/__init__.py").write_text("raise SystemExit('the installed one')")
    own = ["--help", "-m", "two words", "--debug", "--", "$HOME"]
    path = f"{ROOT}:{tmp_path / 'installed'}"
    done = run_python("-m", "jax_runner", "run", *target, *own, cwd=tmp_path, check=False, PYTHONPATH=path)
    assert done.returncode == 7, done.stderr
    assert json.loads(done.stdout) == [own, compat.__version__, "jax_runner.engine.params", False]


@pytest.mark.parametrize(("words", "message"), [([], "needs a script"), (["absent.py"], "no script 'absent.py'")])
def test_run_says_what_is_missing(words, message, capsys):
    assert main(["run", *words]) == 1
    assert message in capsys.readouterr().err


def test_it_is_opt_in_and_comes_too_late_after_vllm_itself(monkeypatch):
    assert compat.SITE not in sys.path
    monkeypatch.setitem(sys.modules, "vllm", types.ModuleType("vllm"))
    with pytest.raises(RuntimeError, match="already imported"):
        compat.enable()


def test_every_listed_name_is_there_and_no_other(vllm):
    compat.enable()  # again
    for path, names in MODULES.items():
        module = importlib.import_module(path)
        assert all(getattr(module, name) is not None for name in names)
    assert vllm.LLM is compat.LLM
    assert vllm.outputs.RequestOutput is jax_runner.RequestOutput
    assert vllm.__version__ == importlib.metadata.version("vllm")
    assert vllm.__version__.startswith(".".join(map(str, vllm.__version_tuple__)))
    with pytest.raises(ModuleNotFoundError, match=r"vllm\.multimodal"):
        importlib.import_module("vllm.multimodal.utils")
    with pytest.raises(AttributeError, match=r"jax-runner stands in for vLLM, and has no vllm\.ModelRegistry"):
        _ = vllm.ModelRegistry


def table_under(heading):
    """The cells of each row."""
    section = MANUAL.partition(f"# {heading}\n")[2].partition("\n#")[0]
    return [line.strip("| ").split(" | ") for line in section.splitlines() if line.startswith("| `")]


def quoted(cell):
    return re.findall("`(.+?)`", cell)


def test_the_manual_lists_the_modules():
    listed = {path: set(quoted(names)) for paths, names in table_under("Modules") for path in quoted(paths)}
    assert listed == {path: set(names) for path, names in MODULES.items()}


@pytest.mark.parametrize(
    ("heading", "table"),
    [
        ("`LLM`", vllm_options.ENGINE_OPTIONS),
        ("`SamplingParams`", vllm_options.SAMPLING_OPTIONS),
        ("`StructuredOutputsParams`", vllm_options.STRUCTURE_OPTIONS),
    ],
)
def test_the_manual_lists_the_options_that_change_nothing(heading, table):
    listed = {
        name: (quoted(values), reason) for names, values, reason in table_under(heading) for name in quoted(names)
    }
    accepted = {name: () if option.values is None else option.values or [None] for name, option in table.items()}
    spelled = {name: [repr(value).replace("'", '"') for value in values] for name, values in accepted.items()}
    assert listed == {name: (spelled[name], option.reason) for name, option in table.items()}


def test_enforce_eager_compiles_and_dummy_weights_give_way_to_the_real_ones(vllm, checkpoints):
    llm = vllm.LLM(model=checkpoints["llama"], enforce_eager=True, load_format="dummy", **SMALL)
    assert generate(llm, as_prompt(CASES[0]))[0].token_ids != CASES[0]["tokens"]
    assert llm.stats().num_programs > 0
    with pytest.raises(ValueError, match="update_config"):
        llm.collective_rpc("reload_weights")
    with pytest.raises(ValueError, match="not 'init_weight_transfer'"):
        llm.collective_rpc("init_weight_transfer")
    llm.collective_rpc("update_config", args=({"load_config": {"load_format": "auto"}},))
    llm.collective_rpc("reload_weights")
    assert_matches(llm, CASES)

    core = weakref.ref(llm.engine.core)
    plain = weakref.ref(jax_runner.LLM(checkpoints["llama"], **SMALL).engine.core)
    gc.disable()
    try:
        del llm
        assert (core(), plain()) == (None, None)
    finally:
        gc.enable()


def metrics_of(engine):
    return {one.name: one.values if hasattr(one, "values") else one.value for one in engine.get_metrics()}


def test_an_engine_from_flags_steps_and_has_metrics(vllm, checkpoints):
    parser = vllm.EngineArgs.add_cli_args(vllm.utils.argparse_utils.FlexibleArgumentParser())
    flags = "--dtype=float32 --max_num_seqs 4 --token-buckets 32 --num_gpu_blocks_override=64 --enforce-eager"
    parsed = parser.parse_args(["--model", str(checkpoints["llama"]), *flags.split()])
    engine = vllm.LLMEngine.from_engine_args(vllm.EngineArgs.from_cli_args(parsed))
    for request_id in "ab":
        engine.add_request(request_id, list(range(3, 23)), greedy())
        engine.step()
    metrics = metrics_of(engine)
    assert metrics["vllm:num_requests_running"] == 2
    assert metrics["vllm:prefix_cache_hits"] == 16
    assert metrics["vllm:kv_cache_usage_perc"] == 3 / 64  # they share a page


def test_accepted_drafts_are_counted_by_position(vllm, checkpoints):
    llm = vllm.LLM(checkpoints["llama"], speculative_config=NGRAM, **SMALL)
    size = NGRAM["num_speculative_tokens"]
    generate(llm, [5] * 12, greedy(allowed_token_ids=[5], max_tokens=1 + 2 * (1 + size)))  # every draft is right
    metrics = metrics_of(llm)
    assert metrics["vllm:spec_decode_num_drafts"] == 2
    assert metrics["vllm:spec_decode_num_accepted_tokens_per_pos"] == [2] * size


def test_samples_are_random_or_from_a_file(vllm, checkpoints, tmp_path):
    datasets = vllm.benchmarks.datasets
    tokenizer = vllm.tokenizers.get_tokenizer(checkpoints["llama"])
    tokenizer.chat_template = "<{{ messages[0].content }}>"

    def prompts(*words):
        parser = argparse.ArgumentParser()
        datasets.add_dataset_parser(parser)
        return [one.prompt for one in datasets.get_samples(parser.parse_args(words), tokenizer)]

    drawn = prompts("--num-prompts", "3", "--random-input-len", "9")
    assert len(set(drawn)) == 3
    assert all(0 < len(tokenizer.encode(prompt, add_special_tokens=False)) <= 9 for prompt in drawn)
    file = tmp_path / "prompts.jsonl"
    file.write_text('{"prompt": "a"}\n\n{"prompt": "b"}\n', encoding="utf-8-sig")
    custom = "--dataset-name", "custom", "--dataset-path", str(file), "--num-prompts", "4"
    assert sorted(prompts(*custom)) == ["<a>", "<a>", "<b>", "<b>"]
    assert sorted(prompts(*custom, "--no-oversample", "--skip-chat-template")) == ["a", "b"]
    file.write_text('{"prompt": "a"}\n{"text": "b"}\n')
    with pytest.raises(ValueError, match="line 2 of"):
        prompts(*custom)


def test_an_async_engine_owns_its_llm(vllm, checkpoints):
    engine = vllm.AsyncLLMEngine.from_engine_args(vllm.AsyncEngineArgs(checkpoints["llama"], **SMALL))

    async def last_output():
        padded = [1, 2, *CASES[0]["prompt"]]
        truncation = {"truncate_prompt_tokens": len(CASES[0]["prompt"]), "truncation_side": "left"}
        return [output async for output in engine.generate(padded, greedy(), "a", tokenization_kwargs=truncation)][-1]

    with engine:
        assert asyncio.run(last_output()).outputs[0].token_ids == CASES[0]["tokens"]
    with pytest.raises(RuntimeError, match="closed"):
        generate(engine.llm, [1, 2])


def test_sharded_state_loads_beside_the_originals_small_files(vllm, checkpoints, tmp_path):
    with pytest.raises(ValueError, match="vLLM's own shards can't be read"):
        vllm.LLM(tmp_path, load_format="sharded_state")
    vllm.LLM(checkpoints["llama"], **SMALL).llm_engine.engine_core.save_sharded_state(tmp_path, max_size=50_000)
    shutil.copytree(checkpoints["llama"], tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.safetensors"))
    assert_matches(vllm.LLM(tmp_path, load_format="sharded_state", **SMALL), CASES)


def test_a_recording_is_fetched_once_and_mixed_down(vllm, tmp_path, monkeypatch):
    source = tmp_path / "source"
    source.mkdir()
    monkeypatch.setattr("jax_runner.compat.assets._SOURCE", source.as_uri())
    monkeypatch.setenv("VLLM_ASSETS_CACHE", str(tmp_path / "cache"))
    asset = vllm.assets.audio.AudioAsset("winning_call")
    with pytest.raises(ValueError, match=r"put a copy at .*cache/vllm_public_assets/winning_call\.ogg"):
        asset.get_local_path()
    (source / "winning_call.ogg").write_bytes(encoded([[0.25, 0.75], [-0.5, 0]], 8000))
    asset.get_local_path()
    shutil.rmtree(source)
    samples, sample_rate = asset.audio_and_sample_rate
    assert (samples.tolist(), sample_rate) == ([0.5, -0.25], 8000)
    with pytest.raises(ValueError, match="name must be one of"):
        vllm.assets.audio.AudioAsset("../other")


def test_pooler_config_reaches_the_engine(vllm, encoders):
    with pytest.raises(ValueError, match="'step' pooling is not supported"):
        vllm.LLM(encoders["bert"], pooler_config=vllm.config.PoolerConfig(seq_pooling_type="STEP"))


PAIR_TEMPLATE = "{% for m in messages %}{{ m.role[0] }}: {{ m.content }} {% endfor %}"


def scores_of(results):
    return [result.outputs.score for result in results]


def test_a_template_makes_one_prompt_of_a_pair(vllm, encoders):
    llm = vllm.LLM(encoders["bert-reranker"], **SMALL | {"token_buckets": [64]})
    expected = [result.outputs.probs[0] for result in llm.classify(["q: a d: b ", "q: a d: cd "])]
    assert scores_of(llm.score("a", ["b", "cd"], chat_template=PAIR_TEMPLATE)) == expected
    [quoting] = llm.score("<s>", "</s>", chat_template=PAIR_TEMPLATE)
    tokens = llm.get_tokenizer().convert_ids_to_tokens(quoting.prompt_token_ids)
    assert tokens == ["<s>", *"q:Ġ<s>Ġd:Ġ</s>Ġ", "</s>"]
    [cut] = llm.score("<s>", "</s>", chat_template=PAIR_TEMPLATE, tokenization_kwargs={"truncate_prompt_tokens": 8})
    assert llm.get_tokenizer().convert_ids_to_tokens(cut.prompt_token_ids) == ["<s>", *"q:Ġ<s>", "</s>"]
    with pytest.raises(ValueError, match="2 queries for 1 documents"):
        llm.score(["a", "b"], "c", chat_template=PAIR_TEMPLATE)
    chunked = vllm.PoolingParams(late_chunking_params=vllm.pooling_params.LateChunkingParams(2))
    with pytest.raises(ValueError, match="not 'token_embed'"):
        llm.encode("a", chunked)


def test_a_language_model_scores_by_its_answer(vllm, checkpoints):
    overrides = {"architectures": ["LlamaForSequenceClassification"], "classifier_from_token": ["n", "y"]}
    with pytest.raises(ValueError, match="must be one of 'from_2_way_softmax', not None"):
        vllm.LLM("never/opened", hf_overrides=overrides)
    overrides["method"] = "from_2_way_softmax"
    llm = vllm.LLM(checkpoints["llama"], runner="pooling", hf_overrides=overrides, **SMALL)
    no, yes = (logprobs[-1] for logprobs in llm.logprobs(["q: a d: b n", "q: a d: b y"]))
    score = functools.partial(llm.score, "a", "b", chat_template=PAIR_TEMPLATE)
    assert scores_of(score()) == pytest.approx([1 / (1 + np.exp(no - yes))], abs=1e-4)
    raw = vllm.PoolingParams(use_activation=False)
    assert scores_of(score(pooling_params=raw)) == pytest.approx([yes - no], abs=1e-4)


def test_token_embeddings_are_chunked_and_matched(vllm, encoders):
    pooler_config = vllm.config.PoolerConfig(task="token_embed")
    llm = vllm.LLM(encoders["bert"], pooler_config=pooler_config, **SMALL | {"token_buckets": [64]})
    query, document = (result.outputs.data for result in llm.embed(["ab", "cdefg"]))
    assert np.linalg.norm(query, axis=1) == pytest.approx([1] * 4, abs=1e-5)  # with two special tokens
    assert scores_of(llm.score("ab", ["cdefg", "ab"])) == pytest.approx([(query @ document.T).max(1).sum(), 4], 1e-4)

    def chunks_of(size):
        return vllm.PoolingParams(late_chunking_params=vllm.pooling_params.LateChunkingParams(size))

    [whole] = llm.embed(tiny_encoders.TEXTS[2], pooling_params=chunks_of(64))  # so it is the mean of all tokens
    assert whole.outputs.data[0] == pytest.approx(reference.load_encoder_case("bert")["embeddings"][2], abs=1e-4)
    [parts] = llm.embed("cdefg", pooling_params=chunks_of(3))
    ranges = [(chunk.token_range, chunk.char_range) for chunk in parts.late_chunking.chunks]
    assert ranges == [((0, 3), (0, 2)), ((3, 6), (2, 5)), ((6, 7), None)]
    assert parts.outputs.data[2] == pytest.approx(document[6], abs=1e-4)
    with pytest.raises(ValueError, match="late chunking needs prompt 0 as text"):
        llm.embed([1, 2], pooling_params=chunks_of(3))
    with pytest.raises(ValueError, match="not supported by AsyncLLM"):
        vllm.AsyncLLMEngine("never/opened", pooler_config=pooler_config)


def test_a_trace_goes_where_profiler_config_says(vllm, checkpoints, tmp_path):
    llm = vllm.LLM(checkpoints["llama"], profiler_config={"profiler": "torch", "torch_profiler_dir": tmp_path}, **SMALL)
    llm.start_profile("first")
    assert llm.stop_profile() == tmp_path / "first"
    with pytest.raises(ValueError, match="max_iterations=1 is not supported"):
        vllm.config.ProfilerConfig(max_iterations=1)


@pytest.mark.parametrize(
    ("given", "translated"),
    [
        ({"attention_backend": "FLASH_ATTN", "enforce_eager": True}, {}),
        ({"enable_prefix_caching": None, "async_scheduling": False}, {"async_scheduling": False}),
        ({"attention_backend": "mosaic"}, {"attention_backend": "mosaic"}),
        ({"dtype": "torch.bfloat16", "max_model_len": -1}, {"dtype": "bfloat16", "max_model_len": None}),
        ({"hf_overrides": {"max_model_len": 9, "a": 1}}, {"hf_overrides": {"a": 1}, "max_model_len": 9}),
        ({"hf_overrides": {"max_model_len": 9}, "max_model_len": 5}, {"hf_overrides": {}, "max_model_len": 5}),
        ({"speculative_config": {"model": "m", "enforce_eager": True}}, {"speculative_config": {"model": "m"}}),
    ],
)
def test_vllms_spellings_are_translated(given, translated):
    assert translate_options(given) == {"attention_backend": "auto"} | translated


def test_a_process_for_each_replica_is_refused(vllm, monkeypatch):
    monkeypatch.setenv("VLLM_DP_SIZE", "2")
    with pytest.raises(ValueError, match=r"VLLM_DP_SIZE=2 is not supported.*data_parallel_size=2"):
        vllm.LLM("never/opened")


def test_the_parser_joins_fields_and_leaves_values_alone(vllm, capsys):
    parser = vllm.utils.argparse_utils.FlexibleArgumentParser()
    parser.add_argument("--some-config", type=json.loads)
    parser.add_argument("--own_flag")
    parser.add_argument("rest", nargs="*")
    line = "--some_config.a_b.c 3 --own_flag=x_y.z --some-config.d=e -- --own_flag.q"
    parsed = parser.parse_args(line.split())
    assert vars(parsed) == {"some_config": {"a_b": {"c": 3}, "d": "e"}, "own_flag": "x_y.z", "rest": ["--own_flag.q"]}
    for words in ("--some-config.a", "--some-config.a 1 --some-config.a.b 2", "--some-config {} --some-config.a 1"):
        with pytest.raises(SystemExit):
            parser.parse_args(words.split())
        assert "argument --some-config" in capsys.readouterr().err


def test_a_library_gets_the_engines_tokenizer_and_template(vllm, checkpoints):
    get_tokenizer = vllm.tokenizers.get_tokenizer
    resolve_chat_template = vllm.renderers.hf.resolve_chat_template
    with_bos = get_tokenizer(checkpoints["llama"], tokenizer_mode="auto", trust_remote_code=True, add_bos_token=True)
    without = get_tokenizer(checkpoints["llama"], add_bos_token=False)
    assert with_bos.encode("a b") == [with_bos.bos_token_id, *without.encode("a b")]
    with pytest.raises(ValueError, match="tokenizer_mode='slow' is not supported"):
        get_tokenizer(checkpoints["llama"], tokenizer_mode="slow")
    without.chat_template = {"default": "{{ 1 }}", "tool_use": "{{ 2 }}"}
    assert resolve_chat_template(without, None, [{}], model_config=None) == "{{ 2 }}"
    without.chat_template = None
    assert resolve_chat_template(without, None, None, model_config=None) is None
