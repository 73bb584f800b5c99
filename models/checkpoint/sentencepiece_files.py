"""Turns a SentencePiece file into one of transformers' tokenizers.

transformers converts such a file by the rules of a class, and its versions differ in those. So SentencePiece itself
judges which class has the file right.
"""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ..hf_config import import_transformers
from .advice import TIKTOKEN_ADVICE

SENTENCEPIECE_FILES = ("tokenizer.model", "spiece.model", "sentencepiece.bpe.model", "sentencepiece.model")

_TIKTOKEN_LINE = re.compile(rb"[A-Za-z0-9+/]+=* \d+\r?\n")  # a token in base64, and its rank
# A sentence, and then runs of spaces, other white space, characters that NFKC changes, and rare ones.
_SAMPLES = (
    "Interpreters and compilers tested 1,024 unrelated kernels, then the café's naïve scheduler.",
    "go  to    the end ",
    "one\ntwo\tthree",
    "\ufb01ne \u00bd",
    "a 東 \ua66e b",
)


def from_sentencepiece(path: Path, classes: Sequence[Any], settings: Mapping[str, Any]) -> Any:
    """`path` is a scratch copy. The checkpoint names the `classes`, and `settings` are tokenizer_config.json's."""
    transformers = import_transformers()
    generic = transformers.PreTrainedTokenizerFast
    processor = _read_processor(path, settings)
    named = [one for one in classes if one is not generic]
    # XLM-RoBERTa's class moves the ids, so no other can stand in for a class that has its own kind of file.
    owners = [one for one in named if one.vocab_files_names.get("vocab_file") == path.name != SENTENCEPIECE_FILES[0]]
    # With `legacy`, a space is put after each special token. Any class that stands in for Llama's takes its default.
    legacy = settings.get("legacy", bool(named) and transformers.LlamaTokenizer not in named)
    failure = None
    for one in dict.fromkeys(owners or [*named, transformers.LlamaTokenizer, generic]):
        try:
            tokenizer = one.from_pretrained(path.parent, vocab_file=str(path), legacy=legacy)
            if _splits_alike(tokenizer, processor):
                return tokenizer
        except Exception as error:  # a class fails in any way on a kind of model that isn't its own
            failure = error
    raise ValueError(
        f"transformers {transformers.__version__} splits text otherwise than SentencePiece does with {path.name}; "
        "upgrade transformers, or add a tokenizer.json"
    ) from failure


def _read_processor(path: Path, settings: Mapping[str, Any]) -> Any:
    """If the settings turn off the space before a text, the file is changed to say so, since not every class asks."""
    from sentencepiece import SentencePieceProcessor, sentencepiece_model_pb2

    if _TIKTOKEN_LINE.match(path.read_bytes()):
        raise ValueError(f"{path.name} is in tiktoken's format; {TIKTOKEN_ADVICE}")
    try:
        processor = SentencePieceProcessor(str(path))
    except (RuntimeError, OSError, ValueError) as error:
        raise ValueError(f"{path.name} is truncated or is not a SentencePiece model; download it again") from error
    if settings.get("add_prefix_space") is False:
        model = sentencepiece_model_pb2.ModelProto.FromString(path.read_bytes())  # type: ignore[attr-defined]
        model.normalizer_spec.add_dummy_prefix = False
        path.write_bytes(model.SerializeToString())
        processor.Load(str(path))
    return processor


def _splits_alike(tokenizer: Any, processor: Any) -> bool:
    added = tokenizer.get_added_vocab()  # SentencePiece doesn't know of those that the checkpoint adds
    samples = [text for text in _SAMPLES if not any(token in text for token in added)]
    return all(
        tokenizer.convert_ids_to_tokens(tokenizer.encode(text, add_special_tokens=False))
        == processor.id_to_piece(processor.encode(text))
        for text in samples
    )
