"""The products in Pallas's Mosaic GPU dialect.

In `hopper/` and in `portable/` alike, the weights are the left operand. So a tile may be as low as 8 rows, each warp
dequantizes only its own weights, and the sums come out as [columns, tile rows].
"""
