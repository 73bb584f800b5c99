"""A model as the API offers it: its names, adapters and defaults."""

import logging
import os
import time
from typing import TYPE_CHECKING, Any

from ...engine.inputs.chat_template import load_chat_template
from ...engine.inputs.prompt_reader import TokenizedPrompt
from ...engine.outputs.vocabulary import Vocabulary
from ...engine.params import LoRARequest, SamplingParams
from ...utils import checks
from ..options import ServerOptions
from ..parsers.formats import choose_format
from .wire import ApiError

if TYPE_CHECKING:
    from ...entrypoints.assembly import Engine

logger = logging.getLogger("jax_runner")

COMPLETIONS = "/v1/completions"
CHAT = "/v1/chat/completions"
EMBEDDINGS = "/v1/embeddings"
RERANK = "/v1/rerank"
TRANSCRIPTIONS = "/v1/audio/transcriptions"


class ServedModel:
    def __init__(self, engine: "Engine", options: ServerOptions) -> None:
        self.engine = engine
        self.options = options
        self.config = engine.model_config
        self.routes = _routes_of(engine)
        self.input_processor = engine.input_processor
        self.tokenizer = engine.input_processor.tokenizer  # None: the server takes only token ids
        self.vocabulary = None
        if self.tokenizer is not None:
            self.vocabulary = Vocabulary(self.tokenizer.backend_tokenizer, self.config.vocab_size)
        self.names = options.model_names or [self.config.model]
        self.created = int(time.time())
        self.chat_template = load_chat_template(options.chat_template, self.tokenizer)
        self.reply_format = choose_format(
            self.tokenizer, self.chat_template, options.tool_call_parser, options.reasoning_parser
        )
        self.sampling_defaults = self._read_sampling_defaults()
        self.adapters: dict[str, LoRARequest] = {}  # replaced and never changed, since other threads read it
        for name, adapter in (options.lora_modules or {}).items():
            self.set_adapter(name, adapter)

    def check_route(self, route: str) -> None:
        if route not in self.routes:
            could_pool = route in (EMBEDDINGS, RERANK) and COMPLETIONS in self.routes
            advice = "; for the embedding of its last token, serve it with --runner pooling" if could_pool else ""
            raise ApiError(400, f"this model can't answer {route}, only {' and '.join(self.routes)}{advice}")

    def find(self, name: str | None) -> tuple[str, LoRARequest | None]:
        """Returns the model name to answer with, and its adapter. A name is only looked up, never opened as a path."""
        adapters = self.adapters
        if name in adapters:
            return name, adapters[name]
        if name is None or name in self.names:
            return name or self.names[0], None
        message = (
            f"the model {checks.brief(name)} is not served here; the models are {[*self.names, *adapters]}, "
            "and --served-model-name gives other names"
        )
        raise ApiError(404, message, code="model_not_found", param="model")

    def set_adapter(self, name: str, adapter: str | os.PathLike[str] | LoRARequest | None) -> None:
        """Serves an adapter as the model `name`, or with None stops serving it."""
        checks.instance("an adapter's name", name, str, "a string")
        if not name or name in self.names:
            raise ValueError(f"an adapter can't be named {name!r}; it needs a name that is not the model's")
        if adapter is None:
            self.adapters = {other: one for other, one in self.adapters.items() if other != name}
            return
        request = adapter if isinstance(adapter, LoRARequest) else LoRARequest(name, 1, adapter)
        self._read_adapter(request)  # so that a bad one is refused now
        self.adapters = self.adapters | {name: request}

    def check_readable(self, name: str, adapter: LoRARequest) -> None:
        """Raises 503 if an adapter can't be read, as while a trainer saves it. The client must not learn the path."""
        try:
            self._read_adapter(adapter)
        except ValueError as error:
            logger.warning("%s", error)
            raise ApiError(503, f"the adapter {name!r} can't be read now; the server's log says why") from error

    def require_tokenizer(self, use: str) -> Any:
        if self.tokenizer is None:
            raise ValueError(f"{use} needs a tokenizer, and this server has none")
        return self.tokenizer

    def _read_adapter(self, adapter: LoRARequest) -> None:
        self.input_processor.make_prefill_only([TokenizedPrompt(None, [0])], [None], adapter)

    def _read_sampling_defaults(self) -> dict[str, Any]:
        from ...models.checkpoint.generation import sampling_defaults  # imports JAX, which `--help` shouldn't wait for

        transcribes = self.config.is_encoder_decoder
        from_file = self.engine.generation_config if self.options.generation_config == "auto" else {}
        overrides = dict(self.options.override_generation_config or {})
        if "temperature" in overrides:
            overrides.setdefault("do_sample", True)
        try:
            defaults = sampling_defaults({**from_file, **overrides}, self.config.vocab_size, transcribes)
            SamplingParams(**defaults)
        except (ValueError, TypeError) as error:
            raise ValueError(f"the generation config can't be followed, so override it: {error}") from error
        if "max_new_tokens" not in {**from_file, **overrides} and not transcribes:
            defaults.pop("max_tokens", None)  # this default only made room for min_tokens
        return defaults


def _routes_of(engine: "Engine") -> tuple[str, ...]:
    if engine.model_config.is_encoder_decoder:
        return (TRANSCRIPTIONS,)
    routes = (COMPLETIONS, CHAT) if "generate" in engine.model_config.supported_tasks else ()
    if (shape := engine.pooling_processor.shape) is None:
        return routes
    if shape.task == "embed":
        return (*routes, EMBEDDINGS, RERANK)
    if shape.size == 1:
        return (*routes, RERANK)
    if not routes:
        raise ValueError(f"no route takes a classifier with {shape.size} labels; use LLM.classify, or --convert embed")
    return routes
