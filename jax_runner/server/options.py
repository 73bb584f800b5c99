"""The one list of the server's options: `start_server` takes them, and the flags of `serve` are made from it."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from typing import Any

from ..engine.params import LoRARequest
from ..utils import checks
from .parsers.formats import REASONING_PARSERS, TOOL_CALL_PARSERS

KEY_VARIABLES = ("JAX_RUNNER_API_KEY", "VLLM_API_KEY")
_MAX_SECONDS = 1e6


def _described(default: Any, description: str) -> Any:
    return dataclasses.field(default=default, metadata={"help": description})


@dataclasses.dataclass(frozen=True, kw_only=True)
class ServerOptions:
    host: str = _described("127.0.0.1", "the address to listen on")
    port: int = _described(8000, "the port to listen on; 0 takes a free one")
    api_key: str | Sequence[str] | None = _described(
        None, f"keys, of which every route but /health needs one; ${KEY_VARIABLES[0]} otherwise"
    )
    served_model_name: str | Sequence[str] | None = _described(None, "the model's names in the API, if not its own")
    lora_modules: Mapping[str, str | os.PathLike[str] | LoRARequest] | None = _described(
        None, "adapters, which a request names as its model; implies --enable-lora"
    )
    chat_template: str | os.PathLike[str] | None = _described(None, "a file or a template, if not the tokenizer's")
    default_chat_template_kwargs: Mapping[str, Any] | None = _described(None, "variables for the chat template")
    generation_config: str = _described("auto", "auto follows generation_config.json, and vllm ignores it")
    override_generation_config: Mapping[str, Any] | None = _described(None, "fields that replace those of that file")
    enable_auto_tool_choice: bool = _described(True, "let the model choose whether to call a tool")
    tool_call_parser: str = _described("auto", f"the format of tool calls: {', '.join(TOOL_CALL_PARSERS)}")
    reasoning_parser: str = _described("auto", f"the format of reasoning: {', '.join(REASONING_PARSERS)}")
    max_body_bytes: int = _described(16 << 20, "the largest body of a request")
    max_completions: int = _described(256, "the most prompts times n in a request")
    max_num_queued_reqs: int = _described(2048, "the most completions that are waiting or running")
    max_audio_seconds: float = _described(600, "the longest recording to transcribe")
    client_timeout: float = _described(60, "seconds for which a client may keep a request or a response waiting")
    shutdown_timeout: float = _described(30, "seconds that requests get to finish when the server is stopped")
    warmup: bool = _described(True, "listen once any batch can run, and compile the other programs meanwhile")

    def __post_init__(self) -> None:
        checks.instance("host", self.host, str, "a name or an address")
        if not self.host:
            raise ValueError("host is empty; give 0.0.0.0 to listen on every interface")
        checks.integer("port", self.port, 0, 65535)
        for name in ("lora_modules", "default_chat_template_kwargs", "override_generation_config"):
            checks.instance(name, getattr(self, name), Mapping | None, "a dictionary")
        checks.one_of("generation_config", self.generation_config, ("auto", "vllm"))
        checks.one_of("tool_call_parser", self.tool_call_parser, TOOL_CALL_PARSERS)
        checks.one_of("reasoning_parser", self.reasoning_parser, REASONING_PARSERS)
        for name in ("enable_auto_tool_choice", "warmup"):
            checks.flag(name, getattr(self, name))
        for name in ("max_body_bytes", "max_completions", "max_num_queued_reqs"):
            checks.integer(name, getattr(self, name), 1)
        for name in ("max_audio_seconds", "client_timeout"):
            checks.number(name, getattr(self, name), 0, _MAX_SECONDS, above_low=True)
        checks.number("shutdown_timeout", self.shutdown_timeout, 0, _MAX_SECONDS)
        _texts("api_key", self.api_key)
        _texts("served_model_name", self.served_model_name)

    @property
    def model_names(self) -> list[str]:
        return _texts("served_model_name", self.served_model_name)

    def read_keys(self) -> list[str]:
        """Returns the API keys, from the option or else the environment. With none, the server is open to all."""
        if self.api_key is not None:
            return _texts("api_key", self.api_key)
        variable = next((name for name in KEY_VARIABLES if name in os.environ), None)
        return [] if variable is None else _texts(f"${variable}", os.environ[variable])


def _texts(name: str, given: Any) -> list[str]:
    """Returns an option's string or strings as a list. The error doesn't quote the value, which may be a key."""
    if given is None:
        return []
    texts = list(given) if isinstance(given, list | tuple) else [given]
    if not texts or not all(isinstance(text, str) and text and text == text.strip() for text in texts):
        raise ValueError(f"{name} must be a string or a list of them, not empty and with no space at either end")
    return texts
