"""Builds a checkpoint's tokenizer, alike on every version of transformers.

`AutoTokenizer` goes by a class's name, and most classes keep only the vocabulary of tokenizer.json and bring their own
rules for splitting and joining text. A wrong name then loses spaces, and versions differ in which names they trust.
"""

import inspect
import json
import logging
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ...utils.checks import with_integers
from ..hf_config import import_transformers
from .advice import TIKTOKEN_ADVICE

logger = logging.getLogger("jax_runner")

# Fields of tokenizer_config.json that lead to other files or to code, or that rewrite tokenizer.json's rules.
_IGNORED_FIELDS = (
    "auto_map",
    "fast_tokenizer_files",
    "fix_mistral_regex",
    "merges_file",
    "special_tokens_map_file",
    "tokenizer_file",
    "vocab_file",
)
_SAMPLE = "go to the end"

SENTENCEPIECE_FILES = ("tokenizer.model", "spiece.model", "sentencepiece.bpe.model", "sentencepiece.model")
OLDER_VOCABULARY = (*SENTENCEPIECE_FILES, "vocab.json", "merges.txt", "vocab.txt")  # read only without tokenizer.json
NAMED_TEMPLATES = "additional_chat_templates/*.jinja"
COPIED_FILES = (
    "tokenizer.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    NAMED_TEMPLATES,
)
TOKENIZER_FILES = (*COPIED_FILES, "tokenizer_config.json", "chat_template.json")

_TIKTOKEN_LINE = re.compile(rb"[A-Za-z0-9+/]+=* \d+\r?\n")  # a token in base64, and its rank
# A sentence, and then runs of spaces, other white space, characters that NFKC changes, and rare ones.
_SAMPLES = (
    "Interpreters and compilers tested 1,024 unrelated kernels, then the café's naïve scheduler.",
    "go  to    the end ",
    "one\ntwo\tthree",
    "\ufb01ne \u00bd",
    "a 東 \ua66e b",
)


def load_tokenizer(folder: Path, settings: Mapping[str, Any], config: Mapping[str, Any]) -> Any:
    """Builds a tokenizer from a scratch copy of `COPIED_FILES`, tokenizer_config.json's `settings` and config.json."""
    transformers = import_transformers()
    if not isinstance(length := settings.get("model_max_length"), int | float | None):
        raise ValueError(f"tokenizer_config.json has model_max_length={length!r:.80}; it must be a number")
    kept = {name: value for name, value in settings.items() if name not in _IGNORED_FIELDS}
    if kept.get("tokenizer_class") == "TokenizersBackend":  # only transformers 5 has it, and it gives no token types
        kept.setdefault("model_input_names", ["input_ids", "attention_mask"])
    (folder / "tokenizer_config.json").write_text(json.dumps(with_integers(kept)))
    classes = _named_classes(settings, config)
    if (folder / "tokenizer.json").is_file():
        tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
        if classes:
            _name_special_tokens(tokenizer, classes[0])
            tokenizer.padding_side = settings.get("padding_side") or classes[0].padding_side
            tokenizer.model_input_names = settings.get("model_input_names") or classes[0].model_input_names
            tokenizer = _with_prefix_space(tokenizer, folder, settings, config)
    elif (folder / "vocab.json").is_file() and (folder / "merges.txt").is_file():
        tokenizer = _byte_level_class(folder, classes).from_pretrained(folder)
    elif found := [folder / name for name in SENTENCEPIECE_FILES if (folder / name).is_file()]:
        if "auto_map" in settings and not _named_classes(settings, {}):
            raise ValueError("it needs the checkpoint's own code, which is never run")
        tokenizer = _from_sentencepiece(found[0], classes, settings)
    elif (folder / "vocab.txt").is_file():
        tokenizer = transformers.BertTokenizer.from_pretrained(folder)
    else:
        raise ValueError("it has vocab.json without merges.txt")

    # Trainers leave these on.
    backend = tokenizer.backend_tokenizer
    backend.no_padding()
    backend.no_truncation()
    if getattr(backend.model, "dropout", None):
        backend.model.dropout = None
    _warn_of_conflicts(tokenizer, settings)
    return tokenizer


def _named_classes(settings: Mapping[str, Any], config: Mapping[str, Any]) -> list[Any]:
    """Returns the tokenizer classes that the files name and then the model type's, if transformers has them."""
    from transformers.models.auto.tokenization_auto import TOKENIZER_MAPPING_NAMES, tokenizer_class_from_name

    names = (
        settings.get("tokenizer_class"),
        config.get("tokenizer_class"),
        TOKENIZER_MAPPING_NAMES.get(config.get("model_type", "")),
    )
    found = [tokenizer_class_from_name(name.removesuffix("Fast")) for name in names if isinstance(name, str)]
    base = import_transformers().PreTrainedTokenizerFast
    return [one for one in found if isinstance(one, type) and issubclass(one, base)]


def _name_special_tokens(tokenizer: Any, named_class: Any) -> None:
    """Takes from the class each special token that the files leave unnamed, as GPT-2's leave the end of a text."""
    parameters = inspect.signature(named_class).parameters
    for name in tokenizer.SPECIAL_TOKENS_ATTRIBUTES:
        if name in parameters and name not in tokenizer.init_kwargs:
            token = parameters[name].default
            if isinstance(token, str) and tokenizer.backend_tokenizer.token_to_id(token) is not None:
                setattr(tokenizer, name, token)


def _byte_level_class(folder: Path, classes: list[Any]) -> Any:
    for one in classes:
        if one.vocab_files_names.get("vocab_file") == "vocab.json":
            return one
    if "Ġ" not in json.loads((folder / "vocab.json").read_bytes()):  # a space, as byte-level vocabularies spell it
        raise ValueError("vocab.json is not byte-level, and no tokenizer_class says how to read it")
    logger.warning("no tokenizer_class says how to split text for vocab.json, so GPT-2's rules are used")
    return import_transformers().GPT2Tokenizer


def _with_prefix_space(tokenizer: Any, folder: Path, settings: Mapping[str, Any], config: Mapping[str, Any]) -> Any:
    """Returns the tokenizer that transformers would choose where `add_prefix_space` disagrees with tokenizer.json."""
    backend = tokenizer.backend_tokenizer
    adds_space = "".join(backend.encode("a", add_special_tokens=False).tokens).startswith(("Ġ", "▁"))
    if settings.get("add_prefix_space") in (None, adds_space):
        return tokenizer
    transformers = import_transformers()
    model_type = config.get("model_type", "")
    is_known = model_type in transformers.CONFIG_MAPPING
    bare_config = transformers.AutoConfig.for_model(model_type) if is_known else transformers.PreTrainedConfig()
    theirs = transformers.AutoTokenizer.from_pretrained(folder, config=bare_config)
    own_ids, their_ids = (one.encode(_SAMPLE, add_special_tokens=False) for one in (tokenizer, theirs))
    if their_ids == own_ids:
        return tokenizer
    if tokenizer.decode(their_ids).strip() != tokenizer.decode(own_ids).strip():  # the class is another vocabulary's
        raise ValueError(
            f"tokenizer_config.json has add_prefix_space={not adds_space}, which tokenizer.json contradicts; "
            "remove that field, or correct its tokenizer_class"
        )
    return theirs


def _warn_of_conflicts(tokenizer: Any, settings: Mapping[str, Any]) -> None:
    """Warns where tokenizer_config.json disagrees with tokenizer.json, which wins here as it does in transformers."""
    backend = tokenizer.backend_tokenizer
    added_ids = backend.encode("").ids
    if tokenizer.bos_token_id != tokenizer.eos_token_id:
        for name, token_id in (("add_bos_token", tokenizer.bos_token_id), ("add_eos_token", tokenizer.eos_token_id)):
            wanted = settings.get(name)
            if token_id is not None and wanted is not None and wanted != (token_id in added_ids):
                logger.warning(
                    "tokenizer_config.json has %s=%s, but the post_processor of tokenizer.json differs and is followed",
                    name,
                    wanted,
                )
    for listed_id, token in settings.get("added_tokens_decoder", {}).items():
        token_id = backend.token_to_id(token["content"])
        if token_id != int(listed_id):
            logger.warning(
                "tokenizer_config.json gives %r the id %s, but it has the id %s; save the tokenizer again from the run "
                "that trained the model",
                token["content"],
                listed_id,
                token_id,
            )
            break


def _from_sentencepiece(path: Path, classes: Sequence[Any], settings: Mapping[str, Any]) -> Any:
    """Converts a scratch copy of a SentencePiece file, with the first class that splits text as SentencePiece does.

    transformers converts such a file by the rules of a class, and its versions differ in those rules.
    """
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
    """Opens a SentencePiece file. It writes `add_prefix_space=False` into the file, as some classes ignore that."""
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
