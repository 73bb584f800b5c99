"""Importing a group of instructions puts it in the table."""

from . import arithmetic, conversion, cp_async, mma, movement, synchronisation, tma, wgmma  # noqa: F401
from .table import decode

__all__ = ["decode"]
