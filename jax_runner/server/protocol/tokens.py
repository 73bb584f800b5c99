"""Answers `/tokenize` and `/detokenize`."""

from typing import Any

from ...utils import checks
from .bodies import DetokenizeBody, TokenizeChatBody, TokenizeTextBody
from .conversations import read_conversation
from .served import ServedModel


def tokenize(served: ServedModel, given: Any) -> dict[str, Any]:
    tokenizer = served.require_tokenizer("/tokenize")
    has_text = isinstance(given, dict) and given.get("prompt") is not None
    body = TokenizeTextBody.read(given) if has_text else TokenizeChatBody.read(given)
    served.find(body.model)
    if isinstance(body, TokenizeTextBody):
        token_ids = served.input_processor.encode("prompt", body.prompt, body.add_special_tokens)
    else:
        token_ids = read_conversation(served, body)["prompt_token_ids"]
    return {
        "count": len(token_ids),
        "max_model_len": served.config.max_model_len,
        "tokens": token_ids,
        "token_strs": tokenizer.convert_ids_to_tokens(token_ids) if body.return_token_strs else None,
    }


def detokenize(served: ServedModel, given: Any) -> dict[str, Any]:
    tokenizer = served.require_tokenizer("/detokenize")
    body = DetokenizeBody.read(given)
    served.find(body.model)
    for token in body.tokens:
        checks.integer("each of tokens", token, 0, served.config.vocab_size - 1)
    return {"prompt": tokenizer.backend_tokenizer.decode(body.tokens, skip_special_tokens=False)}
