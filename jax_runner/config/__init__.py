"""The engine's options, and the checks on them."""
