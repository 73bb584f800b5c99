"""Attention over a paged cache, with Mosaic and XLA backends."""
