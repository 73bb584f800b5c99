"""What each kind of model takes beside token ids.

The rest of the engine knows no kind of model. It hashes a request's `EncoderInput` into the prefix key, and hands it to
the runner at admission. A new kind of media needs an entry in `MODALITIES` and a subclass, as audio.py has.
"""

from collections.abc import Mapping
from typing import Any

from ...utils import checks
from ..records import EncoderInput

MODALITIES = ("audio",)  # the keys of a prompt's `multi_modal_data`


class ModelInputs:
    """The inputs of a decoder, which are token ids alone. Other kinds of model have subclasses."""

    has_token_types = False
    adds_special_tokens = True  # whether the tokenizer may put its special tokens around a text
    num_start_tokens = 0  # tokens at a prompt's start that truncation keeps, unless the caller names a side

    def with_start(self, token_ids: list[int]) -> list[int]:
        """Returns the ids with any token that the model's prompts must have."""
        return token_ids

    def find_second_text(self, name: str, token_types: list[int]) -> int | None:
        """Returns the position where token type 1 starts, or None if all types are 0."""
        if any(token_types):
            raise ValueError(f"{name} has token_type_ids that aren't 0, and this model has no other type")
        return None

    def read_media(self, name: str, media: Mapping[str, Any]) -> EncoderInput | None:
        """Turns a prompt's media, by modality, into the input of the model's encoder."""
        if media:
            raise ValueError(f"{name} has {' and '.join(media)}, and this model has no encoder for it")
        return None


class TokenTypeInputs(ModelInputs):
    """The inputs of an encoder-only model such as BERT, where the second text of a pair has token type 1."""

    has_token_types = True

    def find_second_text(self, name: str, token_types: list[int]) -> int | None:
        if not any(token_types):
            return None
        first_text_len = token_types.count(0)
        if set(token_types[first_text_len:]) != {1}:
            raise ValueError(f"{name} has token_type_ids={checks.brief(token_types)}; they must be zeros and then ones")
        return first_text_len
