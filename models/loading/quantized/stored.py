"""Finds, checks and reads a checkpoint's quantized matrices."""

from collections.abc import Container
from typing import Any, NamedTuple

import jax
from einops import rearrange

from ....compilation.stored_jit import stored_jit
from ...checkpoint.tensor_files import TensorFiles
from ...family import Family
from ...quantization.array import QuantizedArray
from ...quantization.config import QuantizationConfig
from ...quantization.formats.base import Format, Part, Shape, module_of
from ..layout import Piece
from ..pieces import as_stored, pieces_of


class StoredMatrix(NamedTuple):
    format: Format
    weight: str  # the name from which the format makes those of its parts
    piece: Piece

    @property
    def parts(self) -> list[Part]:
        return self.format.parts(self.weight, self.piece.model_shape)

    def check(self, tensors: TensorFiles) -> list[str]:
        """Returns the names of all its tensors."""
        shape = self.piece.model_shape
        if shape[-1] % self.format.packs_inputs_by:
            raise ValueError(
                f"{tensors.stored_name(self.weight)} has {shape[-1]} inputs; in {self.format.scheme}, only "
                f"multiples of {self.format.packs_inputs_by} are supported"
            )
        for part in self.parts:
            tensors.check_any(*part)
        return [*(part.name for part in self.parts), *self.format.check_extras(tensors, self.weight, shape)]

    def read(self, tensors: TensorFiles, device: jax.Device) -> QuantizedArray | jax.Array:
        """A quantized array has the model's order of values. A dequantized one has that of a plain checkpoint."""
        parts = [jax.device_put(tensors.read(part.name), device) for part in self.parts]
        return _convert(parts, self.format, self.piece.model_shape, self.piece.interleaved, self.piece.transposed)


@stored_jit(static=["stored", "shape", "interleaved", "transposed"])
def _convert(
    parts: list[jax.Array], stored: Format, shape: Shape, interleaved: bool, transposed: bool
) -> QuantizedArray | jax.Array:
    if interleaved:
        parts = [rearrange(part, "expert (row half) ... -> expert (half row) ...", half=2) for part in parts]
    matrix = stored.convert(shape, *parts)
    return matrix.T if transposed and not isinstance(matrix, QuantizedArray) else matrix


def stored_pieces(
    shapes: Any, family: Family, quantization: QuantizationConfig | None, names: Container[str]
) -> dict[Piece, StoredMatrix | None]:
    """The model's pieces as a checkpoint with these tensors has them, with None for one that isn't quantized."""

    def find(piece: Piece) -> StoredMatrix | None:
        return None if quantization is None else _find_matrix(piece, quantization, family, names)

    pieces = as_stored(pieces_of(shapes, family), lambda piece: piece.name in names or find(piece) is not None)
    return {piece: find(piece) for piece in pieces}


def _find_matrix(
    piece: Piece, config: QuantizationConfig, family: Family, names: Container[str]
) -> StoredMatrix | None:
    """None unless the checkpoint has it quantized. Its tensors tell, since configs list the exceptions loosely."""
    if len(piece.shape) < 2:
        return None
    weights = [piece.name] if piece.name.endswith(".weight") else [piece.name, f"{piece.name}.weight"]
    candidates = [StoredMatrix(one, weight, piece) for one in _formats_for(piece, config) for weight in weights]
    found = {matrix.format: matrix for matrix in candidates if matrix.parts[0].name in names}
    if len(found) > 1 and (chosen := config.format_for(_module_names(piece, family), among=list(found))):
        return found[chosen]
    return next(iter(found.values()), None)


def declared_format(piece: Piece, config: QuantizationConfig, family: Family) -> Format | None:
    """By the config alone, for a model without tensors."""
    return config.format_for(_module_names(piece, family), among=[None, *_formats_for(piece, config)])


def _formats_for(piece: Piece, config: QuantizationConfig) -> list[Format]:
    return [one for one in config.formats if one.takes(len(piece.shape), piece.transposed)]


def _module_names(piece: Piece, family: Family) -> list[str]:
    return [prefix + module_of(piece.name) for prefix in ("", *family.prefixes)]
