"""Checkpoints hold a layer's experts in two tensors, or in three for each expert."""

from collections.abc import Callable, Iterable, Iterator

from .layout import Piece

_PARTS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}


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
