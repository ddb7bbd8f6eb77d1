"""Describes a Hugging Face model in each checkpoint, so that `outlast export --format hf` needs no script."""

import copy
import importlib
import json
from typing import Any

import msgspec
import torch

from ...storage.checkpoint.pretrained import PretrainedFolder
from ...storage.run.weights import PRETRAINED
from ..common.kinds import is_a
from .weights import Weights


class _Description:
    def __init__(self, folder: PretrainedFolder) -> None:
        self._text = msgspec.json.encode(folder).decode()

    def state_dict(self) -> str:
        return self._text

    def load_state_dict(self, saved: Any) -> None:
        pass


def description_of(model: Any) -> dict[str, Any]:
    """An extra for a State, if the model is one of transformers or PEFT, or has exactly one in it."""
    modules = Weights(model).modules() if isinstance(model, torch.nn.Module) else {}
    found = [
        name
        for name, each in modules.items()
        if _is_adapted(each) or is_a(each, "transformers", "PreTrainedModel")
    ]
    if not found or not all(name.startswith(found[0]) for name in found):
        return {}
    prefix, inner = found[0], modules[found[0]]
    tensors = Weights(inner).state_dict()
    folder = _of_adapter(inner, tensors) if _is_adapted(inner) else _of_model(inner, tensors)
    names = {name: prefix + saved for name, saved in folder.names.items()}
    return {PRETRAINED: _Description(msgspec.structs.replace(folder, names=names))}


def _is_adapted(module: Any) -> bool:
    return is_a(module, "peft", "PeftModel") and not module.active_peft_config.is_prompt_learning


def _of_model(model: Any, tensors: dict[str, Any]) -> PretrainedFolder:
    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__.removeprefix("FSDP")]
    files = {"config.json": config.to_json_string()}
    if model.can_generate() and model.generation_config:
        files["generation_config.json"] = model.generation_config.to_json_string()
    # from_pretrained ties again the weights that have several names.
    first_names = {id(tensor): name for name, tensor in reversed(tensors.items())}
    return PretrainedFolder(files, "model.safetensors", {name: name for name in first_names.values()})


def _of_adapter(model: Any, tensors: dict[str, Any]) -> PretrainedFolder:
    peft, names = importlib.import_module("peft"), {id(tensor): name for name, tensor in tensors.items()}
    # Left to choose, PEFT would ask the hub whether the embeddings have been resized.
    saved = peft.get_peft_model_state_dict(
        model, dict(tensors), model.active_adapter, save_embedding_layers=False
    )
    config = model.active_peft_config.to_dict() | {"inference_mode": True}
    files = {"adapter_config.json": json.dumps(config, indent=2, default=_as_json)}
    kept = {name: names[id(tensor)] for name, tensor in saved.items() if id(tensor) in names}
    return PretrainedFolder(files, "adapter_model.safetensors", kept if len(kept) == len(saved) else {})


def _as_json(value: Any) -> Any:
    return sorted(value) if isinstance(value, set) else str(value)
