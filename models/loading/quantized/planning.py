"""Decides which of a decoder's weights are quantized, before any is loaded."""

import dataclasses
import itertools
import logging
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

from ...config import ModelConfig
from ...decoder import Decoder
from ...family import Family
from ...layers.axes import Axis, ModuleWithAxes, axes_by_path, named_modules
from ...layers.quantized import QuantizedSpec
from ...quantization.config import QuantizationConfig
from ...quantization.scheme import QuantScheme
from ..layout import Piece
from ..pieces import pieces_of, single_expert_pieces
from .stored import declared_format, stored_pieces

logger = logging.getLogger("jax_runner")

FP8_BY_CHANNEL = QuantScheme("fp8")

type _Schemes = Mapping[Piece, QuantScheme | None]  # None: that tensor isn't quantized


def stored_schemes(shapes: Any, family: Family, config: QuantizationConfig, names: Collection[str]) -> _Schemes:
    """`names` are the bare ones of the checkpoint's tensors."""
    pieces = stored_pieces(shapes, family, config, names)
    return {piece: None if matrix is None else matrix.format.scheme for piece, matrix in pieces.items()}


def declared_schemes(shapes: Any, family: Family, config: QuantizationConfig) -> _Schemes:
    """By the config alone. A layer's first expert stands for them all."""
    schemes = {}
    for piece in pieces_of(shapes, family):
        if len(piece.shape) > 1:
            stored = declared_format(next(single_expert_pieces(piece), piece), config, family)
            schemes[piece] = None if stored is None else stored.scheme
    return schemes


def with_schemes(shapes: Any, schemes: _Schemes) -> ModelConfig:
    """The config of a model that keeps these tensors quantized wherever it can."""
    if type(shapes) is not Decoder:
        if any(schemes.values()):
            logger.warning("your own architecture has no quantized layers, so its weights are widened as they load")
        return shapes.config
    by_weight: dict[tuple[str, int], dict[Piece, QuantScheme | None]] = {}
    for piece, scheme in schemes.items():
        by_weight.setdefault((piece.path, piece.start[0]), {})[piece] = scheme
    axes = axes_by_path(shapes)
    widened: list[str] = []

    def spec_of(path: str, index: int, own_path: str) -> QuantizedSpec | None:
        own = by_weight.get((path, index), {})
        found = set(filter(None, own.values()))
        has_plain_experts = len(axes[path]) > 2 and None in own.values()
        if len(found) == 1 and not has_plain_experts:
            plain = [piece for piece, scheme in own.items() if scheme is None]
            return QuantizedSpec(own_path, found.pop(), _parts_in(axes[path][0], plain))
        widened.extend(piece.name for piece, scheme in own.items() if scheme is not None)
        return None

    config = _with_specs(shapes, spec_of)
    if widened:
        logger.warning(
            "%s and %d more are widened as they load, because they are fused with tensors of another scheme",
            widened[0],
            len(widened) - 1,
        )
    return config


def with_fp8(shapes: Any) -> ModelConfig:
    """The config of the same model with every weight that can be in FP8."""
    if type(shapes) is not Decoder:
        raise ValueError("quantization='fp8' needs the built-in decoder; your own architecture has no quantized layers")
    return _with_specs(shapes, lambda path, index, own_path: QuantizedSpec(own_path, FP8_BY_CHANNEL))


def _with_specs(shapes: Decoder, spec_of: Callable[[str, int, str], QuantizedSpec | None]) -> ModelConfig:
    """`spec_of` takes a weight's path, a layer's index in its stack, and the weight's path within the layer."""
    by_layer = {}
    for stack, layers in enumerate(shapes.config.stacks.members):
        modules = [pair for pair in named_modules(shapes.blocks[stack]) if isinstance(pair[1], ModuleWithAxes)]
        paths = [f"{path}.{name}" for path, module in modules for name in module.quantizable]
        for index, layer in enumerate(layers):
            by_layer[layer] = tuple(filter(None, (spec_of(f"blocks.{stack}.{path}", index, path) for path in paths)))
    quantized = tuple(by_layer[layer] for layer in sorted(by_layer))
    return dataclasses.replace(shapes.config, quantized=quantized if any(quantized) else None)


def _parts_in(rows: Axis, pieces: Iterable[Piece]) -> tuple[int, ...]:
    """The indices of the parts of a weight's rows that these pieces fill."""
    spans = [range(piece.start[-2], piece.start[-2] + piece.model_shape[-2]) for piece in pieces]
    starts = itertools.accumulate((part.size for part in rows[:-1]), initial=0)
    return tuple(index for index, start in enumerate(starts) if any(start in span for span in spans))
