"""The engine's own copy of a tokenizer that a caller also holds.

transformers keeps a call's truncation, padding and `split_special_tokens` as state of the backend. A call in one thread
would therefore cut a prompt that another thread is encoding.
"""

import copy
from collections.abc import Sequence
from typing import Any, NamedTuple

from tokenizers import AddedToken, Tokenizer, normalizers

_FEW_ADDED_TOKENS = 512  # listing this many takes about as long as encoding a short prompt


class _Copy(NamedTuple):
    tokenizer: Any
    next_id: int  # the id that a new token would get
    has_few_added_tokens: bool
    settings: tuple[Any, ...] = ()


class PrivateTokenizer:
    """A copy that is made at its first use, and again after the caller adds tokens or sets `add_bos_token`."""

    def __init__(self, shared: Any) -> None:
        self.shared = shared  # from transformers
        self._copy: _Copy | None = None

    def current(self) -> Any:
        """Returns the copy. Threads share it too, so nothing may ask it to truncate or to pad."""
        made = self._copy
        if made is None or made.settings != self._lasting_settings(made):
            made = self._copy = self._make_copy()
        return made.tokenizer

    def _make_copy(self) -> _Copy:
        backend = self.shared.backend_tokenizer
        added = backend.get_added_tokens_decoder()
        next_id = max(backend.get_vocab_size(with_added_tokens=False), max(added, default=0) + 1)
        made = _Copy(copy.copy(self.shared), next_id, len(added) <= _FEW_ADDED_TOKENS)
        settings = self._lasting_settings(made)

        own = _copy_backend(backend)
        own.encode_special_tokens = self.shared.split_special_tokens
        made.tokenizer._tokenizer = own
        return made._replace(settings=settings)

    def _lasting_settings(self, made: _Copy) -> tuple[Any, ...]:
        backend = self.shared.backend_tokenizer
        post_processor = backend.post_processor
        return (
            backend.id_to_token(made.next_id),
            made.has_few_added_tokens and len(backend.get_added_tokens_decoder()),
            post_processor is not None and post_processor.__getstate__(),
            self.shared.split_special_tokens,
        )


def lowercasing_copy(backend: Tokenizer) -> Tokenizer:
    """Returns a tokenizer that lowercases after it has found tokens such as [SEP], which `str.lower` would spoil."""
    own = _copy_backend(backend)
    own.encode_special_tokens = backend.encode_special_tokens
    others = [] if own.normalizer is None else [own.normalizer]
    own.normalizer = normalizers.Sequence([normalizers.Lowercase(), *others])
    return own


def _copy_backend(backend: Tokenizer) -> Tokenizer:
    """Returns a copy that neither pads nor truncates."""
    added = backend.get_added_tokens_decoder()
    own = with_added_tokens(backend, [added[token] for token in sorted(added)])
    if own.get_added_tokens_decoder() != added:  # its model was replaced after they were numbered
        own = copy.deepcopy(backend)
        own.no_padding()
        own.no_truncation()
    own.post_processor = backend.post_processor
    return own


def with_added_tokens(backend: Tokenizer, added: Sequence[AddedToken]) -> Tokenizer:
    """Returns a tokenizer with only these added tokens and no post-processor. It shares the vocabulary's memory."""
    own = Tokenizer(backend.model)
    for name in ("normalizer", "pre_tokenizer", "decoder"):
        if (component := getattr(backend, name)) is not None:
            setattr(own, name, component)
    own.add_tokens(list(added))
    return own
