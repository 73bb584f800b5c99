"""The products for Ampere, Ada and Blackwell GPUs, in Pallas's Triton dialect."""

from ..backend import uneven_runs
from ..config import MatmulBackend, MatmulShape
from ..tiling import fitting_rows
from .kernel import BLOCKINGS, MIN_SIZE, multiply, multiply_dense

__all__ = ["multiply", "multiply_dense", "tile_rows", "unsupported"]


def unsupported(shape: MatmulShape, capability: str | None) -> str | None:
    if capability is not None and float(capability) < 8:
        return f"needs an Ampere GPU or newer, and this one has compute capability {capability}"
    if capability is not None and shape.dtype == "float32":
        return "takes bfloat16 and float16 on a GPU, not float32"
    for size in shape.matrices[0][:2]:
        if size % MIN_SIZE:
            return f"takes sizes that are multiples of {MIN_SIZE}, not {size}"
    return uneven_runs(shape)


def tile_rows(backend: MatmulBackend, num_tokens: int, rows_per_expert: float) -> int:
    return fitting_rows(num_tokens, rows_per_expert, least=min(BLOCKINGS), most=max(BLOCKINGS))
