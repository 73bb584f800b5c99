"""Runs a model outside the engine, where it can be differentiated."""
