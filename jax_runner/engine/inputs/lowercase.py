"""sentence-transformers' `do_lower_case`."""

from tokenizers import Tokenizer, normalizers


def lowercasing_copy(backend: Tokenizer) -> Tokenizer:
    """Returns a tokenizer that lowercases after it has found tokens such as [SEP], which `str.lower` would spoil."""
    copy = Tokenizer.from_str(backend.to_str())
    copy.no_truncation()
    copy.no_padding()
    copy.encode_special_tokens = backend.encode_special_tokens
    own = [] if copy.normalizer is None else [copy.normalizer]
    copy.normalizer = normalizers.Sequence([normalizers.Lowercase(), *own])
    return copy
