"""Scale times from a measured GPU to another one, by their specifications.

A kernel waits for DRAM, for its arithmetic units and for all else that its SMs do. These three
overlap, so its time is the root of the sum of their squares. Its bytes and FLOPs account for some
of a measured time, and the rest is divided among the three by the kernel's *traits*, such as being
a depthwise convolution. Each part then follows its own rate, times a factor for the architecture.

The division and the factors never depend on a GPU's rates, so a higher rate never gives a longer
time. benchmarks/other_cards.py fits them to public timings.
"""

import functools
import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from seer.core.problem import DTYPES
from seer.prediction.features import COLUMN
from seer.prediction.geometry import FloatArray
from seer.prediction.registry import ESTIMATES
from seer.prediction.specs import GpuSpec

CONSTANTS = ESTIMATES / "scaling.json"
DIVISION = "division"
"""The name of the weights that divide the rest of a time. The others are factors' logarithms."""
GDDR, NARROW_SM = "gddr", "narrow_sm"
"""The architectures whose memory is slow for their SMs, and those with 64 fp32 lanes in an SM."""

Constants = Mapping[str, Any]
Traits = Mapping[str, NDArray[Any]]
"""Each trait's value for some kernels. Most are true or false."""

_TENSOR_TFLOPS_PER_W, _TFLOPS_PER_W = 0.68, 0.25
"""Beyond about this peak rate for each watt, the power limit sets the clock. The first makes the
H100 sustain the 66% of its tensor cores' peak that it was measured to. The second is assumed."""
_GEMM_SHARE = 0.65
"""The share of the fp32 peak that the H100's best kernels reach."""
_BANDWIDTH_SHARE, _BEST_SHARE = 0.93, 0.96
"""The share of its bandwidth that a streaming kernel reaches, and that no factor takes it past."""
_USUAL_CLOCK_MHZ = 1800
_L2_SHARE = 0.8
"""Data of this share of the L2 cache's size comes half from the cache."""
_BLOCK_BYTES, _BLOCK_FLOPS = 32 << 10, 8e6
"""The work that keeps one SM busy. A small kernel gains nothing from further SMs."""
_DIVISION_PRIOR = (0.0, 0.0, 2.0)


@functools.cache
def shipped_constants() -> Constants:
    return json.loads(CONSTANTS.read_bytes())  # type: ignore[no-any-return]


def _has_narrow_sm(capability: Sequence[int]) -> bool:
    return tuple(capability) in ((6, 0), (7, 0), (7, 5), (8, 0))


def groups_of(capability: Sequence[int]) -> list[str]:
    """Return the names of the factors that apply to an architecture."""
    major, minor = capability
    has_hbm = major in (9, 10) or (minor == 0 and major < 9)
    return [f"{major}.{minor}", *[GDDR] * (not has_hbm), *[NARROW_SM] * _has_narrow_sm(capability)]


def _figure(spec: GpuSpec, name: str) -> float:
    """Return a figure or, where it is unknown, the highest of the most similar GPUs."""
    return float(getattr(spec, name) or max(getattr(other, name) for other in spec.similar(name)))


def sustained_share(spec: GpuSpec, dtype: str) -> float:
    """Return the share of a peak rate that the power limit leaves.

    Power grows about as the square of the clock, so a GPU that it limits runs at the root of it.
    """
    is_tensor = dtype in spec.tensor_core_dtypes
    # An operation in tf32 takes the energy of two in fp16.
    tflops = spec.flops_per_us()[dtype] / 1e6 * (2 if is_tensor and dtype == "tf32" else 1)
    load = (
        tflops / _figure(spec, "power_w") / (_TENSOR_TFLOPS_PER_W if is_tensor else _TFLOPS_PER_W)
    )
    return float((1 + load**2) ** -0.25)


class SustainedRates(NamedTuple):
    """What a GPU keeps up under load. The field names are keys in `model.json`."""

    flops_per_us: Sequence[float]
    """In the order of `DTYPES`."""
    bytes_per_us: float
    l2_bytes: float
    sm_count: float
    cycles_per_us: float
    """The clock cycles of all SMs together."""

    @classmethod
    def of(cls, spec: GpuSpec) -> Self:
        peaks = spec.flops_per_us()
        fp32 = peaks["fp32"] * sustained_share(spec, "fp32")
        tensor = {
            name: peaks[name] * sustained_share(spec, name) for name in spec.tensor_core_dtypes
        }
        flops_per_cycle = 128 if _has_narrow_sm(spec.capability) else 256
        return cls(
            [tensor.get(name, _GEMM_SHARE * fp32) for name in DTYPES],
            _BANDWIDTH_SHARE * spec.bytes_per_us,
            _figure(spec, "l2_mib") * 2**20,
            spec.sm_count or fp32 / flops_per_cycle / _USUAL_CLOCK_MHZ,
            fp32 / flops_per_cycle,
        )


class Kernels(NamedTuple):
    """Some calls on the measured GPU, with an element for each."""

    time_us: FloatArray
    """Without the launch."""
    bytes: FloatArray
    cold_share: FloatArray
    """The share of the bytes that is in no cache, whatever its size."""
    flops: FloatArray
    rate_dtypes: NDArray[np.intp]
    """The index in `DTYPES` of the dtype whose rate bounds the arithmetic."""
    traits: Traits


def squared_demands(
    kernels: Kernels, source: SustainedRates, target: SustainedRates
) -> tuple[FloatArray, FloatArray]:
    """Return the squared times on the target, as columns for memory, arithmetic and the SMs.

    The first result is for the bytes and FLOPs, and the second for all the rest in each column.
    """
    size = np.maximum(kernels.bytes, 1)
    blocks = np.maximum(np.maximum(size / _BLOCK_BYTES, kernels.flops / _BLOCK_FLOPS), 1)

    def costs(gpu: SustainedRates) -> tuple[FloatArray, ...]:
        missed = np.maximum(kernels.cold_share, 1 / (1 + (_L2_SHARE * gpu.l2_bytes / size) ** 3))
        per_flop = 1 / np.take(gpu.flops_per_us, kernels.rate_dtypes)
        per_cycle = np.maximum(gpu.sm_count / blocks, 1) / gpu.cycles_per_us
        return missed, size * missed / gpu.bytes_per_us, per_flop, per_cycle

    _, old_memory_us, old_per_flop, old_per_cycle = costs(source)
    missed, memory_us, per_flop, per_cycle = costs(target)
    explained = np.hypot(old_memory_us, kernels.flops * old_per_flop)
    # FFT and Winograd do less arithmetic than a direct convolution, and some inputs are skipped.
    share = np.minimum(kernels.time_us / np.maximum(explained, 1e-12), 1)
    rest_us = np.sqrt(np.maximum(kernels.time_us**2 - explained**2, 0))
    sm_ratio = per_cycle / old_per_cycle
    ratios = (
        missed * source.bytes_per_us / target.bytes_per_us + (1 - missed) * sm_ratio,
        np.where(kernels.flops > 0, per_flop / old_per_flop, sm_ratio),
        sm_ratio,
    )
    known = np.column_stack([memory_us, kernels.flops * per_flop, 0 * share]) * share[:, None]
    return known**2, (np.column_stack(ratios) * rest_us[:, None]) ** 2


def squared_parts(known: Any, rest: Any, division: Any, log_factors: Any, xp: Any) -> Any:
    """Return the three squared parts of each time. `xp` is NumPy or JAX."""
    odds = xp.exp(division + xp.asarray(_DIVISION_PRIOR))
    parts = (known + rest * odds / odds.sum(axis=1, keepdims=True)) * xp.exp(2 * log_factors)
    return xp.maximum(parts, known * xp.asarray([(_BANDWIDTH_SHARE / _BEST_SHARE) ** 2, 0, 0]))


class Scaling(NamedTuple):
    """The scaling from one GPU to another."""

    source: SustainedRates
    target: SustainedRates
    weights: Mapping[str, Sequence[float]]
    """For each trait, three weights of the division and then three of the factors."""

    @classmethod
    def between(cls, source: GpuSpec, target: GpuSpec, constants: Constants) -> Self:
        def factors(spec: GpuSpec, of_trait: Mapping[str, Any]) -> FloatArray:
            groups = groups_of(spec.capability)
            return np.sum([of_trait.get(name, (0, 0, 0)) for name in groups], axis=0, dtype=float)  # type: ignore[no-any-return]

        weights = {
            trait: [*row[DIVISION], *(factors(target, row) - factors(source, row)).tolist()]
            for trait, row in constants["weights"].items()
        }
        return cls(SustainedRates.of(source), SustainedRates.of(target), weights)

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        """Read what `to_json` gave, or raise KeyError, TypeError or ValueError."""
        rates = [SustainedRates(**stored[name]) for name in ("source", "target")]
        numbers = np.array([(*gpu.flops_per_us, *gpu[1:]) for gpu in rates], dtype=float)
        weights = np.array(list(stored["weights"].values()), dtype=float).reshape(-1, 6)
        if numbers.shape[1] != 8 or not ((numbers > 0) & (numbers < 1e15)).all():
            raise ValueError("its rates are not positive numbers")
        if len(weights) != len(stored["weights"]) or not (abs(weights) < 10).all():
            raise ValueError("its scaling is invalid")
        return cls(rates[0], rates[1], stored["weights"])

    def to_json(self) -> dict[str, Any]:
        rates = {"source": self.source._asdict(), "target": self.target._asdict()}
        return rates | {"weights": self.weights}

    def parts_us(self, kernels: Kernels) -> FloatArray:
        """Return the times on the target, in parts for memory, arithmetic and the SMs."""
        traits = np.column_stack(list(kernels.traits.values())).astype(float)
        sums = traits @ np.array([self.weights.get(name, [0] * 6) for name in kernels.traits])
        demands = squared_demands(kernels, self.source, self.target)
        squares = squared_parts(*demands, sums[:, :3], sums[:, 3:], np)
        return squares / np.sqrt(squares.sum(axis=1, keepdims=True) + 1e-18)  # type: ignore[no-any-return]


def convolution_traits(features: NDArray[Any]) -> Traits:
    """Return the traits of problems. The public timings of fp32 are of other GPUs than the rest."""

    def of(name: str) -> NDArray[Any]:
        return features[:, COLUMN[name]]

    dense, nchw, pointwise = of("groups") == 1, of("channels_last") == 0, of("pointwise") > 0
    depthwise = ~dense & (of("narrowest") == 1)
    grouped, stem = ~dense & ~depthwise, dense & (of("c") < 8)
    traits = {
        "any": 1,
        "convolution": 1,
        "convolution in nchw": nchw,
        "data gradient": of("pass") == 1,
        "weight gradient": of("pass") == 2,
        "strided convolution": of("stride") > 1,
        "pointwise": pointwise,
        "pointwise in nchw": pointwise & nchw,
        "first layer": stem,
        "unaligned channels": dense & ~stem & (of("alignment_bytes") < 16),
        "padding of channels": (dense & ~stem) * np.log(of("c_fill") * of("k_fill")).clip(0, 1),
        "grouped": grouped,
        "grouped in nchw": grouped & nchw,
        "width of groups": grouped * np.log(of("narrowest").clip(2, 64) / 16),
        "depthwise in cuDNN": depthwise,
        "depthwise in cuDNN and nchw": depthwise & nchw,
        "filter of depthwise in cuDNN": depthwise * np.log(of("taps").clip(3, 81) / 9),
    }
    fp32 = of("precision") == 0
    return {name: ~fp32 * values for name, values in traits.items()} | {"fp32 convolution": fp32}
