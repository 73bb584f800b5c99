"""Turns a caller's prompt into token ids that fit the model."""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

from ...utils import checks
from ..records import EncoderInput
from .chat_template import ChatTemplate
from .control_tokens import ControlTokens
from .model_inputs import ModelInputs
from .private_tokenizer import PrivateTokenizer, lowercasing_copy
from .prompts import as_prompt_list, parse_prompt
from .text_length import TextLengthChecker
from .tokenization import AS_MANY_AS_FIT, Tokenization, count_added_tokens, truncate

_MAX_TOKENS_TO_TRUNCATE = 1 << 24
_CACHED_TEMPLATES = 8
_TRUNCATION_ADVICE = (
    '; to cut it, pass tokenization_kwargs={"truncation": True}, or truncate_prompt_tokens=-1 to the server'
)


class TokenizedPrompt(NamedTuple):
    text: str | None  # None for a prompt given as ids
    token_ids: list[int]
    cache_salt: str | None = None
    first_text_len: int | None = None  # where a pair's second token type starts; None: it has only the first
    encoder_input: EncoderInput | None = None  # None: it has no media


class PooledText(NamedTuple):
    """How the checkpoint wants a text read for pooling."""

    max_len: int | None = None  # None: max_model_len
    lowercases: bool = False


class PromptReader:
    def __init__(
        self,
        *,
        tokenizer: Any,  # from transformers; None: ids only
        vocab_size: int,
        max_model_len: int,
        length_note: str,  # why max_model_len is what it is
        only_pools: bool,
        pooled_text: PooledText,
        model_inputs: ModelInputs,
    ) -> None:
        self._tokenizer = None if tokenizer is None else PrivateTokenizer(tokenizer)
        self.max_model_len = max_model_len
        self.model_inputs = model_inputs
        self._text_length = None if tokenizer is None else TextLengthChecker(tokenizer.backend_tokenizer)
        self._control_tokens = functools.lru_cache(_CACHED_TEMPLATES)(ControlTokens)
        self._vocab_size = vocab_size
        self._length_note = length_note + (_TRUNCATION_ADVICE if only_pools else "")
        lowercases = pooled_text.lowercases and tokenizer is not None
        self._lowercasing = lowercasing_copy(tokenizer.backend_tokenizer) if lowercases else None
        self._pools = only_pools
        self._pooled_text = pooled_text

    @property
    def tokenizer(self) -> Any:
        """The engine's own copy of the tokenizer, which no caller's settings reach. None: there is no tokenizer."""
        return None if self._tokenizer is None else self._tokenizer.current()

    @property
    def pooling_side(self) -> str:
        """The end that a text to pool loses, unless the caller names one."""
        return self._tokenizer.shared.truncation_side if self._pools and self._tokenizer is not None else "right"

    def control_tokens(self, template: ChatTemplate) -> ControlTokens:
        return self._control_tokens(self.tokenizer.backend_tokenizer, template)

    def for_pooling(self) -> Self:
        """Returns the reader of texts to pool. A model that also generates has one with the checkpoint's settings."""
        if self._pools:
            return self
        reader = copy.copy(self)
        reader._pools = True
        if (max_len := self._pooled_text.max_len) is not None and max_len < self.max_model_len:
            reader.max_model_len = max_len
            reader._length_note = ", which is the checkpoint's for embeddings"
        reader._length_note += _TRUNCATION_ADVICE
        return reader

    def read_all(self, prompts: Any, tokenization: Tokenization) -> list[TokenizedPrompt]:
        """Reads one prompt or a list, for requests that need no room for an answer."""
        numbered = enumerate(as_prompt_list(prompts))
        return [self.read(f"prompt {index}", prompt, tokenization, min_output_tokens=0) for index, prompt in numbered]

    def read(self, name: str, prompt: Any, tokenization: Tokenization, min_output_tokens: int) -> TokenizedPrompt:
        """Tokenizes, truncates and checks the prompt that errors call `name`, leaving room for `min_output_tokens`."""
        check_length = functools.partial(self.check_length, name, min_output_tokens)
        max_tokens = tokenization.max_tokens
        if max_tokens == AS_MANY_AS_FIT:
            max_tokens = self.max_model_len - min_output_tokens
        check_given_length = check_length if max_tokens is None else functools.partial(_check_truncatable, name)
        parsed = parse_prompt(name, prompt, check_given_length)
        add_special_tokens = tokenization.add_special_tokens and self.model_inputs.adds_special_tokens
        token_ids = parsed.token_ids
        num_spared = (0, 0)  # tokens at the start and at the end that truncation keeps
        if token_ids is None:
            token_ids = self.encode(name, parsed.text or "", add_special_tokens, max_tokens is not None)
            # A pooler may read the first or the last special token, so its texts keep them whichever side is cut.
            if max_tokens is not None and add_special_tokens and (self._pools or tokenization.side is None):
                num_spared = count_added_tokens(self.tokenizer.backend_tokenizer)
        token_ids = self.model_inputs.with_start(token_ids)
        if self.model_inputs.num_start_tokens and tokenization.side is None:
            num_spared = (self.model_inputs.num_start_tokens, 0)
        token_types = parsed.token_type_ids
        if max_tokens is not None:
            if self._pools and max_tokens <= sum(num_spared) < len(token_ids):
                raise ValueError(f"{name} can't be cut to {max_tokens} tokens, since {sum(num_spared)} are special")
            side = tokenization.side or ("left" if min_output_tokens else self.pooling_side)
            token_ids = truncate(token_ids, max_tokens, side, num_spared)
            token_types = token_types and truncate(token_types, max_tokens, side)
        check_length(len(token_ids))
        if not token_ids:
            raise ValueError(f"{name} is empty; it needs at least one token")
        self.check_vocabulary(name, token_ids)
        first_text_len = self.model_inputs.find_second_text(name, token_types or [])
        encoder_input = self.model_inputs.read_media(name, parsed.media)
        return TokenizedPrompt(parsed.text, token_ids, parsed.cache_salt, first_text_len, encoder_input)

    def encode(self, name: str, text: str, add_special_tokens: bool, to_truncate: bool = False) -> list[int]:
        """Tokenizes a text. One that is far too long is refused before all of it is read, unless it is to be cut."""
        if to_truncate and self._tokenizer is not None:
            return self._encode_whole(name, text, add_special_tokens)
        return self.encode_within(name, text, add_special_tokens, self.max_model_len)

    def encode_within(self, name: str, text: str, add_special_tokens: bool, max_tokens: int) -> list[int]:
        self.check_text(name, text, max_tokens, functools.partial(self._encode_whole, name, add_special_tokens=False))
        return self._encode_whole(name, text, add_special_tokens)

    def check_text(self, name: str, text: str, max_tokens: int, encode_piece: Callable[[str], list[int]]) -> None:
        """Refuses a text that has far more than `max_tokens` tokens, without tokenizing it all."""
        if self._text_length is None:
            raise ValueError(f'{name} is text, and there is no tokenizer; give {{"prompt_token_ids": ids}}')
        if excess := self._text_length.excess(text, max_tokens, encode_piece):
            raise ValueError(f"{name} {excess} within max_model_len={self.max_model_len}{self._length_note}")

    def check_length(self, name: str, min_output_tokens: int, num_tokens: int) -> None:
        if num_tokens + min_output_tokens > self.max_model_len:
            verb = "leave room for an answer" if min_output_tokens else "fit"
            raise ValueError(
                f"{name} has {num_tokens} tokens, and at most {self.max_model_len - min_output_tokens} {verb} "
                f"within max_model_len={self.max_model_len}{self._length_note}"
            )

    def check_vocabulary(self, name: str, ids: Sequence[int]) -> None:
        if ids and (min(ids) < 0 or max(ids) >= self._vocab_size):
            outside = checks.brief(next(token for token in ids if not 0 <= token < self._vocab_size))
            raise ValueError(f"{name} has the id {outside}; the vocabulary's ids are 0 to {self._vocab_size - 1}")

    def _encode_whole(self, name: str, text: str, add_special_tokens: bool) -> list[int]:
        check_unicode(name, text)
        if not text and not self._pools:  # an empty text has an embedding, that of its special tokens
            return []
        if self._pools and self._lowercasing is not None:
            return self._lowercasing.encode_batch([text], add_special_tokens=add_special_tokens)[0].ids
        return self.tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False)


def check_unicode(name: str, text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"{name} is not valid Unicode: {error}") from error


def _check_truncatable(name: str, num_tokens: int) -> None:
    if num_tokens > _MAX_TOKENS_TO_TRUNCATE:
        raise ValueError(f"{name} has {num_tokens} tokens; the limit before truncation is {_MAX_TOKENS_TO_TRUNCATE:,}")
