"""Training a picture classifier on the pictures that `prepare` checked."""

import math
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import torch
from peft.utils import AuxiliaryTrainingWrapper
from PIL import Image, ImageOps

from tunery_runtime import pictures
from tunery_runtime.classifiers.image import ImageClassifier
from tunery_runtime.hardware import Hardware
from tunery_runtime.recipes.classification.recipe import Classification
from tunery_runtime.recipes.interface import Recipe, Split
from tunery_runtime.task import InputError, Task

#: Fewer pictures than this give BatchNorm no usable statistics, and one may give it none at all.
SMALLEST_NORMALISED_PASS = 4
SMALLEST_CROP_AREA = 0.35


class ImageClassification(Classification[ImageClassifier]):
    def __init__(self, task: Task, hardware: Hardware) -> None:
        super().__init__(ImageClassifier, task, hardware)
        self._stores = {split: pictures.PictureStore(folder) for split, folder in self._folders.items()}
        self.sizes = {split: np.ones(len(store), dtype=np.int64) for split, store in self._stores.items()}
        # Pillow lets go of the interpreter's lock while it decodes and scales.
        self._decoders = ThreadPoolExecutor(torch.get_num_threads())

        #: Each layer that keeps running statistics, and whether this job may change them.
        self._norms: dict[torch.nn.Module, bool] = {}
        for name, layer in self._classifier.network.named_modules():
            if hasattr(layer, "running_var") and not isinstance(layer, AuxiliaryTrainingWrapper):
                # An adapter's file has no place for the base's statistics.
                self._norms[layer] = not self._lora or self._classifier.is_in_head(name)
            if hardware.device.type == "cpu" and hardware.precision == "bf16" and _shrinks(layer):
                layer.register_forward_pre_hook(_at_least_two_wide)

    def _logits(self, split: Split, examples: list[int], epoch: int) -> torch.Tensor:
        measures = self.model.training and len(examples) >= SMALLEST_NORMALISED_PASS
        for layer, may_change in self._norms.items():
            layer.training = measures and may_change
        inputs = self._decoders.map(partial(self._pixels, split, epoch), examples)
        return self._classifier.logits(list(inputs), self._device)

    def _pixels(self, split: Split, epoch: int, example: int) -> torch.Tensor:
        picture = self._stores[split][example]
        if split == "training" and self._task["hyperparameters"]["augment"]:
            picture = _varied(picture, np.random.default_rng([self._task["seed"] % 2**64, epoch, example]))
        return self._classifier.encode(picture)

    def answer(self, prompt: str) -> str | None:
        """Only a data URL is a picture."""
        try:
            return self._label(pictures.decode_url(prompt))
        except InputError:
            return None


def load(task: Task, hardware: Hardware) -> Recipe:
    return ImageClassification(task, hardware)


def _shrinks(layer: torch.nn.Module) -> bool:
    """A strided convolution that is centred on its pixel, with zeros around the picture."""
    if type(layer) is not torch.nn.Conv2d or layer.padding_mode != "zeros" or min(layer.stride) == 1:
        return False
    return tuple(layer.kernel_size) == tuple(2 * int(side) + 1 for side in layer.padding)


def _at_least_two_wide(_: torch.nn.Module, inputs: tuple[torch.Tensor]) -> tuple[torch.Tensor]:
    """On one pixel, torch's native bf16 gives its weights a false gradient. Added zeros change no output."""
    height, width = inputs[0].shape[-2:]
    if min(height, width) > 1:
        return inputs
    return (torch.nn.functional.pad(inputs[0], (0, int(width == 1), 0, int(height == 1))),)


def _varied(picture: Image.Image, random: np.random.Generator) -> Image.Image:
    """A random part of the picture, mirrored half of the time."""
    side = math.sqrt(random.uniform(SMALLEST_CROP_AREA, 1))
    width, height = (max(1, round(length * side)) for length in picture.size)
    left, top = (int(random.integers(room + 1)) for room in (picture.width - width, picture.height - height))
    part = picture.crop((left, top, left + width, top + height))
    return ImageOps.mirror(part) if random.random() < 0.5 else part
