"""Describes the public surface of whichever jax_runner is imported.

first_release.json is what `python -m tests.release.surface` prints in a checkout of commit 001adb9, with this file
added. It is never written again: a later release gets a file of its own.
"""

import argparse
import dataclasses
import importlib
import inspect
import json
import re
import tempfile
import typing
from pathlib import Path

import jax
from flax import nnx

from jax_runner import LLM, SamplingParams
from tests.support import tiny

PACKAGES = ("jax_runner", "jax_runner.attention", "jax_runner.models")
COMMANDS = ("generate", "chat", "inspect", "check", "bench")
# Of these classes, the docs give users only some members.
DOCUMENTED = {"Context": {"attend"}}
SEEDED = [
    {"temperature": 1.0},
    {"temperature": 0.8, "seed": 1, "min_p": 0.05},
    {"temperature": 1.2, "seed": 2, "top_k": 20, "top_p": 0.9, "n": 2},
    {"seed": 3, "repetition_penalty": 1.5, "frequency_penalty": -0.8, "presence_penalty": 0.3, "logit_bias": {7: 2}},
]


def parameters(function):
    """Name, kind and default. A default that isn't plain data is only said to exist."""

    def default(value):
        is_plain = isinstance(value, str | int | float | tuple | None)
        return "required" if value is inspect.Parameter.empty else repr(value) if is_plain else "optional"

    found = inspect.signature(function).parameters.values()
    named = [one for one in found if one.name != "self" and one.kind not in (one.VAR_KEYWORD, one.VAR_POSITIONAL)]
    return [[one.name, "keyword" if one.kind is one.KEYWORD_ONLY else "either", default(one.default)] for one in named]


def members(cls, name):
    """A method's parameters, and None for a field or a property."""
    found = (
        dict.fromkeys(f"{name}.{field.name}" for field in dataclasses.fields(cls))
        if dataclasses.is_dataclass(cls)
        else {}
    )
    for member, value in vars(cls).items():
        if not member.startswith("_") and member in DOCUMENTED.get(name.rpartition(".")[2], [member]):
            is_method = inspect.isfunction(value) or isinstance(value, classmethod)
            found[f"{name}.{member}"] = parameters(getattr(cls, member)) if is_method else None
    return found


def names(llm):
    found = {}
    for package in map(importlib.import_module, PACKAGES):
        for export in package.__all__:
            name = f"{package.__name__}.{export}"
            value = getattr(package, export)
            has_signature = export not in DOCUMENTED and not typing.is_typeddict(value)
            found[name] = parameters(value.__init__ if export == "Model" else value) if has_signature else None
            if inspect.isclass(value):
                found |= members(value, name)
    with llm.log_steps() as steps:
        llm.generate([1], SamplingParams(temperature=0, max_tokens=1), use_tqdm=False)
    for name, value in {"llm_engine": llm.llm_engine, "stats()": llm.stats(), "log_steps()": steps[0]}.items():
        found |= members(type(value), name)
    return found


def flags():
    """How each is read: its number of values, and its type."""
    found = {}
    for command in COMMANDS:
        parser = argparse.ArgumentParser()
        importlib.import_module(f"jax_runner.cli.{command}").add_arguments(parser)
        for action in parser._actions:
            for flag in action.option_strings or [action.dest]:
                found[f"{command} {flag}"] = f"{action.nargs} {getattr(action.type, '__name__', 'str')}"
    return found


def state(model):
    leaves = jax.tree.leaves_with_path(nnx.state(model))
    return {jax.tree_util.keystr(path): f"{leaf.dtype}{list(leaf.shape)}" for path, leaf in leaves}


def seeded_tokens(llm):
    """The engine must be new, since the first request takes its seed from the engine's."""
    params = [SamplingParams(**settings, max_tokens=24, ignore_eos=True) for settings in SEEDED]
    results = llm.generate([[5, 6, 7, 5, 6]] * len(params), params, use_tqdm=False)
    return [" ".join(map(str, output.token_ids)) for result in results for output in result.outputs]


def examples():
    docs = [Path("README.md"), *sorted(Path("docs").glob("*.md"))]
    blocks = {doc.stem: re.findall(r"```python\n(.*?)```", doc.read_text(), re.DOTALL) for doc in docs}
    return {f"{doc} {index}": code for doc, codes in blocks.items() for index, code in enumerate(codes)}


def main():
    with tempfile.TemporaryDirectory() as root:

        def engine(name):
            folder = tiny.write_checkpoint(Path(root, name), tiny.CONFIGS[name])
            return LLM(folder, dtype="float32", max_num_seqs=4, token_buckets=[32], use_tqdm_on_load=False)

        llm = engine("llama")
        sections = {"seeded_tokens": {"llama": seeded_tokens(llm)}, "names": names(llm), "flags": flags()}
        sections["states"] = {name: state(engine(name).model) for name in tiny.CONFIGS if name != "llama"}
        sections["states"]["llama"] = state(llm.model)
        sections["examples"] = examples()
    lines = {
        section: ",\n".join(f"  {json.dumps(name)}: {json.dumps(value)}" for name, value in entries.items())
        for section, entries in sections.items()
    }
    print("{" + ",\n".join(f'"{section}": {{\n{text}\n}}' for section, text in lines.items()) + "}")


if __name__ == "__main__":
    main()
