"""`jax-runner check`, which compares and times the kernels and the engine on this machine's device."""
