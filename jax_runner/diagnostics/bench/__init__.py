"""`jax-runner bench`, which measures an engine on a workload."""
