"""Launches a Triton kernel over a list of runs, and addresses a block's part of a state."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as plt

from ...paged.tasks import Ref
from ...paged.triton.launch import lanes
from ..config import RecurrentBackend, ScanShape
from ..work import Runs, blocks_per_part, for_each_run

MIN_DOT_SIZE = 16


def launch_over_runs(
    kernel: Callable[[jax.Array, Runs, Any, Any], None],
    backend: RecurrentBackend,
    runs: Runs,
    num_parts: int,
    inputs: Any,
    outputs: Any,
    *,
    warps: int,
    stages: int = 1,
) -> Any:
    """Calls `kernel(part, run, inputs, outputs)` for each part of each real run, with both trees as refs.

    If `outputs` are arrays, they are updated in place. If they are shapes, they start undefined.
    """
    shapes = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), outputs)
    aliased = [leaf for leaf in jax.tree.leaves(outputs) if not isinstance(leaf, jax.ShapeDtypeStruct)]
    stride = blocks_per_part(runs, num_parts)

    def body(_aliased: Any, run_refs: Runs, input_refs: Any, output_refs: Any) -> None:
        part = pl.program_id(0)

        def perform(run: Runs) -> None:
            # Or the part's addresses would be computed once for all runs, in registers that the kernel needs.
            opaque_zero = jnp.minimum(run.num_tokens, 0)
            kernel(part + opaque_zero, run, input_refs, output_refs)

        for_each_run(run_refs, pl.program_id(1), stride, perform)

    [results] = pl.pallas_call(
        body,
        out_shape=[shapes],
        grid=(num_parts, stride),
        input_output_aliases={index: index for index in range(len(aliased))},
        compiler_params=plt.CompilerParams(num_warps=warps, num_stages=stages),
        interpret=backend.interpret,
        name=kernel.__name__,
    )(aliased, runs, inputs)
    return results


class StatePart(NamedTuple):
    """Some rows of one head's state. No row depends on another, so each block takes its own."""

    head: jax.Array
    group: jax.Array
    rows: jax.Array  # [rows] indices into value_dim
    columns: jax.Array  # [columns] indices into key_dim
    is_row: jax.Array  # [rows] false past value_dim
    is_column: jax.Array  # [columns] false past key_dim

    @classmethod
    def of(cls, shape: ScanShape, num_rows: int, part: jax.Array) -> "StatePart":
        per_head = pl.cdiv(shape.value_dim, num_rows)
        head = lax.div(part, per_head)
        rows = lax.rem(part, per_head) * num_rows + lanes(num_rows)
        columns = lanes(shape.key_dim, MIN_DOT_SIZE)
        return cls(
            head, lax.div(head, shape.group_size), rows, columns, rows < shape.value_dim, columns < shape.key_dim
        )

    def load(self, pool: Ref, pool_row: jax.Array, has_state: jax.Array) -> jax.Array:
        """[rows, columns]. Without a state, it is zeros and nothing is read."""
        return plt.load(self._within(pool, pool_row), mask=self._mask() & (has_state > 0), other=0.0)

    def store(self, pool: Ref, pool_row: jax.Array, state: jax.Array) -> None:
        plt.store(self._within(pool, pool_row), state, mask=self._mask())

    def _within(self, pool: Ref, pool_row: jax.Array) -> Ref:
        return pool.at[pool_row, self.head, self.rows[:, None], self.columns[None]]

    def _mask(self) -> jax.Array:
        return self.is_row[:, None] & self.is_column[None]


def split_states(shape: ScanShape, most_rows: int) -> tuple[int, int]:
    """The rows of a part, and the parts of a request."""
    num_rows = min(most_rows, max(MIN_DOT_SIZE, pl.next_power_of_2(shape.value_dim)))
    return num_rows, shape.num_heads * pl.cdiv(shape.value_dim, num_rows)
