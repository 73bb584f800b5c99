"""Runs the docs' examples, with tiny checkpoints in place of those on the Hub."""

import contextlib
import json
import shutil
import subprocess
import sys

import jax
import pytest

from jax_runner import LLM, cli
from jax_runner.models import registry
from tests.cli.test_cli import SMALL
from tests.docs.pages import PAGES, code_blocks, jax_runner_arguments, shell_lines
from tests.server.reply_formats import tokenizer_of
from tests.support import tiny_encoders

# For each name on the Hub, the tiny checkpoint that stands in for it, and the one bucket that other tests give it.
STAND_INS = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": ("llama", 32),
    "openai-community/gpt2": ("llama", 32),
    "Qwen/Qwen3-0.6B": ("llama-with-tools", 32),
    "sentence-transformers/all-MiniLM-L6-v2": ("bert", 64),
    "cross-encoder/ms-marco-MiniLM-L6-v2": ("bert-reranker", 64),
    "openai/whisper-tiny": ("whisper", 32),
}
# These are `make_llm`'s defaults, so the examples share their programs with other tests.
OPTIONS = {"dtype": "float32", "max_num_seqs": 4, "num_gpu_blocks_override": 64, "use_tqdm_on_load": False}
# `make test` runs only this many examples of these pages, and all examples of the others.
NUM_QUICK_EXAMPLES = {"training.md": 1}


@pytest.fixture(scope="module")
def stand_in_folders(checkpoints, encoders, tmp_path_factory):
    with_tools = shutil.copytree(checkpoints["llama"], tmp_path_factory.mktemp("with-tools") / "model")
    tokenizer_of("hermes").save_pretrained(with_tools)
    return checkpoints | encoders | {"llama-with-tools": with_tools}


@pytest.fixture
def engines(stand_in_folders, monkeypatch, tmp_path):
    """Makes `LLM` load the stand-ins, in an empty working folder. Yields the engines that get built."""
    built = []
    initialize = LLM.__init__

    def initialize_with_stand_in(self, model, **options):
        name, bucket = STAND_INS[model]
        initialize(self, stand_in_folders[name], token_buckets=[bucket], **OPTIONS | options)
        built.append(self)

    monkeypatch.setattr(LLM, "__init__", initialize_with_stand_in)
    monkeypatch.chdir(tmp_path)
    yield built
    for engine in built:
        engine.close()


# Each of these provides what its page asks of the reader, and yields the text to replace in the examples.


@contextlib.contextmanager
def running_server(monkeypatch):
    from jax_runner.server import start_server

    [line] = shell_lines("server.md")
    given = cli._make_parser().parse_args(jax_runner_arguments(line))
    with start_server(LLM(given.model), served_model_name=given.served_model_name, api_key=given.api_key) as server:
        yield {"http://127.0.0.1:8000": server.url}


@contextlib.contextmanager
def recorded_speech(monkeypatch):
    from scipy.io import wavfile

    wavfile.write("speech.wav", tiny_encoders.SAMPLE_RATE, (tiny_encoders.clip(0) * 32767).astype("int16"))
    yield {}


@contextlib.contextmanager
def two_devices_of_one_host(monkeypatch):
    if jax.local_device_count() < 2:
        pytest.skip("needs two devices")
    monkeypatch.setattr(jax.distributed, "initialize", lambda address, num_processes, process_id: None)
    monkeypatch.setattr(sys, "argv", ["example.py", "0"])
    yield {}


@contextlib.contextmanager
def own_registry(monkeypatch):
    monkeypatch.setattr(registry, "_families", dict(registry._families))
    yield {}


@contextlib.contextmanager
def own_vllm_imports(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    try:
        yield {}
    finally:
        for name in [name for name in sys.modules if name.partition(".")[0] == "vllm"]:
            del sys.modules[name]


SETTINGS = {
    "server.md": running_server,
    "embeddings-and-speech.md": recorded_speech,
    "parallel.md": two_devices_of_one_host,
    "models.md": own_registry,
    "vllm.md": own_vllm_imports,
}


def pages_with_examples():
    for page in PAGES:
        examples = code_blocks(page, "python")
        quick = examples[: NUM_QUICK_EXAMPLES.get(page)]
        if quick:
            yield pytest.param(page, quick, id=page)
        if quick != examples:
            yield pytest.param(page, examples, id=f"{page}-whole", marks=pytest.mark.slow)


@pytest.mark.parametrize(("page", "examples"), list(pages_with_examples()))
def test_the_python_examples_of_a_page_run_in_order(engines, monkeypatch, page, examples):
    setting = SETTINGS[page](monkeypatch) if page in SETTINGS else contextlib.nullcontext({})
    namespace = {"__name__": __name__}
    with setting as replacements:
        for number, example in enumerate(examples, start=1):
            for old, new in replacements.items():
                example = example.replace(old, new)
            exec(compile(example, f"<example {number} of {page}>", "exec"), namespace)
    assert bool(engines) == any("LLM(" in example for example in examples)
    assert all(engine.stats().num_steps > 0 for engine in engines)


def run_command(arguments, folder):
    """Runs `jax-runner` on the checkpoint in this folder, since the last `--model` wins."""
    assert cli.main([*arguments, "--model", str(folder), *SMALL]) == 0


def test_the_command_line_examples_run(checkpoints, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    for line in shell_lines("command-line.md"):
        if arguments := jax_runner_arguments(line):
            run_command(arguments, checkpoints["llama"])
        else:
            subprocess.run(line, shell=True, check=True)
    results = [json.loads(line) for line in (tmp_path / "results.jsonl").read_text().splitlines()]
    assert sorted(result["line"] for result in results) == [1, 2]


def test_the_example_of_an_openai_batch_file_is_answered(checkpoints, tmp_path, capsys):
    [example] = code_blocks("command-line.md", "json")
    (tmp_path / "requests.jsonl").write_text(example)
    run_command(["generate", "--input", str(tmp_path / "requests.jsonl")], checkpoints["llama"])
    assert json.loads(capsys.readouterr().out)["response"]["status_code"] == 200
