"""What `jax-runner inspect` and `jax-runner check` run. The engine imports none of it."""
