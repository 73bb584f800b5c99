"""Checkpoints as people have them."""

import codecs
import contextlib
import http.server
import json
import re
import shutil
import socket
import threading

import numpy as np
import pytest
from safetensors.numpy import save_file

from jax_runner import LLM
from jax_runner.models.checkpoint.checkpoint import Checkpoint
from tests import reference
from tests.support import tiny
from tests.support.helpers import assert_matches, greedy, run_python

CONVERSATION = [{"role": "user", "content": "héllo"}]
COMMIT = "c" * 40


@pytest.fixture
def folder(tmp_path):
    return tiny.write_checkpoint(tmp_path / "model", tiny.CONFIGS["llama"])


def chat(llm):
    [result] = llm.chat(CONVERSATION, greedy(max_tokens=4), use_tqdm=False)
    return result.prompt, result.prompt_token_ids, result.outputs[0]


def move_template(folder, name):
    config = json.loads((folder / "tokenizer_config.json").read_text())
    template = config.pop("chat_template")
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    (folder / name).write_text(template if name.endswith("jinja") else json.dumps({"chat_template": template}))


@pytest.mark.parametrize("template", ["chat_template.jinja", "chat_template.json", None])
@pytest.mark.parametrize("from_windows", [False, True])
def test_text_files_in_any_form_give_the_same_model(make_llm, llm, folder, template, from_windows):
    (folder / "generation_config.json").write_text('{\n"temperature": 0.5\n}')
    if template:
        move_template(folder, template)
    for path in [*folder.glob("*.json"), *folder.glob("*.jinja")] * from_windows:
        path.write_bytes(codecs.BOM_UTF8 + path.read_bytes().replace(b"\n", b"\r\n"))
    other = make_llm(folder)
    assert chat(other) == chat(llm)
    assert other.get_default_sampling_params().temperature == 0.5


@pytest.mark.parametrize("model", ["llama", "gpt2", "mamba2"])
def test_names_without_the_base_models_prefix_and_stray_buffers(make_llm, tmp_path, model):
    folder, tensors = tiny.write_checkpoint(tmp_path, tiny.CONFIGS[model]), tiny.tensors(tiny.CONFIGS[model])
    tensors = {re.sub(r"^(model|transformer|backbone)\.", "", name): tensor for name, tensor in tensors.items()}
    strays = {"h.0.attn.bias": np.ones((1, 1, 4, 4), bool), "layers.0.self_attn.rotary_emb.inv_freq": np.ones(8)}
    save_file(tensors | strays, folder / "model.safetensors")
    assert_matches(make_llm(folder), reference.load(model)[:3])


def test_a_tensor_under_two_names_is_refused(make_llm, folder):
    save_file(tiny.tensors(tiny.CONFIGS["llama"]) | {"norm.weight": np.ones(64)}, folder / "model.safetensors")
    with pytest.raises(ValueError, match=r"has both .*norm\.weight and .*norm\.weight"):
        make_llm(folder)


def test_a_home_path_and_symlinks(make_llm, llm, folder, monkeypatch):
    (links := folder.parent / "links").mkdir()
    for path in folder.iterdir():
        (links / path.name).symlink_to(f"../model/{path.name}")
    (folder.parent / "latest").symlink_to("links")
    monkeypatch.setenv("HOME", str(folder.parent))
    assert chat(make_llm("~/latest")) == chat(llm)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("pytorch_model.bin", "pickles.*never loaded.*save_pretrained"),
        ("model-Q4.gguf", "GGUF is not supported, so use"),
    ],
)
def test_weights_in_another_format(make_llm, folder, name, message):
    (folder / "model.safetensors").rename(folder / name)
    with pytest.raises(ValueError, match=message):
        make_llm(folder)
    (folder / "config.json").unlink()
    with pytest.raises(ValueError, match=message):
        make_llm(folder)


def test_a_gguf_file_in_place_of_a_folder():
    with pytest.raises(ValueError, match="GGUF is not supported"):
        LLM("model-Q4.gguf")


@pytest.mark.parametrize("name", ["model.safetensors", "tokenizer.json"])
def test_a_git_lfs_pointer(make_llm, folder, name):
    (folder / name).write_text(f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 12345\n")
    with pytest.raises(ValueError, match=f"{name} is a Git LFS pointer.*git lfs pull"):
        make_llm(folder)


def test_a_checkpoints_own_code_is_never_run(make_llm, llm, folder):
    (folder / "custom.py").write_text("raise SystemExit('it ran')")
    classes = {
        "config.json": {"AutoConfig": "custom.A"},
        "tokenizer_config.json": {"AutoTokenizer": ["custom.B", None]},
    }
    for name, auto_map in classes.items():
        (folder / name).write_text(json.dumps(json.loads((folder / name).read_text()) | {"auto_map": auto_map}))
    assert chat(make_llm(folder, trust_remote_code=True)) == chat(llm)


@contextlib.contextmanager
def mock_hub(folder, downloads):
    """Serves the folder as `open/model`, and as `gated/model`, whose files are listed but refused."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            path, status, headers = self.path.partition("?")[0], 200, {"X-Repo-Commit": COMMIT}
            files = [
                {"type": "file", "path": one.name, "size": one.stat().st_size, "oid": f"{index:040}"}
                for index, one in enumerate(sorted(folder.iterdir()))
            ]
            if "/tree/" in path:
                body = json.dumps(files).encode()
            elif path.startswith("/api/"):
                siblings = [{"rfilename": one["path"]} for one in files]
                body = json.dumps({"id": "open/model", "sha": COMMIT, "siblings": siblings}).encode()
            elif path.startswith("/gated/"):
                status, headers, body = 401, {"X-Error-Code": "GatedRepo"}, b""
            else:
                [file] = [one for one in files if path.endswith("/" + one["path"])]
                body, headers["ETag"] = (folder / file["path"]).read_bytes(), file["oid"]
                downloads.add(file["path"])
            self.send_response(status)
            for name, value in {**headers, "Content-Length": len(body)}.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body * (self.command == "GET"))

        do_HEAD = do_GET

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def open_from_hub(endpoint, cache, *names):
    """In a process of its own, since the Hub's client reads its variables once. A line for each name."""
    script = f"""if True:
        from {Checkpoint.__module__} import Checkpoint
        for name in {names}:
            try:
                checkpoint = Checkpoint(name)
                print(checkpoint.config()["model_type"], *(path.name for path in checkpoint.weight_files()))
            except ValueError as error:
                print(error)
    """
    variables = {"HF_ENDPOINT": endpoint, "HF_HUB_CACHE": cache, "HF_HUB_OFFLINE": None, "HF_TOKEN": None}
    return run_python("-c", script, HF_HOME=cache, **variables).stdout.splitlines()


def test_the_hub_and_its_cache(folder, tmp_path):
    needed, downloads = {path.name for path in folder.iterdir()}, set()
    for name in ("pytorch_model.bin", "consolidated.safetensors", "modeling.py", "README.md", "merges.txt"):
        shutil.copy(folder / "config.json", folder / name)
    with mock_hub(folder, downloads) as endpoint:
        opened, gated = open_from_hub(endpoint, tmp_path / "cache", "open/model", "gated/model")
    assert (opened, downloads) == ("llama model.safetensors", needed)
    assert re.search("is gated; accept its terms.*hf auth login", gated)

    with socket.socket() as unanswering:
        unanswering.bind(("127.0.0.1", 0))
        endpoint = f"http://127.0.0.1:{unanswering.getsockname()[1]}"
        cached, missing = open_from_hub(endpoint, tmp_path / "cache", "open/model", "other/model")
    assert cached == opened
    assert re.search("'other/model'.*network", missing)
