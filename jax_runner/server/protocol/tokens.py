"""The bodies of `/tokenize` and `/detokenize`."""

from typing import Any

from ...utils import checks
from .bodies import BodyFields
from .conversations import read_conversation
from .served import ServedModel

MAX_DETOKENIZED = 1 << 20


def tokenize(served: ServedModel, body: Any) -> dict[str, Any]:
    tokenizer = served.require_tokenizer("/tokenize")
    fields = BodyFields(body)
    served.find(fields.take("model", str))
    returns_strings = fields.take("return_token_strs", bool, False)
    if (text := fields.take("prompt", str)) is None:
        token_ids = read_conversation(served, fields, fields.take("tools", list))["prompt_token_ids"]
    else:
        token_ids = served.input_processor.encode("prompt", text, fields.take("add_special_tokens", bool, True))
    fields.refuse_the_rest()
    return {
        "count": len(token_ids),
        "max_model_len": served.config.max_model_len,
        "tokens": token_ids,
        "token_strs": tokenizer.convert_ids_to_tokens(token_ids) if returns_strings else None,
    }


def detokenize(served: ServedModel, body: Any) -> dict[str, Any]:
    tokenizer = served.require_tokenizer("/detokenize")
    fields = BodyFields(body)
    served.find(fields.take("model", str))
    token_ids = fields.require("tokens", list)
    fields.refuse_the_rest()
    checks.integer("the number of tokens", len(token_ids), 0, MAX_DETOKENIZED)
    for token in token_ids:
        checks.integer("each of tokens", token, 0, served.config.vocab_size - 1)
    return {"prompt": tokenizer.backend_tokenizer.decode(token_ids, skip_special_tokens=False)}
