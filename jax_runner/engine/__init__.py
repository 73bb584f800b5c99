"""The host side: requests, scheduling, pages and text. Nothing here imports JAX."""
