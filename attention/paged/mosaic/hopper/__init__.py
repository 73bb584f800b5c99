"""The kernels for Hopper GPUs, on wgmma and TMA."""

from ....kernels.mosaic import MAX_COLUMNS
from ...config import AttentionConfig
from ..launching import Launcher
from ..rope_kernel import rope_and_write, rotate_queries
from .attention_kernel import decode_layout, launch_attention, prefill_layout

__all__ = ["decode", "plan_work", "prefill", "rope_and_write", "rotate_queries", "unsupported_reason"]

_LAUNCHER = Launcher(prefill_layout, decode_layout, launch_attention)
plan_work = _LAUNCHER.plan_work
prefill = _LAUNCHER.prefill
decode = _LAUNCHER.decode


def unsupported_reason(config: AttentionConfig) -> str | None:
    if config.head_dim not in (32, 64, 96, 128, 256, 512):
        return f"takes head sizes 32, 64, 96, 128, 256 and 512, not {config.head_dim}"
    if config.page_size not in (16, 32, 64, 128):
        return f"takes pages of 16, 32, 64 and 128 tokens, not {config.page_size}"
    if config.dtype == "float32":
        return f"takes bfloat16 and float16, not {config.dtype}"
    for tile in config.tiles or ():
        if config.head_dim > MAX_COLUMNS:
            if (tile.rows, tile.context) != (64, 32) or tile.stages not in (1, 2):
                return f"takes tiles of 64 rows by 32 keys for heads of 512, in one or two stages, not {tile}"
        elif tile.rows not in (64, 128) or tile.context not in (64, 128, 256) or tile.stages < 1:
            return f"takes tiles of 64 or 128 rows by 64, 128 or 256 keys, in at least one stage, not {tile}"
    return None
