"""A Hub cache that another program filled, so that it lacks some of the repository's files."""

import json
import socket

import huggingface_hub
import pytest

from tests.models.checkpoint.test_checkpoint import COMMIT, mock_hub
from tests.support import tiny
from tests.support.helpers import run_python

pytestmark = pytest.mark.skipif(
    not hasattr(huggingface_hub, "get_cached_repo_tree"), reason="its cache doesn't list a repository's files"
)

SPARE = ["special_tokens_map.json", "added_tokens.json", "chat_template.json", "model.safetensors.index.json"]
DECIDING = ["generation_config.json", "chat_template.jinja", "modules.json", "tokenizer.json", "tokenizer_config.json"]
# For each name, a copy of the cache without that file is opened.
SCRIPT = """if True:
    import os, shutil, sys
    from pathlib import Path
    from jax_runner.models.checkpoint.checkpoint import Checkpoint
    cache, revision, *names = sys.argv[1:]
    for name in names:
        copy = Path(shutil.copytree(cache, os.path.join(os.environ["HF_HOME"], name), symlinks=True))
        next(copy.glob(f"*/snapshots/*/{name}")).unlink()
        try:
            checkpoint = Checkpoint("open/model", revision, download_dir=copy)
            checkpoint.config(), checkpoint.generation_config(), checkpoint.weight_files()
            print(checkpoint.tokenizer().encode("a"))
        except ValueError as error:
            print(error)
"""


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    folder = tiny.write_checkpoint(tmp_path_factory.mktemp("model"), tiny.CONFIGS["llama"])
    for name in {*SPARE, *DECIDING} - {path.name for path in folder.iterdir()}:
        (folder / name).write_text(json.dumps({}))
    cache = tmp_path_factory.mktemp("cache")
    with mock_hub(folder, set()) as endpoint:
        script = "import huggingface_hub; huggingface_hub.snapshot_download('open/model')"
        run_python("-c", script, HF_ENDPOINT=endpoint, HF_HUB_CACHE=cache, HF_HOME=cache, HF_HUB_OFFLINE=None)
    return cache


@pytest.mark.parametrize(
    ("offline", "revision"),
    [
        ("1", "main"),
        pytest.param("1", COMMIT, marks=pytest.mark.slow),
        pytest.param(None, "main", marks=pytest.mark.slow),
    ],
)
def test_only_a_file_that_could_change_the_result_is_needed(cache, tmp_path, offline, revision):
    with socket.socket() as unanswering:
        unanswering.bind(("127.0.0.1", 0))
        variables = {"HF_ENDPOINT": f"http://127.0.0.1:{unanswering.getsockname()[1]}", "HF_HUB_OFFLINE": offline}
        done = run_python("-c", SCRIPT, cache, revision, *SPARE, *DECIDING, HF_HOME=tmp_path, **variables)
    lines = dict(zip([*SPARE, *DECIDING], done.stdout.splitlines(), strict=True))
    for name in SPARE:
        assert lines[name] == str(tiny.byte_tokenizer().encode("a").ids)
    for name in DECIDING:
        assert f"needs its {name}, which is not in the Hub cache" in lines[name]
