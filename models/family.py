"""What a model family has to say: how to read its config, and what its tensors are called."""

import dataclasses
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from .config import ModelConfig
from .decoder import Decoder
from .hf_config import merge_overrides
from .model import Model

type RawConfig = Mapping[str, Any]  # as in config.json


class Source(NamedTuple):
    """A checkpoint module whose tensors, such as `weight` and `bias`, fill rows of those of one of ours."""

    name: str  # "{layer}" stands for the layer's index
    rows: int | None = None  # None: all of them; or its part's, where a fused weight has a source for each
    transposed: bool = False  # its matrix is stored with the axes the other way round
    has_bias: bool = True  # if ours has one; False: those rows stay zero


# From the path of one of our modules to its sources, in the order of their rows. A path that is missing is its own
# source's name. The decoder's stacks all go by "blocks", without an index.
type Sources = Mapping[str, Sequence[Source]]

# The buffers that transformers once saved, and the parts of a multimodal model that only read images.
UNUSED_TENSORS = (
    r"\.(original_)?inv_freq$|\.(cos|sin)_cached$|\.(attn|attention)\.(masked_)?bias$|\._extra_state$"
    r"|(^|\.)(vision_tower|multi_modal_projector)\."
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Family:
    architecture: str  # as in config.json's "architectures"
    model_type: str
    configure: Callable[[Any, str], ModelConfig]  # from a transformers config and a dtype
    sources: Callable[[ModelConfig], Sources] = lambda config: {}
    prefixes: tuple[str, ...] = ("model.",)  # any of which may stand before a tensor's name, or none
    overflows_float16: bool = False  # its activations do, so that type is refused
    build: Callable[[ModelConfig], Model] = Decoder  # it is only traced, so its initial weights cost nothing
    # The config of this family's text model, from that of a multimodal checkpoint; None for any other config.
    text_config: Callable[[RawConfig], RawConfig | None] = lambda raw_config: None
    merge_overrides: Callable[[RawConfig, RawConfig], dict[str, Any]] = merge_overrides  # config.json and hf_overrides
    older_fields: tuple[str, ...] = ()  # of config.json, which transformers reads and keeps no attribute for
    older_names: tuple[tuple[str, str], ...] = ()  # the end of a tensor's name in early checkpoints, and today's
    # A pattern for the tensors that loading and `update_weights` skip. Both refuse any other that fills no weight.
    unused_tensors: str = UNUSED_TENSORS
    # A pattern for the biases that are zero if no layer stores them. None: all are needed.
    optional_biases: str | None = None
    has_mtp_layers: bool = False  # a checkpoint's layers past the model's last predict further tokens, and are skipped
    interleaves_experts: bool = False  # they are stored as [experts, in, out], where gate and up alternate
    fields_by_layer: tuple[str, ...] = ()  # those that `configure` follows in a `per_layer_config`

    def is_unused(self, name: str, config: ModelConfig) -> bool:
        """For a tensor that fills no weight, whether that is as it should be."""
        layer = re.search(r"\blayers\.(\d+)\.", name)
        is_mtp = self.has_mtp_layers and layer is not None and int(layer[1]) >= len(config.layers)
        is_spare_head = not config.generates and re.search(r"\b(lm_head|score|classifier)\.", name) is not None
        return is_mtp or is_spare_head or re.search(self.unused_tensors, name) is not None

    def bare_name(self, name: str) -> str:
        """A checkpoint's tensor, by the name that `sources` gives it."""
        for older, newer in self.older_names:
            name = re.sub(rf"{re.escape(older)}(?=_\w+$|$)", newer, name)  # a quantized one's parts have suffixes
        return min((name.removeprefix(prefix) for prefix in self.prefixes), key=len, default=name)
