"""`jax-runner check`, which compares and times the kernels and the engine on this machine's device.

The modules here run jobs, each in a process of its own, and import no JAX. `parts/` has what the jobs measure.
"""
