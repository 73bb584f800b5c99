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
    """A checkpoint module whose tensors, such as `weight` and `bias`, fill rows of one of our modules' weights."""

    name: str  # "{layer}" stands for the layer's index
    rows: int | None = None  # how many it fills; None: all, or one part's where a fused weight has a source for each
    transposed: bool = False  # its matrix is stored with the axes the other way round
    has_bias: bool = True  # False: its rows of our module's bias stay zero


# From the path of one of our modules to its sources, in the order of their rows. A path that is missing is its own
# source's name. The decoder's stacks all go by "blocks", without an index.
type Sources = Mapping[str, Sequence[Source]]

# The buffers that transformers once saved, and the parts of a multimodal model that only read images.
UNUSED_TENSORS = (
    r"\.(original_)?inv_freq$|\.(cos|sin)_cached$|\.(attn|attention)\.(masked_)?bias$|\._extra_state$"
    r"|(^|\.)(vision_tower|multi_modal_projector)\."
)
# What may stand before a text model's tensors, in a checkpoint that also reads images or sound.
TEXT_PREFIXES = (
    "model.",
    "language_model.",
    "language_model.model.",
    "model.language_model.",
    "language_model.model.model.",  # transformers 5.10 to 5.23 could write these two
    "model.language_model.model.",
)
_OUTER_FIELDS = ("dtype", "torch_dtype", "eos_token_id", "quantization_config", "tie_word_embeddings")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Family:
    """How to load one architecture's checkpoints. `register_model` takes one."""

    architecture: str  # as in config.json's "architectures"
    model_type: str
    configure: Callable[[Any, str], ModelConfig]  # from a transformers config and a dtype
    sources: Callable[[ModelConfig], Sources] = lambda config: {}
    prefixes: tuple[str, ...] = ("model.",)  # any of which may stand before a tensor's name, or none
    overflows_float16: bool = False  # True: activations overflow in float16, which is then refused
    build: Callable[[ModelConfig], Model] = Decoder  # only traced, so the initial weights cost nothing
    # Finds this family's text model in a multimodal checkpoint's config, and returns None for any other config.
    text_config: Callable[[RawConfig], RawConfig | None] = lambda raw_config: None
    merge_overrides: Callable[[RawConfig, RawConfig], dict[str, Any]] = merge_overrides  # applies hf_overrides
    older_fields: tuple[str, ...] = ()  # of config.json, which transformers reads and keeps no attribute for
    older_names: tuple[tuple[str, str], ...] = ()  # the end of a tensor's name in early checkpoints, and today's
    # A pattern for the tensors that loading and `update_weights` skip. Both refuse any other that fills no weight.
    unused_tensors: str = UNUSED_TENSORS
    # A pattern for the biases that are zero if no layer stores them. None: all are needed.
    optional_biases: str | None = None
    has_mtp_layers: bool = False  # a checkpoint's layers past the model's last predict further tokens, and are skipped
    interleaves_experts: bool = False  # experts are stored as [experts, in, out], where gate and up alternate
    fields_by_layer: tuple[str, ...] = ()  # the fields that `configure` follows in a `per_layer_config`

    def is_unused(self, name: str, config: ModelConfig) -> bool:
        """Returns whether this tensor of a checkpoint may be skipped, given that it fills no weight."""
        layer = re.search(r"\blayers\.(\d+)\.", name)
        is_mtp = self.has_mtp_layers and layer is not None and int(layer[1]) >= len(config.layers)
        is_spare_head = not config.generates and re.search(r"\b(lm_head|score|classifier)\.", name) is not None
        return is_mtp or is_spare_head or re.search(self.unused_tensors, name) is not None

    def bare_name(self, name: str) -> str:
        """Returns the name that `sources` gives a checkpoint's tensor: today's spelling, with no prefix."""
        for older, newer in self.older_names:
            name = re.sub(rf"{re.escape(older)}(?=_\w+$|$)", newer, name)  # a quantized one's parts have suffixes
        return min((name.removeprefix(prefix) for prefix in self.prefixes), key=len, default=name)


def outer_fields(raw_config: RawConfig) -> dict[str, Any]:
    """Returns the fields of a multimodal config that hold for its text model too."""
    return {name: raw_config[name] for name in _OUTER_FIELDS if raw_config.get(name) is not None}


def text_config_of(model_type: str, architecture: str) -> Callable[[RawConfig], RawConfig | None]:
    """Makes a family's `text_config`, from the whole model's type and the text model's architecture."""

    def text_config(raw_config: RawConfig) -> RawConfig | None:
        if raw_config.get("model_type") != model_type or not isinstance(text := raw_config.get("text_config"), dict):
            return None
        if not str(text.get("model_type") or model_type).startswith(model_type.partition("_")[0]):
            raise ValueError(
                f"config.json has a text_config of the type {text['model_type']!r}, and the text model of a "
                f"{model_type} must be a {model_type}_text"
            )
        return text | outer_fields(raw_config) | {"architectures": [architecture], "model_type": f"{model_type}_text"}

    return text_config
