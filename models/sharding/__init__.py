"""Splits a model among devices, along the axes that its layers declare."""
