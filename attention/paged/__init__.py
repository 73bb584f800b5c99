"""Attention over a paged cache, with Mosaic, Triton and XLA backends."""
