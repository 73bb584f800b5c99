"""Matches a checkpoint's tensors with the slices of a model's weights, and says what to do where they differ."""

import difflib
import functools
import logging
import posixpath
import re
from collections.abc import Sequence
from pathlib import Path

import jax

from ..checkpoint.advice import GATHER_ADVICE
from ..checkpoint.checkpoint import WEIGHTS, Checkpoint
from ..checkpoint.tensor_files import Header, TensorFiles
from ..config import ModelConfig
from ..families import BUILT_IN
from ..family import Family
from ..layers.pooler import PoolerLayerSpec
from ..quantization.array import QuantizedArray
from ..quantization.config import QuantizationConfig
from .layout import Tensor
from .quantized_tensors import CACHE_SCALE, cache_scales, find_matrices
from .slices import POOLER_TENSORS, WeightMap, WeightSlice

logger = logging.getLogger("jax_runner")

# What torch.compile, FSDP and activation checkpointing put anywhere in a name, and DDP, PEFT and TRL in front of it.
_INNER_WRAPPERS = re.compile(r"\b(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
_OUTER_WRAPPERS = re.compile(r"^(module\.|base_model\.model\.|pretrained_model\.)+")
TASK_HEAD = re.compile(r"(^|\.)(score|classifier|qa_outputs)\.")
_TASK_NAME = re.compile(r"For(?!CausalLM|ConditionalGeneration)[A-Z]")  # in the name of an architecture
# TRL's critic and GPT-2's second head sit beside the output head, and change none of its logits.
_TRAINING_HEAD = re.compile(r"(^|\.)(v_head|multiple_choice_head)\.summary\.")
_DEPTH_FIELDS = ("num_hidden_layers", "n_layer", "encoder_layers", "decoder_layers")
_UNMERGED_ADVICE = "it holds a PEFT model with its adapter unmerged, so save the result of merge_and_unload() instead"
_UNDECLARED = (
    "; it is quantized in a way that config.json's quantization_config doesn't describe. If another file has that, "
    'such as quantize_config.json, pass its fields and the quant_method in hf_overrides={"quantization_config": ...}'
)


def unwrapped(stored_name: str) -> str:
    """Returns a tensor's name without what a trainer's wrappers added."""
    return _OUTER_WRAPPERS.sub("", _INNER_WRAPPERS.sub("", stored_name))


def plain_name(stored_name: str, family: Family) -> str:
    """Returns a tensor's name without a trainer's wrappers and without the family's prefix, such as "model."."""
    return family.bare_name(unwrapped(stored_name))


def open_tensors(files: Sequence[Header | Path], family: Family) -> TensorFiles:
    """Returns the tensors by their bare names, with and without what a trainer's wrappers added."""
    tensors = TensorFiles(files, family.bare_name)
    for name in list(tensors):
        tensors.add_alias(plain_name(tensors.stored_name(name), family), name)
    return tensors


def open_pooler_files(layers: Sequence[PoolerLayerSpec], checkpoint: Checkpoint) -> dict[str, TensorFiles]:
    """Returns the tensors of each of sentence-transformers' modules that has any, by its folder."""
    files = {}
    for folder in (layer.folder for layer in layers if layer.kind in POOLER_TENSORS):
        if not checkpoint.optional_files([f"{folder}/{WEIGHTS}"]):
            raise ValueError(
                f"{checkpoint.name!r} has no {folder}/{WEIGHTS}. A pytorch_model.bin in its place is a pickle, "
                "which can run code and is never loaded. If you trust it, load the model with sentence-transformers "
                "and call save_pretrained, which writes safetensors"
            )
        headers = checkpoint.headers(f"{folder}/{WEIGHTS}")
        files[folder] = TensorFiles(headers, functools.partial(posixpath.join, folder))
    return files


class LoadPlan:
    """Where in a checkpoint each slice of a model's weights comes from.

    Making one checks every name, shape and type, and raises if a tensor is missing or would go unused.
    """

    def __init__(self, weight_map: WeightMap, checkpoint: Checkpoint, quantization: QuantizationConfig | None) -> None:
        self.weight_map = weight_map
        self.tensors = open_tensors(checkpoint.headers(), weight_map.family)
        # Every slice of the main files, with its quantized form, or with None if its tensor is plain.
        self.matrices = find_matrices(weight_map, quantization, self.tensors)
        if (head := weight_map.tied_head) and head.name in self.tensors:
            self.tensors.add_alias(head.embedding.name, head.name)  # some writers keep only the head
        self.absent_biases = self._absent_biases()
        required = [one for one in self.matrices if one not in self.absent_biases]
        self._check_all_used([name for one in required for name in self._check(one)])
        self.cache_scales = dict(cache_scales(weight_map.model, weight_map.family, self.tensors))
        self._pooler_files = self._check_pooler(checkpoint)
        self.slices = [*required, *self.cache_scales, *weight_map.pooler_slices]  # all that `read` takes

    def read(self, weight_slice: WeightSlice, device: jax.Device) -> Tensor | QuantizedArray:
        """Reads one slice's tensor. A plain one stays on the host, and a quantized one is unpacked on the device."""
        if (matrix := self.matrices.get(weight_slice)) is not None:
            return matrix.read(self.tensors, device)
        if weight_slice in self.matrices:
            return self.tensors.read(weight_slice.name)
        if weight_slice in self.cache_scales:
            return self.cache_scales[weight_slice].copy()
        return self._pooler_files[posixpath.dirname(weight_slice.name)].read(weight_slice.name)

    def _absent_biases(self) -> set[WeightSlice]:
        """Returns the optional biases, which stay zero, if no layer has one. If any layer has one, all must."""
        pattern = self.weight_map.family.optional_biases
        biases = {one for one in self.matrices if pattern is not None and re.search(pattern, one.name)}
        return set() if any(one.name in self.tensors for one in biases) else biases

    def _check(self, weight_slice: WeightSlice) -> list[str]:
        """Raises unless the checkpoint can fill this slice, and returns the names of the tensors that do."""
        if (matrix := self.matrices[weight_slice]) is not None:
            return matrix.check(self.tensors)
        try:
            self.tensors.check(weight_slice.name, weight_slice.shape)
        except ValueError as error:
            raise ValueError(f"{error}{_misfit_advice(self.tensors, weight_slice, self.weight_map)}") from None
        return [weight_slice.name]

    def _check_all_used(self, used_names: list[str]) -> None:
        tensors = self.tensors
        family = self.weight_map.family
        config = self.weight_map.model.config
        used = {tensors.stored_name(name) for name in used_names if name in tensors}
        used |= {tensors.stored_name(name) for name in tensors if CACHE_SCALE.search(name)}
        if head := self.weight_map.tied_head:
            used.add(tensors.stored_name(head.name))
        stored_names = dict.fromkeys(map(tensors.stored_name, tensors))
        if unused := [name for name in stored_names if name not in used and not _is_spare(name, config, family)]:
            raise ValueError(
                f"the checkpoint holds {_some(unused)}, which the model that config.json describes does not use; "
                f"{_unused_advice(unused[0], family)}"
            )
        if tensors.repeated:
            logger.warning("several shards hold %s; as in transformers, the last shard counts", _some(tensors.repeated))

    def _check_pooler(self, checkpoint: Checkpoint) -> dict[str, TensorFiles]:
        """Checks the files of the modules after the pooling, and returns each one's tensors by its folder."""
        pooler = self.weight_map.model.config.pooler
        files = {} if pooler is None else open_pooler_files(pooler.layers, checkpoint)
        shapes = {one.name: one.shape for one in self.weight_map.pooler_slices}
        for name, shape in shapes.items():
            folder = posixpath.dirname(name)
            if name not in files[folder]:
                raise ValueError(f"{checkpoint.name!r} has no tensor {name}")
            files[folder].check(name, shape, implied_by=f"{folder}/config.json")
        if name := next((name for tensors in files.values() for name in tensors if name not in shapes), ""):
            raise ValueError(f"{checkpoint.name!r} has the tensor {name}, which that module's config.json doesn't use")
        return files


def _is_spare(name: str, config: ModelConfig, family: Family) -> bool:
    """Returns whether the model that the user asks for is whole without this tensor."""
    stored_config = {} if config.origin is None else config.origin.stored_config
    if TASK_HEAD.search(name) and not re.search(family.unused_tensors, name):
        if config.pooler is not None and config.pooler.num_labels is not None:
            return False  # it is a part of the head that is to run
        # A checkpoint that names another task generates only where the user has asked for that.
        names_a_task = any(_TASK_NAME.search(str(one)) for one in stored_config.get("architectures") or ())
        return not config.generates or names_a_task
    if config.origin is not None and re.search(r"\.\d+\.", name):
        before = stored_config.get("text_config") or stored_config
        after = config.origin.text_config
        if any(field in after and after[field] != before.get(field) for field in _DEPTH_FIELDS):
            return True  # hf_overrides has cut the model short
    return _TRAINING_HEAD.search(name) is not None or family.is_unused(name, config)


def _unused_advice(name: str, family: Family) -> str:
    if "lora_" in name:
        return _UNMERGED_ADVICE
    if TASK_HEAD.search(name):
        advice = 'if it is a classifier, "architectures" in config.json must name its class, or pass convert="classify"'
    elif family not in BUILT_IN:
        return "give it a place in the family's `sources` or `build`, or list it in the family's `unused_tensors`"
    else:
        advice = "use the config.json that was saved with these weights"
    return f"{advice}. If it is a leftover, transformers' from_pretrained and save_pretrained will drop it"


def _misfit_advice(tensors: TensorFiles, weight_slice: WeightSlice, weight_map: WeightMap) -> str:
    """Returns the end of the message for a tensor that is missing or doesn't fit."""
    if weight_slice.name in tensors:
        if not tensors.is_float(weight_slice.name):
            return _UNDECLARED
        shape = tensors.shape(weight_slice.name)
        if shape == weight_slice.shape:
            return ""
        if 0 in shape or len(shape) < len(weight_slice.shape):
            return f"; {GATHER_ADVICE}"
        if weight_slice == weight_map.embedding and shape[1:] == weight_slice.shape[1:]:
            return f'; if the vocabulary was resized, pass hf_overrides={{"vocab_size": {shape[0]}}}'
        return "; use the config.json that was saved with these weights, or correct it with hf_overrides"
    if any(".base_layer." in name for name in tensors):
        return f"; {_UNMERGED_ADVICE}"
    if weight_slice.is_quantized_in(tensors):
        return _UNDECLARED
    if weight_map.family not in BUILT_IN:
        similar = [name for name in tensors if name.endswith(f".{weight_slice.name}")]
        similar = similar or difflib.get_close_matches(weight_slice.name, list(tensors), n=1, cutoff=0)
        nearest = f", and its nearest name is {tensors.stored_name(similar[0])}" if similar else ""
        return f"{nearest}; check the family's `prefixes` and `sources`, and the names of its modules"
    if weight_slice.path == "head.weight":
        return '; if the model shares its embedding with its head, pass hf_overrides={"tie_word_embeddings": True}'
    if not any(name in tensors for name in weight_map.by_name):
        names = _some([tensors.stored_name(name) for name in tensors] or ["nothing"])
        return f"; it holds {names}, so save the model itself, unwrapped, with transformers' save_pretrained"
    if weight_slice.name.endswith(".bias"):
        return "; if the model was trained without this bias, turn it off in config.json, or store zeros for it"
    return "; check that the save finished, and that config.json belongs to these weights"


def _some(names: Sequence[str]) -> str:
    return names[0] if len(names) == 1 else f"{names[0]} and {len(names) - 1} more"
