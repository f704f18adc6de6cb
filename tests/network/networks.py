"""Networks that the tests name as `tests.network.networks:NAME`."""

from collections import OrderedDict

import torch
from torch import nn


def block(width=64, groups=1, inner=None):
    inner = inner or width
    layers = {
        "first": nn.Conv2d(width, inner, 3, padding=1, bias=False),
        "norm": nn.BatchNorm2d(inner),
        "act": nn.ReLU(inplace=True),
        "second": nn.Conv2d(inner, width, 3, padding=1, groups=groups),
    }
    return nn.Sequential(OrderedDict(layers))


def odd():
    return block(inner=45)


def grouped():
    return nn.Sequential(nn.Conv2d(432, 432, 3, padding=1, groups=18, bias=False))


class Sorting(nn.Conv2d):
    def __init__(self):
        super().__init__(8, 8, 1)

    def forward(self, x):
        return torch.cumsum(super().forward(x), 1)


class Calling(nn.Module):
    """The function gets the input, and then the module's children."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x, *self.children())
