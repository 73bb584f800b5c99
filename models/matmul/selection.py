"""Describes the products to the kernels' base, which chooses their backend."""

from ...attention.kernels.operation import Operation
from .config import MatmulBackend, MatmulShape
from .suite import trials

MATMUL = Operation[MatmulShape, MatmulBackend](
    name="matmul", package=__package__, backend_type=MatmulBackend, trials=trials
)
select_matmul_backend = MATMUL.select
