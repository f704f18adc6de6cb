"""Engines that are never run, because they are known to compute wrongly or to crash."""

import json
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from seer.candidates import Engine
from seer.errors import InputError
from seer.gpu.cards import Card
from seer.gpu.cudnn import Cudnn
from seer.gpu.engines import Config
from seer.model.features import Machine, feature_matrix
from seer.model.regions import Region
from seer.model.registry import has_engines, own_models, shipped_models
from seer.problem import Conv, element_bytes, element_counts


class Block(NamedTuple):
    pass_: str
    engine: int
    since: float = 0
    before: float = math.inf
    """Versions, as `cudnnGetVersion` gives them."""
    only_3d: bool = False
    capability: tuple[int, int] | None = None


PYTORCH_BLOCKS = (
    Block("fwd", 23, 90800, 91500, only_3d=True),
    Block("dgrad", 23, only_3d=True),
    Block("fwd", 5, 92301, 92400),
    Block("fwd", 58, 92300, capability=(12, 0)),
    Block("dgrad", 63, 92300, capability=(12, 0)),
    Block("wgrad", 63, 92300, capability=(12, 0)),
)
"""The engines that PyTorch 2.11 and 2.14 block."""

_OPERATIONS = {"ConvFwd": "fwd", "ConvBwdData": "dgrad", "ConvBwdFilter": "wgrad"}


def loses_precision(conv: Conv, config: Config) -> bool:
    """Winograd's transforms for 5x5 filters err by up to 1e-3, like TF32. wgrad's has no note."""
    winograd = "winograd" in config.notes or (conv.pass_, config.engine.number) == ("wgrad", 17)
    return conv.dtype == "fp32" and winograd and max(conv.filter_size) > 3


def _users_blocks() -> Iterator[Block]:
    """From the file that PyTorch reads too. A rule on some knobs blocks its whole engine here."""
    path = Path(os.environ.get("CUDNN_ERRATA_JSON_FILE", ""))
    if not path.is_file():
        return
    try:
        for rule in json.loads(path.read_bytes())["rules"]:
            if pass_ := _OPERATIONS.get(rule["operation"]):
                since, before = (int(rule.get(f"cudnn_version_{e}", -1)) for e in ("start", "end"))
                yield Block(pass_, int(rule["engine"]), since, math.inf if before < 0 else before)
    except (OSError, ValueError, KeyError, TypeError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise InputError(f"CUDNN_ERRATA_JSON_FILE {path} cannot be used: {cause}") from error


class Errata:
    """For one card and cuDNN version. Problems are as cuDNN runs them."""

    def __init__(self, card: Card, cudnn: Cudnn) -> None:
        self._version = cudnn.version_number
        self._blocks = [
            block
            for block in (*PYTORCH_BLOCKS, *_users_blocks())
            if block.since <= self._version < block.before
            and block.capability in (None, card.capability)
        ]
        # Cards of one architecture run the same kernels, so one's wrong results hold for all.
        self._wrong = [
            (name, Region(boxes), Machine(**about["machine"]))
            for about in (shipped_models() | own_models(card.name)).values()
            if has_engines(about)
            and (tuple(about["capability"]), about["cudnn_version"])
            == (card.capability, cudnn.version)
            for name, boxes in about["kernels"]["wrong"].items()
        ]

    def _avoids_cudnn(self, conv: Conv) -> bool:
        """Where PyTorch trusts no engine, and runs kernels of its own."""
        if conv.layout == "nhwc":
            huge = max(element_counts(conv)) >= 2**31
            return huge and conv.groups > 1 and conv.groups in (conv.c, conv.k)
        broken = 90800 <= self._version < 91500 and element_bytes(conv) == 2
        return broken and conv.ndim == 3 and max(conv.filter_size) > 1

    def pytorch_blocks(self, conv: Conv, engine: Engine) -> bool:
        return self._avoids_cudnn(conv) or any(
            (block.pass_, block.engine) == (conv.pass_, engine.number)
            and (conv.ndim == 3 or not block.only_3d)
            for block in self._blocks
        )

    def computed_wrongly(self, conv: Conv, engine: Engine) -> bool:
        """Whether it did so on a like problem, in the measurements behind a model."""
        names = (f"{conv.pass_} eng{engine.number}", f"{conv.pass_} {engine.variant}")
        return any(
            name in names and region.holds(feature_matrix([conv], machine)[0].tolist())
            for name, region, machine in self._wrong
        )
