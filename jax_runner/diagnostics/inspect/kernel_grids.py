"""Reads the grids of a program's Pallas kernels as it is lowered. A compiled Mosaic kernel doesn't show its own."""

import math
from collections.abc import Iterator
from typing import Any

from jax.extend import core


class GridReader:
    """Stands in for a jitted function, so that it is traced for the same device that it is compiled for."""

    def __init__(self, jitted: Any) -> None:
        self._jitted = jitted
        self.blocks: dict[str, int] = {}  # of one launch, by kernel; the most, where calls differ

    def lower(self, *arguments: Any) -> Any:
        traced = self._jitted.trace(*arguments)
        for name, blocks in _launches(traced.jaxpr.jaxpr):
            self.blocks[name] = max(blocks, self.blocks.get(name, 0))
        return traced.lower()


def _launches(jaxpr: core.Jaxpr) -> Iterator[tuple[str, int]]:
    for equation in jaxpr.eqns:
        params = equation.params
        if equation.primitive.name == "pallas_call":  # Triton
            yield params["name"], math.prod(params["grid_mapping"].grid)
        elif equation.primitive.name == "mpmd_map":  # Mosaic, whose grid counts clusters of blocks
            [mesh] = params["meshes"]
            yield params["name"], math.prod(mesh.grid) * math.prod(mesh.cluster)
        else:
            for inner in core.jaxprs_in_params(params):
                yield from _launches(inner)
