"""Sizes what an engine keeps on its devices, and holds it."""
