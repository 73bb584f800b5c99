"""The backend for Ampere, Ada and Blackwell GPUs, in Pallas's Triton dialect."""

from ..config import AttentionConfig
from .attention_kernel import decode, plan_work, prefill
from .rope_kernel import rope_and_write, rotate_queries

__all__ = ["decode", "plan_work", "prefill", "rope_and_write", "rotate_queries", "unsupported_reason"]


def unsupported_reason(config: AttentionConfig, capability: str | None) -> str | None:
    if config.head_dim > 512 or config.head_dim % 16:
        return f"takes head sizes that are multiples of 16 up to 512, not {config.head_dim}"
    if capability is not None and config.head_dim > 256 and config.dtype == "float32":
        return f"takes float32 for head sizes up to 256, not {config.head_dim}"
    return None
