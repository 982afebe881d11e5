"""A peft LoRA adapter on every linear layer but the output."""

from copy import copy
from pathlib import Path
from typing import Any

from peft import LoraConfig, get_peft_model, get_peft_model_state_dict, set_peft_model_state_dict
from peft.tuners.lora import LoraLayer
from safetensors.torch import load_file, save

WEIGHTS = "adapter_model.safetensors"


def attach(base: Any, settings: dict[str, Any]) -> Any:
    config = LoraConfig(
        task_type="CAUSAL_LM",
        target_modules="all-linear",
        r=settings["rank"],
        lora_alpha=settings["alpha"],
        lora_dropout=settings["dropout"],
    )
    model = get_peft_model(base, config)
    for layer in model.modules():
        if isinstance(layer, LoraLayer):
            # Autocast lowers the fp32 adapter, so raising each activation to fp32 first is wasted.
            layer.cast_input_dtype_enabled = False
    return model


def save_adapter(model: Any, folder: Path, base_name: str, revision: str | None) -> None:
    config = copy(model.peft_config["default"])
    config.base_model_name_or_path = base_name
    config.revision = revision
    config.inference_mode = True
    # peft keeps a set, whose order would differ between runs.
    config.target_modules = sorted(config.target_modules)
    config.save_pretrained(folder)
    (folder / WEIGHTS).write_bytes(save(_weights(model), metadata={"format": "pt"}))


def restore(model: Any, folder: Path) -> None:
    weights = load_file(folder / WEIGHTS)
    if unmatched := weights.keys() ^ _weights(model).keys():
        raise ValueError(f"The checkpoint's adapter does not fit this model at {min(unmatched)}.")
    set_peft_model_state_dict(model, weights)


def _weights(model: Any) -> dict[str, Any]:
    weights: dict[str, Any] = get_peft_model_state_dict(model, save_embedding_layers=False)
    return weights
