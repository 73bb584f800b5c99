"""Pure functions from logits to tokens and log-probabilities."""
