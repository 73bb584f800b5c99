"""Takes quantized tensors from a checkpoint or an update to their places in a model."""
