"""Describe operators for `seer.prediction.scaling`, which carries their times to another GPU."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from seer.core.problem import DTYPES
from seer.network.operators.features import COLUMN
from seer.network.operators.kinds import MATMUL, REDUCTION, scored_kind
from seer.network.operators.lowering import DEPTHWISE
from seer.prediction.geometry import FloatArray
from seer.prediction.scaling import Kernels, Traits

_ELEMENTWISE = ("activation", "arithmetic", "copy")
_KINDS = (
    *(DEPTHWISE, MATMUL, REDUCTION, *_ELEMENTWISE, "attention", "softmax", "compiled kernels"),
    *(
        "batch norm",
        "layer norm",
        "group norm",
        "pooling",
        "concatenation",
        "recurrent",
        "upsampling",
    ),
)
_OPERATORS = ("addmm", "clone", "_to_copy", "_safe_softmax")


def _traits(names: Sequence[str], matrix: NDArray[np.float32]) -> Traits:
    def of(name: str) -> NDArray[Any]:
        return matrix[:, COLUMN[name]]

    def padding(name: str, tile: int) -> NDArray[Any]:
        size = np.maximum(of(name), 1)
        return np.log(np.ceil(size / tile) * tile / size)  # type: ignore[no-any-return]

    def log_size(name: str, least: float, usual: float, greatest: float) -> NDArray[Any]:
        return np.log(of(name).clip(least, greatest) / usual)  # type: ignore[no-any-return]

    kinds, named = np.array(list(map(scored_kind, names))), np.array(names)
    is_kind = {kind: kinds == kind for kind in _KINDS}
    depthwise, matmul, batch_norm = (is_kind[k] for k in (DEPTHWISE, MATMUL, "batch norm"))
    product, last = matmul | is_kind["attention"], of("last") > 0
    strided = np.isin(kinds, _ELEMENTWISE) & ((of("strided_share") > 0) | (of("loops") > 1))
    read_share = of("read_bytes") / np.maximum(of("bytes"), 1)
    return {
        "any": np.ones(len(names)),
        **is_kind,
        **{name: named == name for name in _OPERATORS},
        "size": log_size("bytes", 1e7, 3e8, 4e9) / 2,
        "reads of a compiled kernel": is_kind["compiled kernels"] * (2 * read_share - 1),
        "broadcast": is_kind["arithmetic"] & (of("broadcast") > 0),
        "width of a layer norm": is_kind["layer norm"] * log_size("reduced", 32, 384, 2048),
        "keys of attention": is_kind["attention"] * log_size("n", 16, 256, 4096),
        "depth of a product": matmul * log_size("k", 32, 512, 4096) / 2,
        "product in 32 bits": matmul & (of("half") == 0),
        "backward": np.array(["backward" in name for name in names]),
        "32 bits": (of("half") == 0) & ~is_kind["compiled kernels"],
        "channels last": last,
        "strided": strided,
        "gradient of depthwise": depthwise & np.array([name.endswith("grad") for name in names]),
        "filter of depthwise": depthwise * log_size("taps", 3, 9, 81),
        "unaligned product": matmul & (of("alignment") < 8),
        "batched product": matmul & (of("matrices") > 1),
        "padding of a product": product * (padding("n", 64) + padding("k", 32)).clip(0, 2),
        "masked attention": is_kind["attention"] & (of("masked") > 0),
        "batch norm in nhwc": batch_norm & last,
        "batch norm of small planes": batch_norm & ~last & (of("positions") < 256),
    }


def as_kernels(names: Sequence[str], matrix: NDArray[np.float32], time_us: FloatArray) -> Kernels:
    """Describe operators by their names, their features and their times without the launch."""
    size, flops, read, cold, half, tf32 = (
        matrix[:, COLUMN[name]].astype(float)
        for name in ("bytes", "flops", "read_bytes", "cold", "half", "tf32")
    )
    traits = _traits(names, matrix)
    # PyTorch's own depthwise kernels and its matrix products in float32 use no tensor cores.
    rate_dtypes = DTYPES.index("fp16") * ((half > 0) & ~traits[DEPTHWISE])
    rate_dtypes[(tf32 > 0) & (half == 0)] = DTYPES.index("tf32")
    return Kernels(time_us, size, cold * read / np.maximum(size, 1), flops, rate_dtypes, traits)
