"""Builds transformers' extractor of Whisper's features, as the checkpoint describes it."""

from typing import Any

from ..audio_encoder import FRAMES_PER_POSITION
from ..config import ModelConfig
from ..hf_config import import_transformers

_DEFAULTS = {"sampling_rate": 16_000, "hop_length": 160, "n_fft": 400}
_MAX_SETTING = 1 << 17


def feature_extractor(config: ModelConfig) -> Any:
    """Builds the extractor. The model settles the mel bins and the length, and Whisper's defaults fill any gaps."""
    assert config.encoder is not None
    stored: dict[str, Any] = {}
    if config.origin is not None:
        checkpoint = config.origin.checkpoint
        stored = checkpoint.fetch_json("processor_config.json").get("feature_extractor")
        stored = stored or checkpoint.fetch_json("preprocessor_config.json")
    settings = {name: stored.get(name, default) for name, default in _DEFAULTS.items()}
    for name, value in settings.items():
        if type(value) is not int or not 1 <= value <= _MAX_SETTING:
            raise ValueError(
                f"the feature extractor has {name}={value!r}; it must be an integer from 1 to {_MAX_SETTING}"
            )
    extractor = import_transformers().WhisperFeatureExtractor(feature_size=config.encoder.num_mel_bins, **settings)
    extractor.n_samples = FRAMES_PER_POSITION * (config.encoder.max_positions or 0) * settings["hop_length"]
    return extractor
