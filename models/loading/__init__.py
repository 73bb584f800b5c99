"""Takes a checkpoint's tensors to a model's weights on the device. weights.py shows the whole way."""
