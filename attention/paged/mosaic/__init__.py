"""The backend in Pallas's Mosaic GPU dialect.

`hopper/` and `portable/` each have a prefill and a decode kernel, which differ in their copies and their products. They
share the softmax and the rows of a task, and all cards run the same kernels for RoPE and for the merge.
"""
