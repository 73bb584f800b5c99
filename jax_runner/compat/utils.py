"""The small helpers that vLLM's scripts import."""

import argparse
import json
import socket
import sys
import uuid
from collections.abc import Iterable, Sequence
from typing import Any

_NUM_SHOWN = 4


class FlexibleArgumentParser(argparse.ArgumentParser):
    """A parser that also takes `--max_model_len`, and `--flag.key value` for `--flag '{"key": value}'`."""

    def parse_known_args(self, args: Iterable[str] | None = None, namespace: Any = None) -> tuple[Any, list[str]]:
        words = iter(sys.argv[1:] if args is None else args)
        plain = []
        objects: dict[str, dict[str, Any]] = {}  # by flag
        for word in words:
            if word == "--":
                plain += [word, *words]
                break
            name, equals, value = word.partition("=")
            spelling, *keys = name.split(".")
            flag = self._known_flag(spelling)
            if flag is None:
                plain.append(word)
            elif not keys:
                plain.append(flag + equals + value)
            elif (text := value if equals else next(words, None)) is None:
                self.error(f"argument {name}: expected one argument")
            else:
                self._set_field(objects.setdefault(flag, {}), keys, text, name)
        for flag in objects:
            if any(word.partition("=")[0] == flag for word in plain):
                self.error(f"argument {flag}: give it whole or by its fields, not both")
        joined = [f"{flag}={json.dumps(fields)}" for flag, fields in objects.items()]
        return super().parse_known_args([*joined, *plain], namespace)

    def _known_flag(self, spelling: str) -> str | None:
        return next(
            (flag for flag in (spelling, spelling.replace("_", "-")) if flag in self._option_string_actions), None
        )

    def _set_field(self, fields: dict[str, Any], keys: Sequence[str], text: str, name: str) -> None:
        for key in keys[:-1]:
            fields = fields.setdefault(key, {})
            if not isinstance(fields, dict):
                self.error(f"argument {name}: {key} already has a value that is not an object")
        try:
            fields[keys[-1]] = json.loads(text)
        except ValueError:
            fields[keys[-1]] = text


def get_open_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def random_uuid() -> str:
    return uuid.uuid4().hex


def print_embeddings(embeds: Sequence[float], prefix: str = "Embeddings") -> None:
    shown = [str(value) for value in embeds[:_NUM_SHOWN]]
    if len(embeds) > _NUM_SHOWN:
        shown.append("...")
    print(f"{prefix}: [{', '.join(shown)}] (size={len(embeds)})")
