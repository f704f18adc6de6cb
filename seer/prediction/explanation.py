"""Explain what bounds a candidate's time, and why cuDNN does not support an algorithm."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import combinations
from math import exp
from typing import Any, NamedTuple

import numpy as np

from seer.core.candidates import level_of
from seer.core.errors import InputError
from seer.core.kernel_names import HELPER_ROLES, general_name
from seer.core.problem import Conv
from seer.prediction import nets
from seer.prediction.algorithms import TOO_MANY_ELEMENTS, Algorithm
from seer.prediction.estimates import Estimate
from seer.prediction.features import COLUMN, feature_matrix
from seer.prediction.geometry import tile_grid
from seer.prediction.model import Model

_LAUNCH_BOUND = 2.5
"""A time below this multiple of the GPU's shortest call is mostly launch latency."""
_HALF = 0.5
_MIN_GRID_CORRECTION = 1.5
"""A known tile's grid is reported, unless the net predicts this many times its blocks."""
ENGINES_ONLY = "only engines take a tensor of 2^31 elements or more"

_MAX_HINTS = 3


class Explanation(NamedTuple):
    """The columns that `seer predict --explain` adds for a candidate."""

    runs_as: str | None = None
    """The engine variant that an algorithm dispatches to."""
    kernel: str | None = None
    other_kernels: str | None = None
    launches: int | None = None
    blocks: int | None = None
    waves: float | None = None
    bound: str | None = None
    roofline_share: float | None = None


def explain(model: Model, conv: Conv, estimates: Sequence[Estimate]) -> list[Explanation]:
    """Explain some estimates of one problem, given as cuDNN runs it."""
    if model.transfer and not model.engines:
        raise InputError(
            f"this model knows no kernels of the {model.gpu}, so it cannot explain: run "
            "`seer calibrate` on that GPU"
        )
    if not estimates:
        return []
    features = feature_matrix([conv], model.peak_rates)
    variants, split_k = np.array([(e.variant_index, e.split_k) for e in estimates]).T
    rows = np.zeros(len(estimates), dtype=np.intp)
    kernels = model.kernel_model
    latency = kernels.latency(kernels.encode(features), rows, variants, split_k.astype(float))
    tiling = tile_grid(features[rows], kernels.catalog, variants)
    roofline, compute, fp32, memory = (
        float(features[0, COLUMN[name]])
        for name in ("roofline_us", "compute_us_ratio", "fp32_us_ratio", "memory_us_ratio")
    )
    explanations = []
    for i, estimate in enumerate(estimates):
        if estimate.untimed:
            explanations.append(Explanation())
            continue
        variant, outputs = model.variant_of(estimate), latency.outputs[:, i].mean(axis=0)
        # The net has learnt where the grid differs from the tiling, as with internal split-K.
        correction = exp(min(outputs[nets.BLOCKS], 30))
        if variant.tiled and correction < _MIN_GRID_CORRECTION:
            correction = 1
        blocks = max(1, round(latency.geometry.blocks[i] * correction))
        waves = blocks / variant.slots
        roles = [
            r for r, logit in zip(HELPER_ROLES, outputs[nets.HELPERS], strict=True) if logit > 0
        ]
        bounds = {
            "launch latency": estimate.time_us < _LAUNCH_BOUND * model.peak_rates.latency_us,
            "the other kernels": bool(roles) and exp(min(outputs[nets.KERNEL_SHARE], 0)) < _HALF,
            "too few blocks": blocks < _HALF * model.peak_rates.sm_count,
            "half-empty tiles": variant.tiled
            and tiling.padding_m[i] * tiling.padding_n[i] > 1 / _HALF,
            "memory": memory > (compute if variant.tensor_core else fp32),
            "arithmetic": True,
        }
        kernel = general_name(variant.kernel)
        if kernel and variant.kernel_share < _HALF:
            kernel = f"varies, as {kernel}"
        explanations.append(
            Explanation(
                runs_as=variant.name
                if level_of(variant.name) != level_of(estimate.candidate)
                else None,
                kernel=kernel or None,
                other_kernels=", ".join(roles) or None,
                launches=max(1 + len(roles), round(exp(min(outputs[nets.LAUNCHES], 30)))),
                blocks=blocks if variant.kernel else None,
                waves=round(waves, 2) if variant.kernel else None,
                bound=next(name for name, holds in bounds.items() if holds),
                roofline_share=round(min(roofline / estimate.time_us, 1), 3),
            )
        )
    return explanations


def _resized(conv: Conv, names: str, size: int) -> dict[str, Any]:
    """Set the named sizes on the axes that the problem has. cuDNN runs a 1D problem as one row."""
    names = names[2:] if conv.d is None and conv.h == conv.r == 1 else names
    return {name: size for name in names if getattr(conv, name) is not None}


def _as_2d(conv: Conv) -> dict[str, Any]:
    per_axis = {name: getattr(conv, name)[-2:] for name in ("stride", "pad", "dilation")}
    return {"d": None, "t": None, "output_pad": 0, **per_axis}


_HINTS: dict[str, Callable[[Conv], dict[str, Any]]] = {
    "a 2D problem": _as_2d,
    "a stride of 1": lambda conv: {"stride": 1},
    "no dilation": lambda conv: {"dilation": 1},
    "the nchw layout": lambda conv: {"layout": "nchw"},
    "another dtype": lambda conv: {"dtype": "fp32"},
    "no groups": lambda conv: {"groups": 1},
    "another filter size": lambda conv: _resized(conv, "trs", 3),
    "less padding": lambda conv: {"pad": tuple(min(pad, 1) for pad in conv.pad)},
    "another input size": lambda conv: _resized(conv, "dhw", 16),
    "a smaller batch": lambda conv: {"n": 1},
    "a 1D problem": lambda conv: {**_as_2d(conv), "h": 1, "r": 1, "pad": (0, conv.pad[-1])},
}
"""What an algorithm may need, each with the change to a problem that provides it."""


def _is_supported(model: Model, algorithm: Algorithm, conv: Conv, hints: Sequence[str]) -> bool:
    """Return whether the algorithm would support the problem after the hints' changes."""
    try:
        for hint in hints:
            conv = replace(conv, **_HINTS[hint](conv))
    except InputError:
        return False
    return algorithm.supported.predict(feature_matrix([conv], model.peak_rates)[0].tolist())


def why_unsupported(model: Model, conv: Conv, name: str) -> str:
    """Say why cuDNN refuses an algorithm, for a problem as cuDNN runs it."""
    algorithms = {a.trees.candidate: a for a in model.algorithms.of_pass[conv.pass_]}
    if name not in algorithms:
        return "it never ran on this GPU"
    algorithm, values = algorithms[name], feature_matrix([conv], model.peak_rates)[0].tolist()
    if values[COLUMN["elements"]] >= TOO_MANY_ELEMENTS:
        return ENGINES_ONLY
    if _is_supported(model, algorithm, conv, ()):
        return "its workspace would not fit the GPU's memory"
    # Find the fewest changes after which the decision tree predicts support.
    for count in range(1, _MAX_HINTS + 1):
        for hints in combinations(_HINTS, count):
            if _is_supported(model, algorithm, conv, hints):
                return "it needs " + " and ".join(hints)
    return "cuDNN refuses problems like this one, for several reasons"
