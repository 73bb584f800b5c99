"""The kernels for every card since Ampere."""

from ...config import AttentionConfig
from ..launching import Launcher
from ..rope_kernel import rope_and_write, rotate_queries
from .attention_kernel import decode_shape, launch_attention, prefill_shape

__all__ = ["decode", "plan_work", "prefill", "rope_and_write", "rotate_queries", "unsupported_reason"]

_LAUNCHER = Launcher(prefill_shape, decode_shape, launch_attention)
plan_work = _LAUNCHER.plan_work
prefill = _LAUNCHER.prefill
decode = _LAUNCHER.decode


def unsupported_reason(config: AttentionConfig) -> str | None:
    if config.head_dim > 512 or config.head_dim % 16:
        return f"takes head sizes that are multiples of 16 up to 512, not {config.head_dim}"
    for tile in config.tiles or ():
        if tile.rows not in (32, 64, 128) or tile.context not in (16, 32, 64, 128) or tile.stages < 2:
            return f"takes tiles of 32, 64 or 128 rows by 16, 32, 64 or 128 keys, in at least two stages, not {tile}"
    return None
