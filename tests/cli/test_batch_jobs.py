import argparse
import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.numpy

from jax_runner import SamplingParams
from jax_runner.cli import batch, main
from jax_runner.cli.job_digests import model_digest
from jax_runner.cli.result_files import open_results
from jax_runner.engine.client import EngineClient
from jax_runner.engine.core import EngineCore
from jax_runner.engine.inputs.input_processor import InputProcessor
from tests import reference
from tests.support import tiny
from tests.support.helpers import ROOT

HELLO = [{"role": "user", "content": "Hi"}]
LINES = [
    {"prompt": "same", "max_tokens": 12},  # so that results come out of order
    {"prompt": "same", "seed": 3},
    {"prompt": "same", "temperature": 0, "id": "é"},
    {"prompt_token_ids": [5, 6], "n": 2},
    {"prompt": "same", "seed": -1},
    *[{"prompt": "same"}] * 8,
]


class Job:
    def __init__(self, command, folder):
        self.source = folder / "in.jsonl"
        self.target = folder / "out.jsonl"
        self.arguments = [*command, "--seed", "7", "--input", str(self.source), "--output", str(self.target)]
        self.give(LINES)

    def give(self, lines):
        self.source.write_text("".join(json.dumps(line) + "\n" for line in lines))

    def run(self, *extra):
        return main([*self.arguments, *extra])

    def results(self):
        records = [json.loads(line, parse_constant=pytest.fail) for line in self.target.read_text().splitlines()]
        return sorted(records, key=lambda record: record["line"])


@pytest.fixture
def job(command, tmp_path):
    return Job(command, tmp_path)


@pytest.fixture
def one_engine(monkeypatch, checkpoints):
    """Every run of the test borrows the same engine, to save its start."""
    from jax_runner.entrypoints import assembly

    options = {"dtype": "float32", "max_num_seqs": 4, "token_buckets": [32], "num_gpu_blocks_override": 64}
    with assembly.start_engine(checkpoints["llama"], **options) as engine:
        monkeypatch.setattr(assembly, "start_engine", lambda **arguments: contextlib.nullcontext(engine))
        yield


def test_lines_get_the_seeds_that_the_library_draws(job, make_llm):
    assert job.run() == 0
    prompts = [line.get("prompt") or line["prompt_token_ids"] for line in LINES]
    own = [{key: line[key] for key in line.keys() - {"prompt", "prompt_token_ids", "id"}} for line in LINES]
    expected = make_llm(seed=7).generate(prompts, [SamplingParams(**{"max_tokens": 4} | one) for one in own])
    found = [[output["token_ids"] for output in record["outputs"]] for record in job.results()]
    assert found == [[output.token_ids for output in result.outputs] for result in expected]
    assert len({str(tokens) for tokens in found}) == len(LINES)


def test_only_a_window_of_a_long_file_is_in_the_engine(job, one_engine, monkeypatch):
    monkeypatch.setattr(batch, "_TRIAL_ENTRIES", 2)
    process = InputProcessor.process
    ahead = []

    def count(*arguments, **options):
        ahead.append(len(ahead) - job.target.read_text().count("\n"))
        return process(*arguments, **options)

    monkeypatch.setattr(InputProcessor, "process", count)
    job.give(["a"] * 60)
    assert job.run() == 0
    assert [record["line"] for record in job.results()] == list(range(1, 61))
    assert max(ahead) <= 12  # twice max_num_seqs, and what was tried first


@pytest.mark.parametrize("line", ["word " * 2000, {"prompt": "a", "top_p": 2}, {"prompt": "a", "seed": 2**64}, 5])
def test_a_bad_line_deep_in_a_file_is_named_before_work_starts(job, monkeypatch, capsys, line):
    monkeypatch.setattr(batch, "_TRIAL_ENTRIES", 2)
    monkeypatch.setattr(EngineCore, "step", None)
    job.give([*[{"prompt": "a", "seed": 1}] * 20, line, "a"])
    assert job.run() == 1
    assert "line 21 of" in capsys.readouterr().err.splitlines()[-1]


def test_a_line_that_fails_only_in_its_turn_loses_nothing(job, one_engine, monkeypatch, capsys):
    monkeypatch.setattr(batch, "_TRIAL_ENTRIES", 2)
    job.give(["a", "b", {"prompt_token_ids": [999], "id": 1}, "the longest line of them all, which is tried first"])
    for extra in ([], ["--resume"]):
        assert job.run(*extra) == 1
        errors = capsys.readouterr().err
        assert "1 of 4 prompts" in errors.splitlines()[-1]
        assert extra or "line 3 of" in errors
        outputs = [record["outputs"][0] for record in job.results()]
        assert [output["finish_reason"] == "error" for output in outputs] == [False, False, True, False]
        assert "the id 999" in outputs[2]["stop_reason"]
        assert job.results()[2]["extra"] == {"id": 1}


@pytest.fixture
def failing(monkeypatch):
    """The prompt "bad" ends as one does whose logits aren't finite."""
    take_outputs = EngineClient.take_outputs

    def fail(client):
        results = take_outputs(client)
        for result in results:
            if result.finished and "bad" in result.prompt:
                result.outputs[0].finish_reason = "error"
                result.outputs[0].stop_reason = "not finite"
                result.outputs[0].cumulative_logprob = float("nan")
        return results

    monkeypatch.setattr(EngineClient, "take_outputs", fail)


def test_a_failed_request_is_reported_in_strict_json(job, command, one_engine, failing, capsys):
    job.give(["bad", {"prompt": "good", "score": [float("nan"), {"top": float("inf")}, "NaN"]}])
    assert job.run() == 1
    assert f"line 1 of {job.source}: not finite" in capsys.readouterr().err
    bad, good = job.results()
    assert bad["outputs"][0]["finish_reason"] == "error"
    assert good["extra"] == {"score": [None, {"top": None}, "NaN"]}
    assert main([*command, "good", "bad"]) == 1
    assert "prompt 1: not finite" in capsys.readouterr().err


def test_chat_reports_a_failed_answer(command, one_engine, failing, monkeypatch, capsys, tmp_path):
    (tmp_path / "typed").write_text("bad\n")
    with (tmp_path / "typed").open() as typed:
        monkeypatch.setattr("sys.stdin", typed)
        assert main(["chat", *command[1:]]) == 1
    assert capsys.readouterr().err.splitlines()[-1].endswith("ended in an error: not finite")


def check_resuming(job, cuts):
    assert job.run("--resume") == 0  # with no file yet
    whole = job.target.read_bytes()
    expected = job.results()
    for cut in cuts(whole):
        job.target.write_bytes(whole[:cut])
        assert job.run("--resume") == 0, cut
        assert job.results() == expected, cut
        assert job.target.read_bytes().startswith(whole[: whole.rfind(b"\n", 0, cut) + 1])


def test_resuming_gives_what_an_unbroken_run_would(job, one_engine):
    def cuts(whole):
        ends = [index + 1 for index, byte in enumerate(whole) if byte == ord("\n")]
        return [0, 3, 10, 30, *ends[::3], *(ends[4] + offset for offset in (-1, 1, 9, 11, 70)), len(whole) - 1]

    check_resuming(job, cuts)


@pytest.mark.slow
def test_resuming_from_anywhere(job, one_engine):
    check_resuming(job, lambda whole: range(0, len(whole), 7))


def test_results_without_a_digest_are_resumed_too(job, one_engine):
    job.give(["a", HELLO, {"prompt": "b", "id": 1}, "c"])
    assert job.run() == 0
    *kept, last = job.results()
    released = "".join(json.dumps({key: one[key] for key in one if key != "digest"}) + "\n" for one in kept)
    job.target.write_text(released + '{"line": 4, "prompt": "c", "te\0\0')
    assert job.run("--resume") == 0
    assert job.target.read_text() == released + json.dumps(last) + "\n"
    for other in (["x", HELLO, {"prompt": "b", "id": 1}], ["a", "Hi", {"prompt": "b", "id": 1}], ["a", HELLO, "b"]):
        job.give(other)
        job.target.write_text(released)
        assert job.run("--resume") == 1


def test_another_jobs_file_is_refused_and_kept(job, one_engine, capsys):
    assert job.run() == 0
    whole = job.target.read_bytes()
    first = whole.splitlines(keepends=True)[0]

    def assert_refused(content, *extra, lines=LINES):
        job.give(lines)
        job.target.write_bytes(content)
        assert job.run("--resume", *extra) == 1
        assert "can't resume" in capsys.readouterr().err.splitlines()[-1]
        assert job.target.read_bytes() == content

    for change in ({"prompt_token_ids": [5, 7]}, {"n": 3}, {"id": 1}):
        assert_refused(whole[:-5], lines=[*LINES[:3], LINES[3] | change, *LINES[4:]])
    assert_refused(whole, lines=LINES[:-1])
    assert_refused(first[:-5], lines=["other"] * len(LINES))
    for flag in (["--seed", "8"], ["--max-tokens", "5"], ["--chat"], ["--model", "another"], ["--dtype", "half"]):
        assert_refused(first, *flag)
    for content in (first * 2, b"my notes", b"12", first + b"notes", first[:40] + b"\n", job.source.read_bytes()):
        assert_refused(content)


def test_a_model_is_known_by_its_weights_and_not_its_path(job, one_engine, checkpoints, tmp_path):
    assert job.run() == 0
    assert job.run("--resume", "--model", str(shutil.copytree(checkpoints["llama"], tmp_path / "moved"))) == 0
    assert job.run("--resume", "--model", str(shutil.copytree(checkpoints["qwen3"], tmp_path / "llama"))) == 1


def test_other_model_flags_are_not_resumed(job, one_engine, capsys):
    assert job.run() == 0
    assert job.run("--resume", "--kv-cache-dtype", "auto", "--max-num-seqs", "2") == 0
    for flag in (["--quantization", "fp8"], ["--kv-cache-dtype", "fp8"], ["--runner", "pooling"]):
        assert job.run("--resume", *flag) == 1
        assert "such as --quantization" in capsys.readouterr().err.splitlines()[-1]


def test_a_model_whose_files_have_changed_is_not_resumed(job, one_engine, checkpoints, tmp_path, capsys):
    def changed_json(**fields):
        return lambda content: json.dumps(json.loads(content or "{}") | fields).encode()

    def changed_norm(content):
        tensors = safetensors.numpy.load(content)
        start = content.index(tensors["model.norm.weight"].tobytes())
        return content[:start] + b"\1" + content[start + 1 :]

    model = Path(shutil.copytree(checkpoints["llama"], tmp_path / "model"))
    adapter = tiny.write_adapter(tmp_path / "adapter", "lora-qv")
    job.arguments += ["--model", str(model)]
    assert job.run() == 0
    for name, change in [
        ("config.json", changed_json(rms_norm_eps=0.5)),
        ("generation_config.json", changed_json(eos_token_id=7)),
        ("tokenizer_config.json", changed_json(chat_template="other")),
        ("chat_template.jinja", lambda content: b"other"),
        ("model.safetensors", changed_norm),
    ]:
        path = model / name
        before = path.read_bytes() if path.exists() else b""
        path.write_bytes(change(before))
        assert job.run("--resume") == 1, name
        assert "other weights, config files" in capsys.readouterr().err.splitlines()[-1]
        path.write_bytes(before) if before else path.unlink()
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config, indent=8, sort_keys=True), "utf-8-sig", newline="\r\n")
    assert job.run("--resume") == 0

    parsed = argparse.Namespace(model=str(model), lora=str(adapter))
    digest = model_digest(parsed)
    (adapter / "adapter_config.json").write_bytes(
        changed_json(lora_alpha=1)((adapter / "adapter_config.json").read_text())
    )
    assert model_digest(parsed) != digest


def test_a_job_runs_and_resumes_beside_a_damaged_file_that_it_doesnt_need(job, checkpoints, tmp_path):
    model = Path(shutil.copytree(checkpoints["llama"], tmp_path / "model"))
    (model / "tokenizer.json").write_text("version https://git-lfs.github.com/spec/v1")
    (model / "special_tokens_map.json").write_text("")
    job.give(["a"])
    job.arguments += ["--model", str(model), "--tokenizer", str(checkpoints["llama"])]
    assert job.run() == 0
    assert job.run("--resume") == 0


def test_results_of_the_second_release_are_resumed(job, one_engine, tmp_path):
    """Its digests had two parts. These are the ones that it wrote for this job."""
    job.give(["a", "b"])
    record = {"line": 1, "digest": "88009adfb571-b89048d39c36", "prompt": "a", "text": "", "outputs": []}
    released = json.dumps(record) + "\n"
    job.target.write_text(released + json.dumps(record | {"line": 2, "digest": "155d4e37cc50-b89048d39c36"})[:60])
    assert job.run("--resume") == 0
    assert job.target.read_text().startswith(released)
    assert [record["prompt"] for record in job.results()] == ["a", "b"]


def test_an_adapter_is_read_once_for_the_whole_job(job, tmp_path, monkeypatch):
    folder = tiny.write_adapter(tmp_path / "adapter", "lora-qv")
    case = reference.load("lora-qv")[0]
    job.give([{"prompt_token_ids": case["prompt"], "temperature": 0}] * 3)
    monkeypatch.setattr(batch.BatchRunner, "check", lambda runner, entries: shutil.rmtree(folder))
    assert job.run("--lora", str(folder), "--max-loras", "2") == 0
    assert [record["outputs"][0]["token_ids"] for record in job.results()] == [case["tokens"][:4]] * 3


@pytest.mark.skipif(sys.platform == "win32", reason="needs flock")
def test_a_job_that_still_runs_is_not_resumed(job, command, capsys):
    with open_results(str(job.target)):
        assert job.run("--resume") == 1
    assert "another job" in capsys.readouterr().err
    assert main([*command, "--resume"]) == 1
    assert "needs --output" in capsys.readouterr().err


@pytest.fixture
def interruptible():
    """A shell starts a background job with SIGINT ignored, and children inherit that."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


def test_resuming_after_a_signal(job, one_engine, interruptible, monkeypatch, capsys):
    assert job.run() == 0
    expected = job.results()
    job.target.unlink()
    step = EngineCore.step

    def interrupt(core):
        if job.target.read_text().count("\n") >= 5:
            signal.raise_signal(signal.SIGINT)
        return step(core)

    with monkeypatch.context() as patch:
        patch.setattr(EngineCore, "step", interrupt)
        assert job.run() == 130
    assert "--resume" in capsys.readouterr().err.splitlines()[-1]
    assert len(job.results()) < len(expected)
    assert job.run("--resume") == 0
    assert job.results() == expected


@pytest.mark.slow
def test_resuming_after_a_process_is_interrupted_and_killed(job, interruptible):
    job.give(LINES * 100)
    assert job.run() == 0
    expected = job.results()
    job.target.write_text("")
    program = [sys.executable, "-m", "jax_runner", *job.arguments, "--resume"]
    for stop, status in ((signal.SIGINT, 130), (signal.SIGKILL, -signal.SIGKILL)):
        size = job.target.stat().st_size
        with subprocess.Popen(program, env=os.environ | {"PYTHONPATH": str(ROOT)}) as child:
            while job.target.stat().st_size < size + 5000:
                with pytest.raises(subprocess.TimeoutExpired):
                    child.wait(0.01)
            child.send_signal(stop)
            assert child.wait() == status
    assert job.run("--resume") == 0
    assert job.results() == expected


def request(custom_id, url="/v1/completions", **body):
    return {"custom_id": custom_id, "method": "POST", "url": url, "body": {"model": "tiny", **body}}


REQUESTS = [
    request("chat", "/v1/chat/completions", messages=HELLO, seed=3, max_completion_tokens=9, return_token_ids=True),
    request("two prompts", prompt=["same", "same"], n=2, return_token_ids=True) | {"note": "mine"},
    *(request(f"drawn {index}", prompt="same", return_token_ids=True) for index in range(3)),
]


@pytest.fixture
def openai_job(job):
    import pydantic  # noqa: F401 (so that its absence is a skip)

    job.arguments += ["--served-model-name", "tiny"]
    job.give(REQUESTS)
    return job


def choices_of(job):
    return [record["response"]["body"]["choices"] for record in job.results()]


def test_an_openai_batch_file_gets_openais_output_and_resumes(openai_job, one_engine, make_llm):
    job = openai_job
    assert job.run() == 0
    records = job.results()
    assert [record["custom_id"] for record in records] == [line["custom_id"] for line in REQUESTS]
    assert {(record["response"]["status_code"], record["error"]) for record in records} == {(200, None)}
    assert records[1]["extra"] == {"note": "mine"}
    [chat], *others = unbroken = choices_of(job)
    [expected] = make_llm().chat(HELLO, SamplingParams(seed=3, max_tokens=9))[0].outputs
    assert (chat["message"]["content"], chat["token_ids"]) == (expected.text, expected.token_ids)
    drawn = [tuple(choice["token_ids"]) for choices in others for choice in choices]
    assert (len(set(drawn)), max(map(len, drawn))) == (7, 4)  # each has a seed of its own, and the flag's length

    whole = job.target.read_bytes()
    job.target.write_bytes(whole[: len(whole) // 2])
    assert job.run("--resume") == 0
    assert choices_of(job) == unbroken
    job.give([REQUESTS[0] | {"custom_id": "another"}, *REQUESTS[1:]])
    assert job.run("--resume") == 1


def test_flags_fill_a_chats_body_in_its_own_terms(openai_job, one_engine):
    own = {"logprobs": False, "response_format": {"type": "json_object"}}
    openai_job.give([request("a", "/v1/chat/completions", messages=HELLO, **fields) for fields in ({}, own)])
    assert openai_job.run("--logprobs", "2", "--structured-outputs", '{"choice": ["no"]}') == 0
    [filled], [as_given] = choices_of(openai_job)
    assert (filled["message"]["content"], len(filled["logprobs"]["content"][0]["top_logprobs"])) == ("no", 2)
    assert (as_given["message"]["content"][0], as_given["logprobs"]) == ("{", None)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        (request("a", "/v1/images/generations"), "url must be one of"),
        (request("a", prompt="a", stream=True), "stream"),
        (request("a", prompt="a", model="another"), "--served-model-name"),
        (request("a", prompt="a", top_p=float("nan")), "NaN"),
        (request(None, prompt="a"), "custom_id"),
        (request("a", prompt="a") | {"method": "GET"}, "method"),
        (request("a", prompt="a") | {"temperature": 0}, "inside"),
        (request("a") | {"body": "a"}, "body"),
    ],
)
def test_a_bad_request_is_named_before_work_starts(openai_job, one_engine, capsys, line, words):
    openai_job.give([REQUESTS[0], line])
    assert openai_job.run() == 1
    error = capsys.readouterr().err.splitlines()[-1]
    assert "line 2 of" in error
    assert words in error
    assert not openai_job.target.exists() or not openai_job.target.read_text()


def test_a_request_that_fails_only_in_its_turn_gets_its_status(openai_job, one_engine, failing, monkeypatch, capsys):
    monkeypatch.setattr(batch, "_TRIAL_ENTRIES", 1)
    bodies = {"prompt": "a"}, {"prompt": "a", "n": 0}, {"prompt": "a", "model": "b"}, {"prompt": ["a" * 99, "bad"]}
    openai_job.give([request("a", **body) for body in bodies])
    for extra in ([], ["--resume"]):
        assert openai_job.run(*extra) == 1
        assert "3 of 4 prompts" in capsys.readouterr().err.splitlines()[-1]
        assert [record["response"]["status_code"] for record in openai_job.results()] == [200, 400, 404, 500]
