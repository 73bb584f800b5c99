"""Quantized weights: their two forms on the device, and the formats that lead to them."""
