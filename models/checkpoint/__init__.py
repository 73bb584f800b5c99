"""Reads a checkpoint's files: its config, its tokenizer and its tensors."""
