"""The base of every operation that has GPU kernels. docs/kernels.md shows how to add one."""
