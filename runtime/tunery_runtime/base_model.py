"""Reading a base model's folder: safetensors only, and never its code."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from transformers import AutoConfig, AutoModelForCausalLM
from transformers.utils import logging

from tunery_runtime.task import InputError

if TYPE_CHECKING:
    from tunery_runtime.hardware import Hardware

LOCAL_ONLY: dict[str, Any] = {"local_files_only": True, "trust_remote_code": False}


def load_config(folder: Path) -> Any:
    if not any(folder.glob("*.safetensors")):
        raise InputError("The base model has no .safetensors weights; other formats can run code when read.")
    try:
        return AutoConfig.from_pretrained(folder, **LOCAL_ONLY)
    except (OSError, ValueError) as error:
        raise InputError(
            "The base model's config.json is missing or names an architecture that transformers lacks; "
            f"a model's own code is never run. {str(error).splitlines()[0]}"
        ) from error


def context_length(config: Any) -> int | None:
    """The most tokens that the model takes, if it has a limit."""
    length: int | None = getattr(config.get_text_config(), "max_position_embeddings", None)
    return length


def load_causal_lm(folder: Path, hardware: "Hardware") -> Any:
    logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    loaded: Any = AutoModelForCausalLM.from_pretrained(
        folder,
        config=load_config(folder),
        dtype=hardware.dtype,
        device_map=hardware.device,
        use_safetensors=True,
        output_loading_info=True,
        **LOCAL_ONLY,
    )
    model, report = loaded
    if missing := sorted(report["missing_keys"]):
        raise InputError(
            f"The base model lacks {len(missing)} of a language model's weights, such as {missing[0]}; "
            "choose a causal language model."
        )
    return model
