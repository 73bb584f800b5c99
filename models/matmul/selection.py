"""Chooses a matrix product's backend, by the rules of `Operation`."""

from ...attention.kernels.operation import Operation
from .config import MatmulBackend, MatmulShape
from .suite import trials

MATMUL = Operation[MatmulShape, MatmulBackend](
    name="matmul", package=__package__, backend_type=MatmulBackend, trials=trials
)
select_matmul_backend = MATMUL.select
