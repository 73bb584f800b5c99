"""Starts JAX, and asks the driver and the allocator about the machine."""
