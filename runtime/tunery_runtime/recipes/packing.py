"""A causal language model's forward pass with no padding, and logits only where there is a loss."""

import inspect
from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from tunery_runtime.token_store import Sequence

# In these, tokens meet only in plain causal attention, so sequences can share a row and stay apart.
# Any other model takes one sequence at a time through its own attention.
PACKABLE = frozenset({"gemma", "llama", "mistral", "qwen2", "qwen3"})
ATTENTION = "tunery_per_sequence"


def _attend_per_sequence(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: None,
    *,
    sequence_lengths: list[int],
    scaling: float,
    dropout: float = 0.0,
    **_: Any,
) -> tuple[torch.Tensor, None]:
    grouped = query.shape[1] != key.shape[1]
    parts = zip(
        *(torch.split(tensor, sequence_lengths, dim=2) for tensor in (query, key, value)), strict=True
    )
    outputs = [
        scaled_dot_product_attention(
            q, k, v, dropout_p=dropout, is_causal=True, scale=scaling, enable_gqa=grouped
        ).transpose(1, 2)
        for q, k, v in parts
    ]
    return torch.cat(outputs, dim=1), None


AttentionInterface.register(ATTENTION, _attend_per_sequence)


class PackedLM:
    def __init__(self, model: Any, longest_sequence: int) -> None:
        self._model = model
        self._selects_logits = "logits_to_keep" in inspect.signature(model.forward).parameters
        window = getattr(model.config, "sliding_window", None) or longest_sequence
        self.packs = model.config.model_type in PACKABLE and window >= longest_sequence
        if self.packs:
            model.set_attn_implementation(ATTENTION)

    def __call__(self, sequences: list[Sequence]) -> tuple[torch.Tensor, torch.Tensor]:
        """The logits that predict each trained token, and those tokens."""
        if self.packs:
            return self._run_row(sequences)
        logits, targets = zip(*(self._run_row([sequence]) for sequence in sequences), strict=True)
        return torch.cat(logits), torch.cat(targets)

    def _run_row(self, sequences: list[Sequence]) -> tuple[torch.Tensor, torch.Tensor]:
        def joined(rows: list[list[int]]) -> torch.Tensor:
            return torch.tensor([value for row in rows for value in row])

        device = self._model.device
        # A sequence's last token predicts nothing, so it is only ever a target.
        inputs = [sequence.ids[:-1] for sequence in sequences]
        scored = joined([sequence.trained[1:] for sequence in sequences]).nonzero()[:, 0]
        targets = joined([sequence.ids[1:] for sequence in sequences])[scored].to(device)
        scored = scored.to(device)
        options: dict[str, Any] = {"logits_to_keep": scored} if self._selects_logits else {}
        if self.packs:
            options["position_ids"] = joined([list(range(len(row))) for row in inputs])[None].to(device)
            options["sequence_lengths"] = [len(row) for row in inputs]
        logits = self._model(input_ids=joined(inputs)[None].to(device), use_cache=False, **options).logits[0]
        return (logits if self._selects_logits else logits[scored]), targets
