"""transformers' processors that exist only for torchvision, with Pillow in its place."""

import importlib
import sys
from types import SimpleNamespace
from unittest import mock

import numpy as np
from PIL import Image


def _resize(images, size, interpolation, antialias=True):
    import torch

    if images.ndim == 4:
        return torch.stack([_resize(one, size, interpolation) for one in images])
    resized = Image.fromarray(images.permute(1, 2, 0).numpy()).resize(size[::-1], interpolation)
    return torch.tensor(np.asarray(resized)).permute(2, 0, 1)


def on_pillow(module, name):
    """A class from a module of `transformers.models`."""
    import torch
    from transformers import image_processing_backends as backends

    class Backend(backends.TorchvisionBackend):
        def resize(self, image, size, resample=None, **_):
            return _resize(image, (size.height, size.width), resample)

        def rescale_and_normalize(self, images, _, factor, normalizes, mean, std):
            mean, std = torch.tensor([mean, std])[..., None, None] if normalizes else (0, 1)
            return (images * factor - mean) / std

    modules = {"torchvision.transforms.v2": SimpleNamespace(functional=mock.Mock(resize=_resize))}
    with (
        mock.patch.dict(sys.modules, modules),
        mock.patch.object(backends, "TorchvisionBackend", Backend),
    ):
        return getattr(importlib.import_module(f"transformers.models.{module}"), name)
