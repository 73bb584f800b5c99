"""One short file per family: its config mapping and its tensors' names."""

from . import gemma3, gemma4, glm4_moe, gpt2, gpt_oss, granite, llama, mamba2, mistral, phi3, qwen, qwen3_5, qwen3_moe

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
    qwen3_moe.FAMILY,
    qwen3_5.NEXT,
    qwen3_5.DENSE,
    qwen3_5.MOE,
    glm4_moe.FAMILY,
    gemma4.FAMILY,
    gemma4.UNIFIED,
    gpt_oss.FAMILY,
)
