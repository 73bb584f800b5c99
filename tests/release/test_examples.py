"""The Python examples of the releases' docs, on tiny models."""

import shutil
import sys
import types

import jax
import numpy as np
import pytest
from flax import nnx
from transformers import AutoTokenizer

import jax_runner
from jax_runner import compat
from jax_runner.models import registry
from tests import reference
from tests.release import FIRST, SECOND
from tests.server.reply_formats import tokenizer_of
from tests.support import tiny, tiny_encoders
from tests.support.helpers import assert_matches
from tests.support.recordings import encoded

MINILM = "sentence-transformers/all-MiniLM-L6-v2"


def run(name, code=None, /, **given):
    """Runs an example of the second release, and returns its variables."""
    exec(code or SECOND["examples"][name], given)
    return given


@pytest.fixture
def engines(make_llm, encoders, monkeypatch, tmp_path):
    """Gives `LLM` a tiny model for each that the examples name. The list has the engines that they have built."""
    stand_ins = {
        "openai/whisper-tiny": encoders["whisper"],
        MINILM: encoders["bert"],
        "cross-encoder/ms-marco-MiniLM-L6-v2": encoders["bert-reranker"],
    }
    built = []

    def tiny_llm(model, **options):
        if "tensor_parallel_size" in options:
            options["tensor_parallel_size"] = 2
        if model in stand_ins:
            options["token_buckets"] = [64]
        built.append(make_llm(stand_ins.get(model, "llama"), **options))
        return built[-1]

    monkeypatch.setattr(jax_runner, "LLM", tiny_llm, raising=False)
    monkeypatch.chdir(tmp_path)
    return built


@pytest.mark.parametrize(("index", "name"), list(enumerate(tiny.OUTSIDE_CONFIGS)))
def test_the_examples_that_add_a_family(make_llm, monkeypatch, tmp_path, index, name):
    monkeypatch.setattr(registry, "_families", dict(registry._families))
    exec(FIRST["examples"][f"models {index}"], {"__name__": "example"})
    assert_matches(make_llm(tiny.write_checkpoint(tmp_path, tiny.OUTSIDE_CONFIGS[name])), reference.load(name)[:4])


@pytest.mark.parametrize("name", [name for name in FIRST["examples"] if not name.startswith("models")])
def test_the_first_releases_other_examples(llm, engines, checkpoints, adapters, monkeypatch, name):
    if name.startswith("parallel") and jax.local_device_count() < 4:
        pytest.skip("needs four devices")
    given = {"llm": llm, "LLM": jax_runner.LLM, "SamplingParams": jax_runner.SamplingParams, "nnx": nnx}
    given |= {"model": "any", "smaller": checkpoints["llama"], "prompts": ["a"], "dataset": [["a"]]}
    given["train"] = lambda graph, weights, results: weights
    monkeypatch.setattr(jax.distributed, "initialize", lambda *arguments, **options: None)
    monkeypatch.setattr(sys, "argv", ["example", "0"])
    code = FIRST["examples"][name].replace("path/to/adapter", str(next(iter(adapters.values())).lora_path))
    exec(code, given)
    if "generate(" in code:
        assert sum(engine.stats().num_steps for engine in (llm, *engines)) > 0
    assert len(engines) == code.count("LLM(")


def test_engine_args(checkpoints, monkeypatch):
    flags = ["--model", str(checkpoints["llama"]), "--max-model-len", "40", "--num-gpu-blocks-override", "64"]
    monkeypatch.setattr(sys, "argv", ["example", *flags])
    assert run("api 0")["llm"].model_config.max_model_len == 40


def test_async_llm(llm, capsys):
    code = SECOND["examples"]["api 1"].replace('"HuggingFaceTB/SmolLM2-135M-Instruct"', "llm")
    run("api 1", code, llm=llm)
    assert capsys.readouterr().out
    assert llm.stats().num_steps > 0


def test_chat(llm):
    result = run("chat 0", llm=llm)["result"]
    assert result.prompt == "<s>system: Be brief.\nuser: When is high tide?\nassistant:"


def test_enabling_vllms_modules(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    run("vllm 0")
    assert sys.path[0] == compat.SITE


def test_quantization(engines):
    run("quantization 0", LLM=jax_runner.LLM)
    plain, quantized = (jax.tree.leaves(nnx.state(engine.model)) for engine in engines)
    assert "float8_e4m3fn" in {leaf.dtype.name for leaf in quantized} - {leaf.dtype.name for leaf in plain}


@pytest.mark.slow
def test_pooling(engines, capsys):
    assert len(run("pooling 0")["results"]) == 2
    assert capsys.readouterr().out.split()[0] == str(tiny_encoders.CONFIGS["bert"]["hidden_size"])


@pytest.mark.slow
def test_whisper(engines):
    clip = tiny_encoders.clip(0), tiny_encoders.SAMPLE_RATE
    code = SECOND["examples"]["audio 0"].removeprefix("import soundfile")
    assert run("audio 0", code, soundfile=types.SimpleNamespace(read=lambda path: clip))["result"].outputs[0].token_ids


@pytest.mark.slow
def test_adapters_and_saving(engines, tmp_path):
    llm = run("training 2", LLM=jax_runner.LLM, name="any", nnx=nnx, prompts=["a"])["llm"]
    llm.save_pretrained("trained")
    assert (tmp_path / "adapter/adapter_model.safetensors").is_file()
    assert (tmp_path / "trained/config.json").is_file()


@pytest.mark.slow
def test_a_gradient_on_a_mesh(llm):
    graph, weights = nnx.split(llm.model)
    loss = run("training 3", jax=jax, nnx=nnx, graph=graph, engine_weights=weights)["loss"]
    code = SECOND["examples"]["training 1"].replace("(8,)", f"({jax.local_device_count()},)")
    ids = np.arange(64).reshape(8, 8)
    gradients = run("training 1", code, jax=jax, weights=weights, loss=loss, ids=ids)["gradients"]
    assert all(np.isfinite(leaf).all() and np.any(leaf) for leaf in map(np.asarray, jax.tree.leaves(gradients)))


@pytest.mark.slow
def test_openais_client_on_a_live_engine(make_llm, checkpoints, tmp_path, capsys):
    from openai import OpenAI

    from jax_runner.server import start_server

    folder = shutil.copytree(checkpoints["llama"], tmp_path / "model")
    tokenizer_of("hermes").save_pretrained(folder)
    llm = make_llm(folder)
    with start_server(llm, served_model_name=["smol", "Qwen/Qwen3-0.6B"], api_key="secret") as server:
        code = SECOND["examples"]["server 0"].replace("http://127.0.0.1:8000/v1", server.base_url)
        variables = run("server 0", code)
        assert capsys.readouterr().out
        assert run("tool-calls 0", **variables)["message"].role == "assistant"
    assert run("server 3", llm=llm, OpenAI=OpenAI, new_weights=nnx.state(llm.model))["server"].model == "policy"


def run_on_server(name, llm, model):
    from openai import OpenAI

    from jax_runner.server import start_server

    with start_server(llm, served_model_name=model) as server:
        run(name, client=OpenAI(base_url=server.base_url, api_key="none"))
    assert llm.stats().num_steps > 0


@pytest.mark.slow
def test_embedding_on_a_server(engines):
    run_on_server("server 1", jax_runner.LLM(MINILM), MINILM)


@pytest.mark.slow
def test_transcribing_on_a_server(make_llm, encoders, tmp_path, monkeypatch):
    tokenizer = AutoTokenizer.from_pretrained(encoders["whisper"])
    tokenizer.add_tokens(["<|startoftranscript|>", "<|notimestamps|>"], special_tokens=True)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "talk.flac").write_bytes(encoded(tiny_encoders.clip(0), tiny_encoders.SAMPLE_RATE, "flac"))
    run_on_server("server 2", make_llm(encoders["whisper"], tokenizer=tokenizer), "openai/whisper-tiny")
