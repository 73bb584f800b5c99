"""A program that was written against commit 001adb9 keeps working."""

import json
import sys
from pathlib import Path

import jax
import pytest
from flax import nnx

import jax_runner
from jax_runner.models import registry
from tests import reference
from tests.release import surface
from tests.support import tiny
from tests.support.helpers import assert_matches

RELEASED = json.loads(Path(__file__).with_name("first_release.json").read_text())


def breaks(released, current):
    """What a call that was right then could trip over now."""
    positional = [one for one in released if one[1] == "either"]
    found = [] if current[: len(positional)] == positional else ["the positional parameters differ"]
    now = {name: default for name, _, default in current}
    found += [f"{name} is gone, or has another default" for name, _, default in released if now.get(name) != default]
    known = {name for name, _, _ in released}
    return found + [f"{name} is new and required" for name in now.keys() - known if now[name] == "required"]


def test_names_and_arguments(llm):
    current = surface.names(llm)
    assert RELEASED["names"].keys() - current.keys() == set()
    for name, parameters in RELEASED["names"].items():
        assert breaks(parameters or [], current[name] or []) == [], name


@pytest.mark.parametrize(
    "changed",
    [lambda b, a, *, c=1: 0, lambda a, b, *, c=2: 0, lambda a, b: 0, lambda a, b, *, c=1, d: 0, lambda a, *, b, c=1: 0],
)
def test_a_changed_signature_would_be_seen(changed):
    released = surface.parameters(lambda a, b, *, c=1: 0)
    assert not breaks(released, surface.parameters(lambda a, b, new=0, *, c=1: 0))
    assert breaks(released, surface.parameters(changed))


def test_flags():
    assert RELEASED["flags"].items() - surface.flags().items() == set()


def test_seeded_tokens(llm):
    assert surface.seeded_tokens(llm) == RELEASED["seeded_tokens"]["llama"]


@pytest.mark.parametrize("name", RELEASED["states"])
def test_the_paths_and_shapes_of_the_models_state(make_llm, name):
    assert surface.state(make_llm(name).model) == RELEASED["states"][name]


@pytest.mark.parametrize(("index", "name"), list(enumerate(tiny.OUTSIDE_CONFIGS)))
def test_the_examples_that_add_a_family(make_llm, monkeypatch, tmp_path, index, name):
    monkeypatch.setattr(registry, "_families", dict(registry._families))
    exec(RELEASED["examples"][f"models {index}"], {"__name__": "example"})
    assert_matches(make_llm(tiny.write_checkpoint(tmp_path, tiny.OUTSIDE_CONFIGS[name])), reference.load(name)[:4])


@pytest.mark.parametrize("name", [name for name in RELEASED["examples"] if not name.startswith("models")])
def test_the_other_examples(make_llm, checkpoints, adapters, monkeypatch, name):
    """On a tiny model, and on this process's devices."""
    if name.startswith("parallel") and jax.local_device_count() < 4:
        pytest.skip("needs four devices")
    engines = []

    def tiny_llm(model, **options):
        if "tensor_parallel_size" in options:
            options["tensor_parallel_size"] = 2
        engines.append(make_llm(**options))
        return engines[-1]

    llm = make_llm()
    given = {"llm": llm, "LLM": tiny_llm, "SamplingParams": jax_runner.SamplingParams, "nnx": nnx}
    given |= {"model": "any", "smaller": checkpoints["llama"], "prompts": ["a"], "dataset": [["a"]]}
    given["train"] = lambda graph, weights, results: weights
    monkeypatch.setattr(jax_runner, "LLM", tiny_llm, raising=False)
    monkeypatch.setattr(jax.distributed, "initialize", lambda *arguments, **options: None)
    monkeypatch.setattr(sys, "argv", ["example", "0"])
    code = RELEASED["examples"][name].replace("path/to/adapter", str(next(iter(adapters.values())).lora_path))
    exec(code, given)
    if "generate(" in code:
        assert sum(engine.stats().num_steps for engine in (llm, *engines)) > 0
    assert len(engines) == code.count("LLM(")
