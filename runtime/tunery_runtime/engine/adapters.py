"""LoRA adapters as plain data, applied to a shared base model one forward pass at a time.

Loading or dropping an adapter never touches the model, so neither can disturb a running request.
"""

import json
import math
import re
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch.nn.functional import linear
from transformers.pytorch_utils import Conv1D

from tunery_runtime.task import InputError

#: For each adapted layer: the down and up matrices, and the scale.
Adapter = dict[str, tuple[torch.Tensor, torch.Tensor, float]]

# Any other setting that is switched on may change what the weights mean, as DoRA does.
KNOWN_SETTINGS = frozenset(
    {
        *("peft_type", "r", "lora_alpha", "use_rslora", "target_modules", "bias", "init_lora_weights"),
        *("auto_mapping", "base_model_name_or_path", "fan_in_fan_out", "inference_mode", "lora_dropout"),
        *("megatron_core", "peft_version", "qalora_group_size", "revision", "task_type"),
    }
)
PLAIN_VALUES: dict[str, list[Any]] = {
    "peft_type": ["LORA"],
    "bias": ["none"],
    "init_lora_weights": [True, False, "gaussian"],
}


class AdaptedModel:
    def __init__(self, base: Any) -> None:
        self.base = base
        self._active: Adapter = {}
        self._shapes: dict[str, tuple[int, int]] = {}
        for name, layer in base.named_modules():
            if isinstance(layer, torch.nn.Linear | Conv1D):
                rows, columns = layer.weight.shape
                self._shapes[name] = (rows, columns) if isinstance(layer, Conv1D) else (columns, rows)
                layer.register_forward_hook(partial(self._adapt, name))

    @torch.inference_mode()
    def next_logits(self, adapter: Adapter, ids: list[int], cache: Any) -> tuple[torch.Tensor, Any]:
        """Feed `ids` after what `cache` holds. Only one thread may call this."""
        self._active = adapter
        output = self.base(
            input_ids=torch.tensor([ids], device=self.base.device),
            cache=cache,
            use_cache=True,
            logits_to_keep=1,
        )
        return output.logits[0, -1].float().cpu(), output.cache

    def read_adapter(self, folder: Path) -> Adapter:
        """Read a peft LoRA folder. Every weight must find its layer, and every target its weights."""
        try:
            config = json.loads((folder / "adapter_config.json").read_bytes())
            tensors = load_file(folder / "adapter_model.safetensors")
            _require_plain_lora(config)
            rank, alpha, targets = config["r"], config["lora_alpha"], config["target_modules"]
        except (OSError, ValueError, KeyError, SafetensorError) as error:
            raise InputError(f"These files are not a peft adapter: {error!r}.") from error
        scale = alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)
        pattern = targets if isinstance(targets, str) else rf"(.*\.)?({'|'.join(map(re.escape, targets))})"

        def take(key: str, shape: tuple[int, int]) -> torch.Tensor:
            tensor = tensors.pop(key, None)
            if tensor is None or tensor.shape != shape or not tensor.isfinite().all():
                raise InputError(f"The adapter needs a finite weight {key} of shape {list(shape)}.")
            return tensor.to(self.base.device, self.base.dtype, copy=True)

        adapter = {
            name: (
                take(f"base_model.model.{name}.lora_A.weight", (rank, inputs)),
                take(f"base_model.model.{name}.lora_B.weight", (outputs, rank)),
                scale,
            )
            for name, (inputs, outputs) in self._shapes.items()
            if re.fullmatch(pattern, name)
        }
        if tensors or not adapter:
            raise InputError(
                f"The adapter's {min(tensors, default=targets)} matches no layer of the base model."
            )
        return adapter

    def _adapt(self, name: str, _: Any, inputs: tuple[torch.Tensor], output: torch.Tensor) -> torch.Tensor:
        if name not in self._active:
            return output
        down, up, scale = self._active[name]
        return output.add_(linear(linear(inputs[0], down), up), alpha=scale)


def _require_plain_lora(config: dict[str, Any]) -> None:
    unsupported = [name for name, value in config.items() if value and name not in KNOWN_SETTINGS]
    unsupported += [
        name for name, values in PLAIN_VALUES.items() if config.get(name, values[0]) not in values
    ]
    if unsupported:
        raise InputError(f"Only plain LoRA adapters are served, and this one sets {', '.join(unsupported)}.")
