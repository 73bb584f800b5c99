"""Backend selection, start-up trials and Pallas helpers, for every operation in docs/kernels.md."""
