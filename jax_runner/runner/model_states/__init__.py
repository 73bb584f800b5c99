"""A class for each kind of model, which holds all that the runner does differently for that kind."""

from ...models.config import ModelConfig
from .decoder import DecoderModelState
from .encoder_decoder import EncoderDecoderModelState
from .encoder_only import EncoderOnlyModelState
from .interface import ModelState


def model_state_for(config: ModelConfig) -> ModelState:
    """Returns the class for this model's kind. No other code in the runner asks which kind a model is."""
    if config.encoder is not None:
        return EncoderDecoderModelState(config)
    if config.is_bidirectional:
        return EncoderOnlyModelState(config)
    return DecoderModelState(config)
