import codecs
import inspect
import io
import json
import shutil
import subprocess
import zipfile

import pytest

from jax_runner import LLM, SamplingParams
from jax_runner.cli import flags, main
from jax_runner.engine.core import EngineCore
from tests import reference
from tests.support.helpers import ROOT, generate, greedy, run_python

SMALL = ["--dtype", "float32", "--max-num-seqs", "4", "--token-buckets", "32", "--num-gpu-blocks-override", "64"]


@pytest.fixture
def command(checkpoints):
    return ["generate", "--model", str(checkpoints["llama"]), *SMALL, "--ignore-eos", "--max-tokens", "20"]


def test_it_prints_what_the_library_generates(command, llm, capsys):
    assert main([*command, "one", "--prompt", "two", "--no-async-scheduling"]) == 0
    assert capsys.readouterr().out == "\n\n".join(output.text for output in generate(llm, ["one", "two"])) + "\n"
    assert main([*command, "--chat", "Hi"]) == 0
    assert capsys.readouterr().out == llm.chat([{"role": "user", "content": "Hi"}], greedy())[0].outputs[0].text + "\n"


def records(text):
    return [json.loads(line) for line in text.splitlines()]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_text_file_reads_the_same_however_it_was_saved(command, llm, tmp_path, capsys, encoding):
    prompts = ["one", " 東京\u2028x", "[three]"]
    text = "\n".join(prompts) if encoding == "utf-8" else "\r\n" + "\r\n \r\n".join(prompts) + "\r\n\r\n"
    (tmp_path / "prompts").write_bytes(text.encode(encoding))
    assert main([*command, "--input", str(tmp_path / "prompts")]) == 0
    found = [(one["prompt"], one["text"]) for one in records(capsys.readouterr().out)]
    assert found == [(prompt, output.text) for prompt, output in zip(prompts, generate(llm, prompts), strict=True)]


def test_json_lines_are_written_as_they_finish(command, llm, tmp_path, monkeypatch):
    hello = [{"role": "user", "content": "Hi"}]
    lines = ["one", {"prompt_token_ids": [5, 6], "max_tokens": 2, "id": "a"}, {"messages": hello}, hello]
    source, target = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_bytes(codecs.BOM_UTF8 + "\r\n\r\n".join(map(json.dumps, lines)).encode())
    step, written = EngineCore.step, set()
    monkeypatch.setattr(EngineCore, "step", lambda core: written.add(target.read_text().count("\n")) or step(core))
    assert main([*command, "--input", str(source), "--output", str(target)]) == 0
    short, *others = records(target.read_text())
    assert (short["line"], short["extra"], len(short["outputs"][0]["token_ids"])) == (3, {"id": "a"}, 2)
    answer = llm.chat(hello, greedy())[0].outputs[0].text
    assert {one["line"]: one["text"] for one in others} == {1: generate(llm, "one")[0].text, 5: answer, 7: answer}
    assert {0, 1} <= written
    assert main([*command, "--input", str(source), "--output", str(target)]) == 1
    assert len(records(target.read_text())) == 4


@pytest.mark.parametrize(
    "line",
    [
        *(b'{"prompt": "cut', b"5", b'{"text": "a"}', b'""', b'"\xff"', b'{"prompt": 5}', b"[999]"),
        *(b'{"prompt": "a", "top_p": 2}', b'{"prompt": "a", "logprobs": 99}', b'{"messages": [{"content": "a"}]}'),
    ],
)
def test_a_bad_line_is_named_before_work_starts(command, tmp_path, capsys, monkeypatch, line):
    monkeypatch.setattr(EngineCore, "step", None)
    (tmp_path / "in.jsonl").write_bytes(b'"fine"\n\n' + line)
    assert main([*command, "--input", str(tmp_path / "in.jsonl")]) == 1
    assert f"line 3 of {tmp_path}" in capsys.readouterr().err.splitlines()[-1]


def test_nulls_are_absent_and_the_output_is_strict_json(command, llm, tmp_path, capsys):
    lines = [[5, 6], {"prompt": "a", "seed": None, "temperature": None}, {"prompt": "a", "logprobs": 2, "top_k": 1}]
    (tmp_path / "in").write_text("\n".join(map(json.dumps, lines)))
    assert main([*command, "--input", str(tmp_path / "in"), "--logprobs-mode", "processed_logprobs"]) == 0
    found = [json.loads(line, parse_constant=pytest.fail) for line in capsys.readouterr().out.splitlines()]
    assert [one["text"] for one in found] == [output.text for output in generate(llm, [[5, 6], "a", "a"])]


def test_an_adapter_and_a_grammar_by_flags(command, adapters, tmp_path, capsys):
    case = reference.load("lora-qv")[0]
    (tmp_path / "in").write_text(json.dumps(case["prompt"]))
    assert main([*command, "--input", str(tmp_path / "in"), "--lora", str(adapters["lora-qv"].lora_path)]) == 0
    assert records(capsys.readouterr().out)[0]["outputs"][0]["token_ids"] == case["tokens"]
    assert main([*command, "a", "--no-ignore-eos", "--structured-outputs", '{"choice": ["yes"]}']) == 0
    assert capsys.readouterr().out == "yes\n"


def test_chat_keeps_the_conversation(command, llm, capsys, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("Hi\n\nMore\n/reset\nHi\n"))
    assert main(["chat", *command[1:], "--system", "Be"]) == 0
    conversation = [{"role": "system", "content": "Be"}]
    for line in ("Hi", "More"):
        conversation.append({"role": "user", "content": line})
        conversation.append({"role": "assistant", "content": llm.chat(conversation, greedy())[0].outputs[0].text})
    assert capsys.readouterr().out == "".join(conversation[turn]["content"] + "\n" for turn in (2, 4, 2))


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
        (["--tensor-parallel-size", "99"], "tensor_parallel_size=99"),
    ],
)
def test_an_error_is_one_line(command, capsys, extra, message):
    with pytest.raises(SystemExit) as stopped:
        raise SystemExit(main([*command, *extra]))
    [line] = capsys.readouterr().err.splitlines()
    assert stopped.value.code != 0
    assert message in line


@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.slow)])
def test_installed_beside_a_users_own_models_py(command, llm, tmp_path, source):
    if source == "git" and not shutil.which("git"):
        pytest.skip("needs git")
    pytest.importorskip("build.env", reason="needs build")  # a folder named build would pass for the package
    pytest.importorskip("setuptools", minversion="77")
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
    (work / "script.py").write_text(
        "import importlib.metadata as m, vllm; assert m.version('vllm') == vllm.__version__"
    )
    run_python(*program, "run", "script.py", cwd=work, PYTHONPATH=site)
