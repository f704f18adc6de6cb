"""The networks to time, whose layers are not in the training data, and the modes to run them in."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn.functional import leaky_relu
from torchvision import models

MODES: dict[str, dict[str, Any] | None] = {
    "default": None,
    "default again": None,
    "benchmark": None,
    "seer": {"picks": False},
    "replay=False": {"picks": False, "replay": False},
    "layouts=False": {"picks": False, "layouts": False},
    "rewrites=False": {"picks": False, "rewrites": False},
    "measure=3": {"picks": False, "measure": 3},
    "dynamic": {"picks": False, "dynamic": True},
    "no model, tuning": {"predictor": False},
    "no model, restarted": {"predictor": False},
}
"""The arguments of `optimize` in each mode, or None for plain PyTorch.

The last two modes share a pick file. The second default shows the noise.
"""

_USUAL = ("default", "benchmark", "seer")
_TWICE = ("default", "default again", "benchmark", "seer")
_MEASURED = (*_USUAL, "measure=3")


class NetworkCase(NamedTuple):
    """A network, its input, and the modes in which it is timed."""

    network: Callable[[], nn.Module]
    size: tuple[int, ...]
    dtype: str
    """`fp16` has half weights, and `autocast` casts to fp16 in each step."""
    layout: str
    train: bool = True
    modes: tuple[str, ...] = _USUAL
    new_sizes: int = 0
    """How many steps run on image sizes that have not come before."""


class _ResBlock(nn.Module):
    def __init__(self, width: int, kernel_size: int) -> None:
        super().__init__()
        conv = partial(nn.Conv1d, width, width, kernel_size, padding="same")
        self.dilated = nn.ModuleList([conv(dilation=step) for step in (1, 3, 5)])
        self.plain = nn.ModuleList([conv() for _ in range(3)])

    def forward(self, x: Tensor) -> Tensor:
        for first, second in zip(self.dilated, self.plain, strict=True):
            x = x + second(leaky_relu(first(leaky_relu(x, 0.1)), 0.1))
        return x


class _UpsampleStage(nn.Module):
    def __init__(self, width: int, rate: int) -> None:
        super().__init__()
        self.up = nn.ConvTranspose1d(2 * width, width, 2 * rate, rate, rate // 2)
        self.stacks = nn.ModuleList([_ResBlock(width, kernel_size) for kernel_size in (3, 7, 11)])

    def forward(self, x: Tensor) -> Any:
        x = self.up(leaky_relu(x, 0.1))
        return sum(stack(x) for stack in self.stacks) / len(self.stacks)


def hifigan() -> nn.Module:
    """Return the generator of HiFi-GAN V1, without weight normalization."""
    return nn.Sequential(
        nn.Conv1d(80, 512, 7, padding=3),
        *map(_UpsampleStage, (256, 128, 64, 32), (8, 8, 2, 2)),
        *(nn.LeakyReLU(), nn.Conv1d(32, 1, 7, padding=3), nn.Tanh()),
    )


def tiny_layers() -> nn.Module:
    """Return a network with so little work that its steps are host-bound."""
    return nn.Sequential(*[nn.Conv2d(32, 32, 3, padding=1, bias=False) for _ in range(100)])


def _images(batch: int) -> tuple[int, ...]:
    return batch, 3, 224, 224


_NEW = {"train": False, "modes": ("default", "benchmark", "dynamic"), "new_sizes": 40}
_TWO = ("default", "seer")
_EVERY_WAY = (*_MEASURED, "replay=False")
_IN_PARTS = (*_USUAL, "layouts=False", "rewrites=False")
_HOST = ("default", "seer", "dynamic")
CASES: dict[str, NetworkCase] = {
    "regnet_y-fp16": NetworkCase(
        models.regnet_y_3_2gf, _images(96), "fp16", "nhwc", True, _EVERY_WAY
    ),
    "regnet_y-tf32": NetworkCase(
        models.regnet_y_3_2gf, _images(48), "tf32", "nchw", True, _IN_PARTS
    ),
    "regnet_x-fp16": NetworkCase(models.regnet_x_1_6gf, _images(96), "fp16", "nhwc"),
    "regnet_x-tf32": NetworkCase(
        models.regnet_x_1_6gf, _images(48), "tf32", "nchw", True, _IN_PARTS
    ),
    "regnet_y-autocast": NetworkCase(
        models.regnet_y_3_2gf, _images(96), "autocast", "nhwc", True, _TWO
    ),
    "regnet_x-autocast": NetworkCase(
        models.regnet_x_1_6gf, _images(96), "autocast", "nhwc", True, _TWO
    ),
    "r3d_18": NetworkCase(
        *(models.video.r3d_18, (16, 3, 16, 112, 112), "autocast", "nchw"),
        modes=(*_MEASURED, "no model, tuning", "no model, restarted"),
    ),
    "hifigan": NetworkCase(hifigan, (16, 80, 128), "tf32", "nchw", modes=_MEASURED),
    "resnet50": NetworkCase(models.resnet50, _images(96), "fp16", "nhwc"),
    "resnet152": NetworkCase(models.resnet152, _images(16), "fp16", "nhwc", True, _TWICE),
    "resnet152-inference": NetworkCase(
        models.resnet152, _images(16), "fp16", "nhwc", False, _TWICE
    ),
    "new-sizes-fp16": NetworkCase(models.resnet50, _images(8), "fp16", "nhwc", **_NEW),  # type: ignore[arg-type]
    "new-sizes-tf32": NetworkCase(models.resnet50, _images(8), "tf32", "nchw", **_NEW),  # type: ignore[arg-type]
    "large-filter": NetworkCase(
        *(partial(nn.Conv2d, 1, 1, 30, bias=False), (100, 1, 530, 1430), "tf32", "nchw"),
        *(False, _MEASURED),
    ),
    "host": NetworkCase(tiny_layers, (4, 32, 16, 16), "tf32", "nhwc", True, _HOST),
    "host-inference": NetworkCase(tiny_layers, (4, 32, 16, 16), "tf32", "nhwc", False, _HOST),
}
