"""Estimate a GPU that nobody has measured, by scaling a trained model by its specifications."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from seer.core.problem import DTYPES
from seer.prediction import scaling
from seer.prediction.model import StoredModel
from seer.prediction.registry import FORMAT, SCALED_FORMAT, find_spec
from seer.prediction.scaling import Constants, Scaling, shipped_constants
from seer.prediction.specs import GpuSpec, shipped_specs
from seer.prediction.transfer import Scale

WIDE_INTERVAL = (0.62, 3.49)
"""The interval of a model from timings, on problems unlike them. It allows for a host's overhead,
as NeuSight's timings (github.com/sitar-lab/NeuSight) have it."""

_SAME_ARCHITECTURE_ERROR = 0.12
_UNCHECKED_ERROR = 0.2
"""A further error where a rate is unknown, or no public timing is of such an architecture."""
_POWER_DOUBT = 0.5
"""The error of what the power limit is assumed to cost, as a share of that cost."""
_EVIDENCE = {
    "public": "public timings of whole networks on it",
    "similar": "public timings of whole networks on GeForce cards",
    "hopper": "timings of the H100, whose architecture it has",
    "none": "timings of the H100, which has another architecture",
}


class Uncertainty(NamedTuple):
    """What an estimate rests on, and the half-widths that this adds to logarithmic intervals."""

    evidence: str
    convolution: float
    inference: float
    training: float


def evidence_for(target: GpuSpec, constants: Constants | None = None) -> str:
    """Return a word for the timings that an estimate of a GPU's steps rests on."""
    if target in shipped_specs() and target.gpu in (constants or shipped_constants())["gpus"]:
        return "public"
    if scaling.GDDR in scaling.groups_of(target.capability):
        return "similar"
    return "hopper" if target.capability[0] == 9 else "none"


def uncertainty(source: GpuSpec, target: GpuSpec, constants: Constants) -> Uncertainty:
    """Return how far a time may be off because it is scaled from one GPU to another."""
    errors, further = constants["errors"], [_UNCHECKED_ERROR] * bool(target.assumed_rates)
    timed = [spec for spec in shipped_specs() if spec.gpu in constants["gpus"]]
    evidence = evidence_for(target, constants)
    if target.capability == source.capability:
        like, (layer, *steps) = [source], [_SAME_ARCHITECTURE_ERROR] * 3
    else:
        like = {"public": [target], "similar": timed}.get(evidence, [source])
        layer = errors["convolution"]
        steps = [
            errors["same_gpu" if evidence == "public" and target.gpu in gpus else "other_gpu"][i]
            for i, gpus in enumerate((constants["gpus"], constants["training_gpus"]))
        ]
        further += [_UNCHECKED_ERROR] * all(x.capability != target.capability for x in timed)
    share = scaling.sustained_share(target, "fp16")
    costs = (abs(math.log(share / scaling.sustained_share(spec, "fp16"))) for spec in like)
    further.append(_POWER_DOUBT * min(costs, default=0))
    return Uncertainty(
        _EVIDENCE[evidence], *(math.hypot(error, *further) for error in (layer, *steps))
    )


def reference_spec(name: str) -> GpuSpec | None:
    """Return a measured GPU's specifications. A user's entry for it must not move other GPUs."""
    return find_spec(name, shipped_specs()) or find_spec(name)


def _peaks(metadata: Mapping[str, Any], spec: GpuSpec | None) -> dict[str, Any]:
    """Return the source GPU's published rates, or its measured ones if it has no specifications."""
    if spec is None:
        return {key: metadata["machine"][key] for key in ("flops_per_us", "bytes_per_us")}
    return {"flops_per_us": spec.flops_per_us(), "bytes_per_us": spec.bytes_per_us}


def from_spec(
    base: StoredModel, target: GpuSpec | None, constants: Constants | None = None
) -> StoredModel:
    """Return the base model with a transfer to the target GPU, by default with shipped constants.

    If either GPU's rates are unknown, the times stay as they are. A GPU of the base's architecture
    keeps its engines.
    """
    source = reference_spec(base.metadata["device_name"])
    metadata = {
        **base.metadata,
        "format": FORMAT,
        "basis": "spec",
        "trained_on": {
            "problems": 0,
            "measurements": 0,
            "base": {key: base.metadata[key] for key in ("gpu", "cudnn_version")},
        },
    }
    if target:
        metadata |= {
            "gpu": target.gpu,
            "device_name": target.device_name,
            "capability": target.capability,
            "memory_bytes": int(target.memory_gib * 2**30),
        }
    metadata["transfer"] = {
        "peaks": _peaks(base.metadata, source),
        "scale": Scale(dict.fromkeys(DTYPES, 1), 1, 1, 1)._asdict(),
        "dtypes": DTYPES if tuple(metadata["capability"]) >= (8, 0) else ("fp32", "fp16"),
        "wide_interval": WIDE_INTERVAL,
        "best_only": False,
        "engines": False,
        "familiar": [],
        "seen": [],
        "interval": (0, 0),
    }
    if source and target:
        constants = constants or shipped_constants()
        error = uncertainty(source, target, constants).convolution
        metadata["format"] = SCALED_FORMAT
        metadata["transfer"] |= {
            "scaling": Scaling.between(source, target, constants).to_json(),
            "wide_interval": (math.exp(-error), math.exp(error)),
            "engines": source.capability == target.capability,
        }
    return StoredModel(metadata, base.arrays)
