"""Writes weights and adapters as transformers and PEFT read them."""
