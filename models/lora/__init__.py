"""LoRA adapters.

targets.py lists the weights that an adapter may change. peft_config.py and tensors.py each read one of PEFT's two
files, and reading.py makes an `Adapter` of them. training.py gives a model an adapter to train.
"""
