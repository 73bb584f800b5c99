"""The scan in Pallas's Mosaic GPU dialect. All cards run the same kernels, but Hopper's prefill multiplies by wgmma."""
