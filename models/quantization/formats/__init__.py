"""The ways in which checkpoints store a quantized matrix. Each is a small reader that gives a `QuantizedArray`."""
