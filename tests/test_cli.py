import inspect
import shutil
import subprocess
import zipfile

import pytest

from jax_runner import LLM, SamplingParams
from jax_runner.cli import flags, main
from tests.helpers import ROOT, generate, greedy, run_python

SMALL = ["--dtype", "float32", "--max-num-seqs", "4", "--token-buckets", "32", "--num-gpu-blocks-override", "64"]


@pytest.fixture
def command(checkpoints):
    return ["generate", "--model", str(checkpoints["llama"]), *SMALL, "--ignore-eos", "--max-tokens", "20"]


def test_it_prints_what_the_library_generates(command, llm, capsys):
    assert main([*command, "one", "--prompt", "two", "--no-async-scheduling"]) == 0
    assert capsys.readouterr().out == "\n\n".join(output.text for output in generate(llm, ["one", "two"])) + "\n"
    assert main([*command, "--chat", "Hi"]) == 0
    assert capsys.readouterr().out == llm.chat([{"role": "user", "content": "Hi"}], greedy())[0].outputs[0].text + "\n"


def test_every_flag_is_an_argument():
    assert flags.ENGINE.keys() <= inspect.signature(LLM).parameters.keys()
    assert flags.SAMPLING.keys() <= inspect.signature(SamplingParams).parameters.keys()


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        (["--top-p", "nan"], "top_p"),
        (["--block-size", "x"], "--block-size"),
        (["--hf-overrides", '{"hidden_size": "wide"}'], "hidden_size"),
        (["--hf-overrides", "[1]"], "not a JSON object"),
        (["--tensor-parallel-size", "2"], "--tensor-parallel-size"),
    ],
)
def test_an_error_is_one_line(command, capsys, extra, message):
    with pytest.raises(SystemExit) as stopped:
        raise SystemExit(main([*command, *extra]))
    [line] = capsys.readouterr().err.splitlines()
    assert stopped.value.code != 0
    assert message in line


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_beside_a_users_own_models_py(command, llm, tmp_path, source):
    if source == "git" and not shutil.which("git"):
        pytest.skip("needs git")
    pytest.importorskip("build")
    project, site, work = tmp_path / "project", tmp_path / "site", tmp_path / "work"
    shutil.copytree(ROOT, project, symlinks=True, ignore=shutil.ignore_patterns(".*", "build", "dist", "*.egg-info"))
    if source == "wheel":
        run_python("-m", "build", "--no-isolation", cwd=project)  # by way of an sdist
        [target] = project.glob("dist/*.whl")
        with zipfile.ZipFile(target) as wheel:
            assert {name.split("/")[0].split("-")[0] for name in wheel.namelist()} == {"jax_runner"}
    else:
        for arguments in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "--message", "Test"]):
            identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
            subprocess.run(["git", *identity, *arguments], cwd=project, check=True, capture_output=True)
        target = f"git+{project.as_uri()}"
    run_python("-m", "pip", "install", "--no-deps", "--no-index", "--no-build-isolation", "--target", site, target)

    work.mkdir()
    for name in ("models.py", "attention.py"):
        (work / name).write_text("raise SystemExit('the user\\'s own module was imported')")
    where = run_python("-c", "import jax_runner.models as m; print(m.__file__)", cwd=work, PYTHONPATH=site).stdout
    assert where.startswith(str(site))
    program = [site / "bin" / "jax-runner"] if source == "wheel" else ["-m", "jax_runner"]
    done = run_python(*program, *command, "one", cwd=work, PYTHONPATH=site)
    assert done.stdout.splitlines() == (generate(llm, "one")[0].text + "\n").splitlines()
