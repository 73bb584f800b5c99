"""LoRA adapters, from their files to the device."""
