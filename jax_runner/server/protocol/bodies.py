"""The body of each route's request, as a pydantic model.

A field of type `Any` is checked by the code that uses it, which is mostly `SamplingParams` or the engine. Limits that
depend on the model or on the server's options are checked by the route's `ApiCall`.
"""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, InstanceOf, model_validator

from .validation import Body, only, parsed_as

JsonObject = InstanceOf[dict]  # pydantic would copy a plain `dict`
FormInteger = Annotated[int, parsed_as(int)]
FormNumber = Annotated[float, parsed_as(float)]
_LOWER_CASE = BeforeValidator(lambda text: text.lower())


class CallBody(Body):
    """The fields of every route that runs the model."""

    ignored: ClassVar = {"user"}

    model: str | None = None
    request_id: str | None = Field(None, max_length=256)
    priority: Any = 0


class SamplingFields(Body):
    """The fields that go to `SamplingParams` under the same names."""

    n: Any = None
    temperature: Any = None
    top_p: Any = None
    top_k: Any = None
    min_p: Any = None
    seed: Any = None
    max_tokens: Any = None
    min_tokens: Any = None
    stop: Any = None
    stop_token_ids: Any = None
    include_stop_str_in_output: Any = None
    ignore_eos: Any = None
    presence_penalty: Any = None
    frequency_penalty: Any = None
    repetition_penalty: Any = None
    logit_bias: Any = None
    allowed_token_ids: Any = None
    bad_words: Any = None
    prompt_logprobs: Any = None
    skip_special_tokens: Any = None
    spaces_between_special_tokens: Any = None


class StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False
    include_obfuscation: bool = False  # has no effect


class NamedSchema(Body):
    ignored: ClassVar = {"name", "description", "strict"}  # the schema is always enforced

    content: JsonObject = Field(alias="schema")


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    @model_validator(mode="after")
    def _check_schema(self) -> Self:
        if self.type == "json_schema" and self.json_schema is None:
            raise ValueError("response_format.json_schema is required")
        if self.type != "json_schema" and self.json_schema is not None:
            raise ValueError("the field 'response_format.json_schema' is not supported; leave it out")
        return self

    def structure(self) -> dict[str, Any]:
        """Returns the arguments of `StructuredOutputsParams`, or none for free text."""
        if self.json_schema is not None:
            return {"json": self.json_schema.content}
        return {"json_object": True} if self.type == "json_object" else {}


class StructuredOutputs(Body):
    json_schema: Any = Field(None, alias="json")
    json_object: Any = None
    regex: Any = None
    choice: Any = None
    grammar: Any = None
    whitespace_pattern: Any = None
    disable_any_whitespace: Annotated[Any, only(True)] = None
    disable_additional_properties: Annotated[Any, only(False)] = None

    def structure(self) -> dict[str, Any]:
        """Returns the arguments of `StructuredOutputsParams`, or none for free text."""
        return self.given("json", "json_object", "regex", "choice", "grammar", "whitespace_pattern")


class GenerationBody(SamplingFields, CallBody):
    """The fields that completions and chat share."""

    ignored: ClassVar = CallBody.ignored | {
        "metadata",
        "prediction",
        "prompt_cache_key",
        "prompt_cache_options",
        "prompt_cache_retention",
        "safety_identifier",
        "service_tier",
        "session_id",
        "store",
        "stream_interval",
        "verbosity",
    }

    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    echo: bool = False
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    cache_salt: Any = None
    truncate_prompt_tokens: Any = None
    truncation_side: Any = None
    best_of: Any = 1  # must be 1 or `n`
    function_call: Annotated[Any, only("none")] = None
    functions: Annotated[Any, only([])] = None
    length_penalty: Annotated[Any, only(1)] = None
    modalities: Annotated[Any, only(["text"])] = None
    suffix: Annotated[Any, only("")] = None
    use_beam_search: Annotated[Any, only(False)] = None


class ConversationFields(Body):
    """The fields that go through the chat template."""

    messages: list[JsonObject] = Field(min_length=1, max_length=2048, fail_fast=True)
    tools: list[Any] | None = Field(None, max_length=512)
    documents: list[Any] | None = None
    chat_template: Any = None  # refused, with advice
    chat_template_kwargs: JsonObject | None = None
    reasoning_effort: str | None = None
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None  # None: unless the final message is continued
    add_special_tokens: bool = False


class CompletionBody(GenerationBody):
    prompt: Any
    logprobs: Any = None
    add_special_tokens: bool = True


class ChatBody(ConversationFields, GenerationBody):
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: Any = 0
    include_reasoning: bool = True
    tool_choice: Any = None
    parallel_tool_calls: bool | None = None


class PoolingBody(CallBody):
    """The fields that embeddings and reranking share."""

    use_activation: Any = None
    prompt_name: Any = None
    add_special_tokens: Any = None
    truncate_prompt_tokens: Any = None
    truncation_side: Any = None

    def tokenization(self) -> dict[str, Any]:
        return self.given("add_special_tokens", "truncate_prompt_tokens", "truncation_side")


class EmbeddingBody(PoolingBody):
    input: Any
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Any = None
    cache_salt: Any = None
    embed_dtype: Annotated[Any, only("float32")] = None
    endianness: Annotated[Any, only("little")] = None


class RerankDocument(Body):
    text: str


class RerankBody(PoolingBody):
    query: str
    documents: list[Any]  # strings or `RerankDocument`s, which are read once their number has been checked
    top_n: int = Field(0, ge=0)  # 0: all
    return_documents: bool = True


class FormSamplingFields(Body):
    """The fields of a form that go to `SamplingParams` under the same names."""

    temperature: FormNumber | None = None
    top_p: FormNumber | None = None
    top_k: FormInteger | None = None
    min_p: FormNumber | None = None
    seed: FormInteger | None = None
    presence_penalty: FormNumber | None = None
    frequency_penalty: FormNumber | None = None
    repetition_penalty: FormNumber | None = None


class TranscriptionBody(FormSamplingFields, CallBody):
    file: bytes
    language: str | None = None
    prompt: str = ""
    response_format: Literal["json", "text"] = "json"
    max_completion_tokens: Annotated[int, Field(ge=1), parsed_as(int)] | None = None
    priority: FormInteger = 0
    n: Annotated[Any, _LOWER_CASE, only("1")] = None
    stream: Annotated[Any, _LOWER_CASE, only("false")] = None
    use_beam_search: Annotated[Any, _LOWER_CASE, only("false")] = None


class TokenizeTextBody(Body):
    model: str | None = None
    prompt: str
    add_special_tokens: bool = True
    return_token_strs: bool = False


class TokenizeChatBody(ConversationFields):
    model: str | None = None
    return_token_strs: bool = False


class DetokenizeBody(Body):
    model: str | None = None
    tokens: list[Any] = Field(max_length=1 << 20)
