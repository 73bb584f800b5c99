"""`jax-runner inspect`, which compiles an engine's programs for an absent GPU."""
