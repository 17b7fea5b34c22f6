"""Finds the model that a run starts from, and refuses one that megarl would compute wrongly."""

import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from huggingface_hub import snapshot_download
from huggingface_hub.errors import StrictDataclassError
from torch import Tensor
from transformers import AutoConfig

from megarl.config.schema import ModelConfig
from megarl.errors import UserError
from megarl.platform.hub_timeout import cap_hub_timeout
from megarl.weights.architectures import ARCHITECTURES
from megarl.weights.megatron_keys import places
from megarl.weights.safetensors_reader import SafetensorsReader
from megarl.weights.stored import StoredWeights

VERSION_FILE = "megarl.json"
FORMAT_VERSION = 2  # 1 differs only in how a run's data is read
_ROPE_TYPES = ("default", "linear", "llama3")
# Fields that change the model's output, with the one value that is implemented.
_REQUIRED_VALUES = {
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "use_sliding_window": False,
    "quantization_config": None,
    "auto_map": None,
    "decoder_sparse_step": 1,
    "mlp_only_layers": [],
    "shared_expert_intermediate_size": 0,
}
_OTHER_FORMATS = ["*/*.json", "*/*.txt", "*/*.safetensors", "*/*.model"]
_SMALL_FILES = ["*.json", "*.jinja", "*.txt", "tokenizer.model"]
_WEIGHT_FILES = ["model*.safetensors"]


@dataclass(frozen=True)
class SourceModel:
    folder: Path  # in either format it has the Hugging Face config and tokenizer
    config: Any  # the Hugging Face config
    dtype: torch.dtype  # in which it is trained, sampled and exported
    weights: StoredWeights
    keeps_dtypes: bool = False  # then each tensor is written as it is stored, and `dtype` is the commonest

    @property
    def outlines(self) -> dict[str, Tensor]:
        """The shape and dtype in which each Hugging Face tensor is written, on the meta device."""
        stored = self.weights.outlines.items()
        return {name: outline if self.keeps_dtypes else outline.to(self.dtype) for name, outline in stored}

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        """Each Hugging Face tensor as it is stored, read when its turn comes."""
        for parameter in places(self.config):
            yield from self.weights.read(parameter).items()


class ModelOutline(NamedTuple):
    """A model's config and tokenizer. Its weights need not have been downloaded."""

    folder: Path
    config: Any


def open_outline(path: str) -> ModelOutline:
    folder = fetch_outline(path)
    return ModelOutline(folder, _read_config(folder))


def fetch_outline(path: str) -> Path:
    """Its folder, with at least the config and the tokenizer."""
    return _find(path, _SMALL_FILES)


def fetch_model(path: str) -> Path:
    """Its folder, with the weights."""
    return _find(path, _SMALL_FILES + _WEIGHT_FILES)


def holds_checkpoint(folder: Path) -> bool:
    return (folder / ".metadata").exists() or any(folder.glob("*.distcp"))


def open_model(config: ModelConfig) -> SourceModel:
    return open_path(config.path, config.dtype)


def open_path(path: str, dtype: str | None = None) -> SourceModel:
    """`path` is a folder in either format, or a name on Hugging Face. No dtype means the stored ones."""
    folder = fetch_model(path)
    if is_checkpoint := holds_checkpoint(folder):
        _check_checkpoint(folder)
    config = _read_config(folder)
    weights: StoredWeights
    if is_checkpoint:
        from megarl.weights.megatron_reader import MegatronReader  # Megatron takes seconds to import

        weights = MegatronReader(folder, config)
    else:
        weights = SafetensorsReader(folder, config)
    if dtype:
        return SourceModel(folder, config, getattr(torch, dtype), weights)
    elements: Counter[torch.dtype] = Counter()
    for outline in weights.outlines.values():
        elements[outline.dtype] += outline.numel()
    return SourceModel(folder, config, elements.most_common(1)[0][0], weights, keeps_dtypes=True)


def _find(path: str, files: list[str]) -> Path:
    if (folder := Path(path).expanduser()).is_dir():
        return folder
    cap_hub_timeout()
    try:
        return Path(snapshot_download(path, allow_patterns=files, ignore_patterns=_OTHER_FORMATS))
    except (OSError, ValueError) as error:
        raise UserError(
            f"The model {path} is not a folder and could not be fetched from Hugging Face: "
            f"{str(error).strip().splitlines()[0]}"
        ) from None


def _check_checkpoint(folder: Path) -> None:
    if not (folder / "config.json").exists():
        raise UserError(
            f"{folder} is a Megatron checkpoint with no config.json. Copy the model's Hugging Face config "
            "and tokenizer files into it."
        )
    if not (path := folder / VERSION_FILE).exists():  # as when Megatron alone saved it
        return
    try:
        version = json.loads(path.read_bytes())["format_version"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(f"Cannot read format_version from {path}: {error}") from None
    if version not in (1, FORMAT_VERSION):
        raise UserError(
            f"{path} has format_version {version}, and this megarl reads 1 to {FORMAT_VERSION}. "
            "Convert it to Hugging Face format with the megarl that wrote it."
        )


def _read_config(folder: Path) -> Any:
    path = folder / "config.json"
    try:
        model_type = json.loads(path.read_bytes()).get("model_type")
        if model_type not in ARCHITECTURES:
            raise UserError(f"{path} has model_type {model_type}. megarl trains {', '.join(ARCHITECTURES)}.")
        config = AutoConfig.from_pretrained(folder)
    except (OSError, ValueError, KeyError, StrictDataclassError) as error:
        raise UserError(
            f"A model must be in Hugging Face format or a Megatron checkpoint. Cannot read {path}: {error}"
        ) from None
    for name, required in _REQUIRED_VALUES.items():
        if (value := getattr(config, name, required)) != required:
            raise UserError(f"{path} sets {name} to {value}. megarl supports only {required}.")
    if set(getattr(config, "layer_types", None) or []) - {"full_attention"}:
        raise UserError(f"{path} sets layer_types other than full_attention, which megarl does not support.")
    if not getattr(config, "head_dim", None):
        config.head_dim = config.hidden_size // config.num_attention_heads
    rope = config.rope_parameters
    if rope["rope_type"] not in _ROPE_TYPES:
        raise UserError(
            f"{path} asks for {rope['rope_type']} RoPE. megarl supports {', '.join(_ROPE_TYPES)}."
        )
    if rope.get("partial_rotary_factor", 1) != 1:
        raise UserError(f"{path} sets partial_rotary_factor, which megarl does not support.")
    return config
