"""One short file per family: its config mapping and its tensors' names."""

from . import gemma3, gpt2, granite, llama, mamba2, mistral, phi3, qwen

BUILT_IN = (
    llama.FAMILY,
    phi3.FAMILY,
    qwen.QWEN2,
    qwen.QWEN3,
    mistral.FAMILY,
    gemma3.FAMILY,
    gpt2.FAMILY,
    mamba2.FAMILY,
    granite.FAMILY,
)
