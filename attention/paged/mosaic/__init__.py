"""The backend for Hopper GPUs, in Pallas's Mosaic GPU dialect."""

import jax

from ..config import AttentionConfig
from ..xla import rotate_queries
from .attention_kernel import decode, plan_work, prefill
from .compat import CAN_INTERPRET
from .rope_kernel import rope_and_write

__all__ = ["decode", "plan_work", "prefill", "rope_and_write", "rotate_queries", "unsupported"]


def unsupported(config: AttentionConfig, capability: str | None) -> str | None:
    if capability is None and not CAN_INTERPRET:
        return f"needs JAX 0.12.1 or newer to be interpreted on a CPU, and this is {jax.__version__}"
    if capability not in (None, "9.0"):
        return f"needs a Hopper GPU, and this one has compute capability {capability}"
    if config.head_dim not in (64, 96, 128, 256):
        return f"takes head sizes 64, 96, 128 and 256, not {config.head_dim}"
    if config.page_size not in (16, 32, 64, 128):
        return f"takes pages of 16, 32, 64 and 128 tokens, not {config.page_size}"
    if config.rope.num_pairs % 8:
        return f"rotates dimensions in multiples of 16, not {2 * config.rope.num_pairs}"
    if config.dtype not in ("bfloat16", "float16"):
        return f"takes bfloat16 and float16, not {config.dtype}"
    for tile in config.tiles or ():
        if tile.rows not in (64, 128) or tile.context not in (64, 128, 256) or tile.stages < 1:
            return f"takes tiles of 64 or 128 rows by 64, 128 or 256 keys, in at least one stage, not {tile}"
    if config.has_sinks or config.score_cap is not None:
        return "takes neither sinks nor a score cap"
    return None
