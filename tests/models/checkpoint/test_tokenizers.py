"""Tokenizers do what tokenizer.json says. The expected ids come from the tokenizers library alone."""

import codecs
import json

import pytest
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from jax_runner.models.checkpoint.checkpoint import Checkpoint

pytestmark = pytest.mark.oldest

TEXTS = ["go to é\n", " no  to", "no</s>no <s> to", "e\u0301 1234"]
END = "<|endoftext|>"
SPECIALS = {"bos_token": "<s>", "eos_token": "</s>"}


def byte_level():
    merges = [("Ġ", "t"), ("Ġt", "o"), ("1", "2")]
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges), END, "<s>", "</s>"]
    tokenizer = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([END, "<s>", "</s>"])
    return tokenizer


def with_dummy_space():
    """Laid out as Llama 2's."""
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁gnot", "no", "▁no"]
    vocab = {piece: index for index, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(vocab, [("n", "o"), ("▁", "no")], unk_token="<unk>", byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.add_special_tokens(pieces[:3])
    return tokenizer


def load(folder, tokenizer=None, model_type="llama", **settings):
    if tokenizer is not None:
        tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return Checkpoint(folder).tokenizer()


def assert_same(loaded, expected):
    assert loaded.get_vocab() == expected.get_vocab()
    for text in TEXTS:
        ids = expected.encode(text).ids
        assert loaded.backend_tokenizer.encode(text).ids == ids
        assert loaded.encode(text) == ids
        assert loaded.backend_tokenizer.decode(ids) == expected.decode(ids)


def listed(*tokens):
    return {str(index): {"content": content, "special": True, "normalized": False} for index, content in tokens}


@pytest.mark.parametrize("build", [byte_level, with_dummy_space])
@pytest.mark.parametrize(
    ("model_type", "named"),
    [
        ("llama", "LlamaTokenizerFast"),
        ("qwen2", "LlamaTokenizerFast"),
        ("qwen2", "PreTrainedTokenizerFast"),
        ("mistral", "GPT2Tokenizer"),
        ("phi3", "TokenizersBackend"),
        ("llama", "NoSuchTokenizer"),
        ("llama", "ByT5Tokenizer"),
        ("gemma3_text", None),
        ("mamba2", None),
    ],
)
def test_the_class_name_changes_nothing(tmp_path, build, model_type, named):
    assert_same(load(tmp_path, build(), model_type, tokenizer_class=named, **SPECIALS), build())


@pytest.mark.parametrize(
    "settings",
    [
        {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", None]}},
        {"tokenizer_class": "PreTrainedTokenizerFast", "add_prefix_space": True},
        {"tokenizer_class": "Own", "add_prefix_space": True},
        {"model_max_length": 32.0},
        {"tokenizer_file": "/home/trainer/tokenizer.json"},
        {"fast_tokenizer_files": ["tokenizer.4.0.json"]},
        {"extra_special_tokens": [END]},
        {"extra_special_tokens": {}, "additional_special_tokens": [END]},
        {"eos_token": {"__type": "AddedToken", "content": "</s>", "normalized": False}},
    ],
)
def test_settings_from_other_versions_and_machines(tmp_path, settings):
    assert_same(load(tmp_path, byte_level(), "novel", **settings), byte_level())


def test_the_class_names_the_special_tokens_that_the_files_leave_out(tmp_path):
    assert load(tmp_path, byte_level(), "gpt2").eos_token == END
    assert load(tmp_path, byte_level(), "gpt2", eos_token="</s>").eos_token == "</s>"
    assert load(tmp_path, byte_level(), "gpt2", bos_token=None).bos_token is None
    llama = load(tmp_path, byte_level(), tokenizer_class="LlamaTokenizer")
    assert (llama.bos_token, llama.eos_token, llama.unk_token) == ("<s>", "</s>", None)


def test_padding_truncation_and_dropout_from_training_are_off(tmp_path):
    tokenizer = byte_level()
    tokenizer.enable_padding(length=32, pad_token="</s>", pad_id=tokenizer.token_to_id("</s>"))
    tokenizer.enable_truncation(3)
    tokenizer.model.dropout = 1.0
    assert_same(load(tmp_path, tokenizer, model_max_length=3, **SPECIALS), byte_level())


@pytest.mark.parametrize(
    ("build", "name", "value", "warns"),
    [
        (byte_level, "add_bos_token", True, True),
        (with_dummy_space, "add_bos_token", False, True),
        (with_dummy_space, "add_eos_token", True, True),
        (with_dummy_space, "add_bos_token", True, False),
        (with_dummy_space, "add_prefix_space", True, False),
    ],
)
def test_the_post_processor_decides_on_bos_and_eos(tmp_path, caplog, build, name, value, warns):
    assert_same(load(tmp_path, build(), tokenizer_class="LlamaTokenizer", **SPECIALS, **{name: value}), build())
    assert (f"{name}={value}" in caplog.text) == warns


def test_add_prefix_space_is_followed_where_transformers_follows_it(tmp_path):
    expected = byte_level()
    expected.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    loaded = load(tmp_path, byte_level(), "gpt2", tokenizer_class="GPT2Tokenizer", add_prefix_space=True)
    assert loaded.encode("to go") == expected.encode("to go").ids != byte_level().encode("to go").ids
    by_type = load(tmp_path, byte_level(), "gpt2", add_prefix_space=True)
    assert by_type.encode("to go") == expected.encode("to go").ids


def test_add_prefix_space_never_brings_in_the_rules_of_another_vocabulary(tmp_path):
    """Later versions of transformers see that the class is wrong, and early ones would lose the spaces."""
    try:
        loaded = load(tmp_path, byte_level(), tokenizer_class="LlamaTokenizer", add_prefix_space=True, **SPECIALS)
    except ValueError as error:
        assert "add_prefix_space=True, which tokenizer.json contradicts" in str(error)
    else:
        assert_same(loaded, byte_level())


def test_a_length_that_is_text_is_refused_before_it_breaks_an_encoding(tmp_path):
    with pytest.raises(ValueError, match="model_max_length='8192'; it must be a number"):
        load(tmp_path, byte_level(), model_max_length="8192")


def test_the_side_to_pad_is_the_named_classes(tmp_path):
    assert load(tmp_path, byte_level(), tokenizer_class="LlamaTokenizer", **SPECIALS).padding_side == "left"


def test_tokens_that_only_the_settings_add(tmp_path, caplog):
    size = byte_level().get_vocab_size()
    tokenizer = load(tmp_path, byte_level(), added_tokens_decoder=listed((size + 1, "<b>"), (size, "<a>")))
    assert tokenizer.encode("<a><b>") == [size, size + 1]
    assert "has the id" not in caplog.text
    load(tmp_path, byte_level(), added_tokens_decoder=listed((size + 5, "<a>")))
    assert f"gives '<a>' the id {size + 5}, but it has the id {size}" in caplog.text


@pytest.mark.parametrize(
    ("model_type", "named"),
    [("gpt2", None), ("llama", "GPT2Tokenizer"), ("llama", "LlamaTokenizer"), ("phi3", "PreTrainedTokenizerFast")],
)
def test_only_a_vocabulary_and_merges(tmp_path, model_type, named):
    for path in map(tmp_path.joinpath, byte_level().model.save(str(tmp_path))):
        path.write_bytes(codecs.BOM_UTF8 + path.read_bytes().replace(b"\n", b"\r\n"))
    assert_same(load(tmp_path, None, model_type, tokenizer_class=named, **SPECIALS), byte_level())


def test_a_vocabulary_that_nothing_explains_is_refused(tmp_path):
    with_dummy_space().model.save(str(tmp_path))
    with pytest.raises(ValueError, match=r"not byte-level.*name one with tokenizer="):
        load(tmp_path)
    (tmp_path / "merges.txt").unlink()
    with pytest.raises(ValueError, match=r"without merges\.txt"):
        load(tmp_path)


def test_named_chat_templates(tmp_path):
    templates = {"default": "plain", "tool_use": "tools"}
    as_list = [{"name": name, "template": text} for name, text in templates.items()]
    assert load(tmp_path, byte_level(), chat_template=as_list).chat_template == templates

    (tmp_path / "chat_template.jinja").write_text("plain")
    (tmp_path / "additional_chat_templates").mkdir()
    (tmp_path / "additional_chat_templates/tool_use.jinja").write_bytes(codecs.BOM_UTF8 + b"tools")
    assert load(tmp_path, chat_template="older").chat_template == templates


def test_a_trainers_subfolder_is_told_of_the_tokenizer_above_it(tmp_path):
    load(tmp_path, byte_level())
    (tmp_path / "checkpoint-5").mkdir()
    with pytest.raises(ValueError, match=f"pass tokenizer='{tmp_path}'"):
        Checkpoint(tmp_path / "checkpoint-5").tokenizer()
