"""Flax NNX models, and their loading from Hugging Face checkpoints."""
