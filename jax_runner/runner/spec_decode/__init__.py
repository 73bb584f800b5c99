"""Speculative decoding: the proposers of drafts."""
