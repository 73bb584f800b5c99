"""The built-in families. Each maps its config to a `ModelConfig`, and names its checkpoint's tensors."""

from . import bert, gemma3, gemma4, glm4_moe, gpt2, gpt_oss, granite, llama, mamba2, qwen3_5, qwen3_moe, whisper

BUILT_IN = (
    llama.LLAMA,
    llama.PHI3,
    llama.QWEN2,
    llama.QWEN3,
    llama.MISTRAL,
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
    whisper.FAMILY,
    bert.BERT,
    bert.ROBERTA,
    bert.XLM_ROBERTA,
)
