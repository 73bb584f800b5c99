"""LoRA adapters: reading PEFT's, and training one."""
