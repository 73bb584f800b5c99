"""From checkpoints and adapters to weights on the device."""
