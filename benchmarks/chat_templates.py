"""Measures the CPU time from a conversation to its token ids, for each of the given chat templates.

python -m benchmarks.chat_templates gemma4.jinja qwen3.jinja
"""

import argparse
import json
import time
from pathlib import Path
from typing import Any

from jax_runner.engine.inputs.chat import FOR_AN_ANSWER, chat_prompts
from jax_runner.engine.inputs.input_processor import InputProcessor
from jax_runner.models.checkpoint.checkpoint import Checkpoint

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = "When is high tide? The table says `if depth[0] < 3`, and I can't read it. " * 4
SIZES = ((10, 10), (100, 100), (500, 100))  # rounds of four messages, and tools
REPEATS = 3

type Chat = tuple[list[dict[str, Any]], list[dict[str, Any]] | None]  # messages and tools


def agent_chat(num_rounds: int, num_tools: int) -> Chat:
    """Returns rounds of a question, a call, its result and an answer, and then a last question."""
    properties = {f"field_{index}": {"type": "string", "description": "A value to use"} for index in range(5)}
    function = {"description": TEXT, "parameters": {"type": "object", "properties": properties}}
    tools = [{"type": "function", "function": {"name": f"tool_{index}", **function}} for index in range(num_tools)]
    messages: list[dict[str, Any]] = []
    for index in range(num_rounds):
        called = {"name": "tool_0", "arguments": json.dumps({"field_0": "Oban"})}
        messages += [
            {"role": "user", "content": TEXT},
            {"role": "assistant", "tool_calls": [{"id": f"{index:09}", "type": "function", "function": called}]},
            {"role": "tool", "tool_call_id": f"{index:09}", "content": TEXT},
            {"role": "assistant", "content": TEXT},
        ]
    return [*messages, {"role": "user", "content": TEXT}], tools


def costly_chats() -> dict[str, Chat]:
    call = {"id": "0" * 9, "type": "function", "function": {"name": "a" * 250_000, "arguments": "{}"}}
    results = [{"role": "tool", "tool_call_id": "0" * 9, "content": ""}] * 2000
    return {
        "1,050 empty messages": ([{"role": "user", "content": ""}] * 1050, None),
        "a long name": (
            [{"role": "user", "content": "a"}, {"role": "assistant", "tool_calls": [call]}, *results],
            None,
        ),
    }


def measure(processor: InputProcessor, template: str, chat: Chat) -> str:
    messages, tools = chat
    seconds = []
    outcome = ""
    for _ in range(REPEATS):
        start = time.process_time()
        try:
            chat_prompts(processor, messages, FOR_AN_ANSWER | {"chat_template": template, "tools": tools})
        except ValueError as error:
            outcome = f", refused: {error}"
        seconds.append(time.process_time() - start)
    return f"{min(seconds) * 1000:,.0f} ms{outcome}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("templates", nargs="+", type=Path)
    paths = parser.parse_args().templates
    tokenizer = Checkpoint(TOKENIZER).tokenizer()
    processor = InputProcessor(
        tokenizer=tokenizer, vocab_size=len(tokenizer), eos_ids=frozenset(), max_model_len=2**20, max_logprobs=0, seed=0
    )
    chats = {f"{4 * rounds + 1} messages, {tools} tools": agent_chat(rounds, tools) for rounds, tools in SIZES}
    for path in paths:
        for name, chat in (chats | costly_chats()).items():
            print(f"{path.name}, {name}: {measure(processor, path.read_text(), chat)}")


if __name__ == "__main__":
    main()
