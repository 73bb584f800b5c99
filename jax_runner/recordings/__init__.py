"""Decodes recordings with PyAV, whole or not at all."""
