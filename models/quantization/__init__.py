"""Quantized weights: their two forms on the device, and the checkpoint formats that lead to them."""
