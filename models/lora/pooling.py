"""Checks the modules and prompts that sentence-transformers saves beside an adapter, which all adapters must share."""

from typing import Any

import numpy as np

from ..checkpoint.checkpoint import SENTENCE_MODULES, Checkpoint
from ..config import ModelConfig
from ..family import Family
from ..layers.pooler import PoolerSpec
from ..loading.pooler_weights import open_pooler_files
from ..loading.pooling import TaskOptions, with_pooler


def check_same_pooling(adapter: Checkpoint, config: ModelConfig, family: Family) -> None:
    """Raises if sentence-transformers would make other vectors or scores from the adapter's folder than the model."""
    if config.pooler is None or config.origin is None or not (adapter.folder / SENTENCE_MODULES).is_file():
        return
    task = TaskOptions("pooling", "embed" if config.pooler.num_labels is None else "classify")
    theirs = with_pooler(config, family, config.origin.text_config, adapter, task, has_head=lambda: False).pooler
    assert theirs is not None
    own_traits, their_traits = _traits(config.pooler), _traits(theirs)
    differing = [name for name in own_traits if own_traits[name] != their_traits[name]]
    if differing := differing or _changed_weights(theirs, config.origin.checkpoint, adapter):
        raise ValueError(
            f"its sentence-transformers' files differ from the model's in {differing[0]}, and all adapters share the "
            f"model's. Copy its {SENTENCE_MODULES}, the modules' folders and its sentence-transformers configs into a "
            "copy of the base model, and load that as the model"
        )


def _traits(pooler: PoolerSpec) -> dict[str, Any]:
    prompts = {name: text for name, text in pooler.prompts if text}
    return {
        "their pooling": (pooler.methods, pooler.include_prompt or not prompts),
        "the modules after the pooling": pooler.layers,
        "their activation": (pooler.activation, pooler.use_activation),
        "their prompts": (prompts, prompts.get(pooler.default_prompt_name or ""), pooler.needs_chat_template),
        "do_lower_case": pooler.lowercases,
        "truncate_dim": pooler.truncate_dim,
        "similarity_fn_name": pooler.similarity,
    }


def _changed_weights(pooler: PoolerSpec, base: Checkpoint, adapter: Checkpoint) -> list[str]:
    """Returns their names. sentence-transformers trains Dense modules along with an adapter."""
    own, theirs = (open_pooler_files(pooler.layers, source) for source in (base, adapter))
    return [
        name
        for folder, tensors in own.items()
        for name in tensors
        if name not in theirs[folder] or not np.array_equal(tensors.read(name), theirs[folder].read(name))
    ]
