import shutil

import pytest

from tests.server.reply_formats import tokenizer_of
from tests.server.serving import server_process


@pytest.fixture(scope="session")
def chat_model(checkpoints, tmp_path_factory):
    """The tiny Llama, with a template that has reasoning and calls, as Qwen3's does."""
    folder = shutil.copytree(checkpoints["llama"], tmp_path_factory.mktemp("served") / "model")
    tokenizer_of("hermes").save_pretrained(folder)
    return folder


@pytest.fixture(scope="package")
def server(chat_model, adapters, tmp_path_factory):
    """One process for all tests."""
    import fastapi  # noqa: F401 (so that its absence is a skip)

    adapter = f"tuned={adapters['lora-qv'].lora_path}"
    flags = "--served-model-name", "tiny", "--lora-modules", adapter, "--max-body-bytes", 100_000, "--no-warmup"
    with server_process(tmp_path_factory.mktemp("server") / "log", chat_model, *flags) as (_, endpoint):
        yield endpoint


@pytest.fixture(scope="package")
def twin(make_llm, chat_model):
    """An `LLM` like the server's."""
    with make_llm(chat_model, enable_lora=True) as llm:
        yield llm
