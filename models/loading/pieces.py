"""Lists the checkpoint tensors that a model's weights are made of."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from ..decoder import Decoder
from ..family import Family, Source
from ..layers.axes import EXPERTS, Axis, axes_by_path
from ..layers.quantized import QuantizedVariable
from ..model import declared_weights
from .layout import Piece
from .pooler_weights import POOLER_PATH

# Checkpoints hold a layer's experts in two tensors, or in three for each expert.
_PARTS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}


def pieces_of(model: Any, family: Family) -> Iterator[Piece]:
    sources = family.sources(model.config)
    weight_axes = axes_by_path(model)
    for path, (leaf, weight) in declared_weights(model).items():
        *modules, parameter = path.split(".")
        if isinstance(weight, QuantizedVariable):  # a cache's scale, which checkpoints name in several ways
            continue
        if isinstance(model, Decoder) and path.startswith(POOLER_PATH):  # it has a file of its own
            continue
        layers: Sequence[int | None] = [None]
        if is_stacked := isinstance(model, Decoder) and "blocks" in modules[:2]:
            owner: Any = model.encoder if modules[0] == "encoder" else model
            layers = owner.config.stacks.members[int(modules.pop(modules.index("blocks") + 1))]
        module = ".".join(modules)
        whole = weight.shape[1:] if is_stacked else weight.shape
        parts = weight_axes[path][0] if path in weight_axes else ()
        own_sources = sources.get(module, [Source(module)])
        shapes = _source_shapes(own_sources, whole, parts)
        if (num_rows := sum(map(_num_rows, shapes))) != _num_rows(whole):
            raise ValueError(f"the sources of {module} give {num_rows} rows, and its {parameter} has shape {whole}")
        holds_experts = any(part.name == EXPERTS for part in parts)
        is_oss_layout = holds_experts and family.interleaves_experts
        interleaved = is_oss_layout and len(weight_axes[path][1]) == 2

        for index, layer in enumerate(layers):
            first_row = 0
            for source, shape in zip(own_sources, shapes, strict=True):
                start = tuple(first_row if axis == 0 else 0 for axis in range(len(whole)))
                transposed = len(shape) == 3 if is_oss_layout else source.transposed and len(shape) == 2
                first_row += _num_rows(shape)
                if parameter == "bias" and not source.has_bias:
                    continue
                yield Piece(
                    name=f"{source.name.format(layer=layer)}.{parameter}".lstrip("."),
                    shape=(*shape[:-2], shape[-1], shape[-2]) if transposed else shape,
                    transposed=transposed,
                    path=path,
                    leaf=leaf,
                    start=(index, *start) if is_stacked else start,
                    interleaved=interleaved,
                )


def _source_shapes(sources: Sequence[Source], whole: tuple[int, ...], parts: Axis) -> list[tuple[int, ...]]:
    """`parts` are those of the weight's rows."""
    rows = [source.rows for source in sources]
    if len(sources) == len(parts):
        rows = [count or part.size for count, part in zip(rows, parts, strict=True)]
    return [(count, *whole[1:]) if count else whole for count in rows]


def _num_rows(shape: tuple[int, ...]) -> int:
    return shape[0] if shape else 1


def single_expert_pieces(piece: Piece) -> Iterator[Piece]:
    """The other way to store a piece that holds all of a layer's experts. There is none for any other piece."""
    module, _, parameter = piece.name.rpartition(".")
    if parameter not in _PARTS or len(piece.shape) != 3 or piece.transposed:
        return
    num_experts, rows, columns = piece.shape
    part_rows = rows // len(_PARTS[parameter])
    layer = piece.start[0]
    for expert in range(num_experts):
        for index, part in enumerate(_PARTS[parameter]):
            start = layer, expert, index * part_rows, 0
            yield piece._replace(name=f"{module}.{expert}.{part}.weight", shape=(part_rows, columns), start=start)


def as_stored(pieces: Iterable[Piece], is_held: Callable[[Piece], bool]) -> list[Piece]:
    """With the experts in whichever way the checkpoint has them."""
    stored = []
    for piece in pieces:
        singles = [] if is_held(piece) else list(single_expert_pieces(piece))
        stored += singles if any(map(is_held, singles)) else [piece]
    return stored
