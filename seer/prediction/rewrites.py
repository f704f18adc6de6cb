"""Predict a rewrite's time from its parts, and judge whether it is allowed and worth trying.

`seer predict`, `seer advise` and `seer.torch` all ask here. No model learns from times of
rewrites. An inner problem has the time of the model's best precompiled engine, and its other steps
have the rates below, which are medians of the H100's operators in data/h100, for each SM.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from seer.core.candidates import RewriteName
from seer.core.problem import Conv, element_bytes, element_counts, tensor_bytes
from seer.prediction.estimates import Estimate, RankedEstimates
from seer.prediction.features import PeakRates
from seer.prediction.gains import MARGIN_SHARE, MIN_GAIN_US, gain_after_margin_us
from seer.prediction.model import Model
from seer.prediction.ranking import Constraints, estimate_candidates
from seer.rewrites import direct, fft
from seer.rewrites.catalog import programs_for
from seer.rewrites.programs import CUDNN, CUDNN_WITH_BIAS, FFT, NATIVE, Copy, Program, Zero

_WORDS_PER_US, _TRANSPOSED_WORDS_PER_US = 2.6e3, 1e3
"""The pace of PyTorch's strided kernels, which does not depend on the size of an element."""
_SECTOR_BYTES, _CACHE_LINE_BYTES = 32, 128
_NATIVE_RATES = {"fwd": (1.1e3, 16e3), "dgrad": (0.8e3, 11e3), "wgrad": (2.1e3, 4.5e3)}
"""The outputs and the multiply-adds of PyTorch's depthwise kernels. Their two times add up."""
_DIRECT_PRODUCTS_PER_US, _DIRECT_BANDWIDTH_SHARE = 90e3, 0.85
"""The multiply-adds per SM of seer's depthwise kernels, and their share of the bandwidth."""
_FFT_PASSES, _FFT_PASSES_PER_AXIS = 6, 3
"""How often a spectrum's bytes are moved: to pad, convert and multiply it, and to transform it."""
_STEP_ERROR = 1.7
"""The factor by which the time of anything but an engine may be off."""

_STEP_HOST_US = 6.0
_PYTHON_HOST_US = {NATIVE: 100.0, FFT: 300.0}
"""The host time of one call of these methods, which the extension leaves to Python."""
_MIN_GAIN_SHARE = 0.05
"""A rewrite is not timed for less than this share of a pass's time."""
_NO_ENGINE = Estimate(0, 0, 0, "", None, 0, True, 0, 1)


class Incumbent(NamedTuple):
    """A problem, whose dtype is resolved, and the best way to run it without a rewrite."""

    problem: Conv
    time_us: float = math.inf
    with_bias: bool = False
    """Whether a bias is added, which `time_us` then includes."""
    engine_us: float = math.inf
    """With a bias, the time of the best engine without it, which a fused one should match."""


class RewriteEstimate(NamedTuple):
    """The prediction for one program."""

    program: Program
    estimate: Estimate
    """The whole program's, on the first of `engines`. Its `launches` are that engine's alone."""
    engines: Sequence[Estimate]
    """The best engines for the inner problem."""

    @property
    def cost_us(self) -> float:
        return self.estimate.time_us + host_us(self.program)


def host_us(program: Program) -> float:
    """Return the time that a program takes the host beyond one call of an engine."""
    launches = len(direct.schedule(program.inner).launches if program.is_direct else program.steps)
    return _STEP_HOST_US * (launches - 1) + program.calls * _PYTHON_HOST_US.get(program.method, 0)


def _strided_us(rates: PeakRates, words: float, size_bytes: float, pace: float) -> float:
    return rates.latency_us + max(words / pace / rates.sm_count, size_bytes / rates.bytes_per_us)


def bias_us(problem: Conv, rates: PeakRates) -> float:
    """Return the time in which PyTorch adds a bias to a layer's output."""
    outputs = element_counts(problem)[2]
    return _strided_us(rates, outputs, 2 * outputs * element_bytes(problem), _WORDS_PER_US)


def _copy_us(step: Copy, itemsize: int, rates: PeakRates) -> float:
    """Return a copy's time. Threads follow the target's order, wherever the source lies."""
    size, source = step.target.elements * itemsize, step.source
    is_scattered = source.strides[-1] * itemsize >= _SECTOR_BYTES
    is_transposition = is_scattered and source.sizes[-1] * itemsize >= _CACHE_LINE_BYTES // 4
    pace = _TRANSPOSED_WORDS_PER_US if is_transposition else _WORDS_PER_US
    return _strided_us(rates, size / step.word_bytes, 2 * size, pace)


def _native_us(conv: Conv, rates: PeakRates) -> float:
    outputs, products = _NATIVE_RATES[conv.pass_]
    work_us = element_counts(conv)[2] / outputs + conv.flops / 2 / products
    return rates.latency_us + work_us / rates.sm_count


def native_floor_us(conv: Conv, rates: PeakRates) -> float:
    """Return the least time of PyTorch's depthwise kernel, however large the filter is."""
    return conv.flops / 2 / _NATIVE_RATES["fwd"][1] / rates.sm_count / _STEP_ERROR


def direct_us(conv: Conv, rates: PeakRates) -> float:
    """Return the time of seer's depthwise kernels, whose arithmetic hides much of their loads."""
    schedule = direct.schedule(conv)
    size_bytes = tensor_bytes(conv) + 2 * schedule.workspace_bytes
    return len(schedule.launches) * rates.latency_us + math.hypot(
        schedule.products / _DIRECT_PRODUCTS_PER_US / rates.sm_count,
        size_bytes / _DIRECT_BANDWIDTH_SHARE / rates.bytes_per_us,
    )


def _method_us(program: Program, rates: PeakRates) -> float:
    """Return the time of one call of a depthwise kernel, or of the FFTs."""
    inner = program.inner
    if program.is_direct:
        return direct_us(inner, rates)
    if program.method == NATIVE:
        return _native_us(inner, rates)
    axes = sum(size > 1 for size in fft.transform_size(inner))
    x_bytes, *_ = spectra = fft.spectra_bytes(inner)
    passes = _FFT_PASSES + _FFT_PASSES_PER_AXIS * axes
    flops = x_bytes * inner.k // inner.groups  # A complex multiply-add has 8, for 8 bytes.
    return (
        passes * (rates.latency_us + sum(spectra) / rates.bytes_per_us)
        + flops / rates.flops_per_us["fp32"]
    )


def _steps_us(program: Program, with_bias: bool, rates: PeakRates) -> float:
    """Return the time of all that a program does outside an engine."""
    itemsize, time_us = element_bytes(program.problem), 0.0
    for step in program.steps:
        if isinstance(step, Copy):
            time_us += _copy_us(step, itemsize, rates)
        elif isinstance(step, Zero):
            time_us += _strided_us(rates, 0, step.target.elements * itemsize, _WORDS_PER_US)
        elif not program.uses_engine:
            time_us += _method_us(program, rates)
    if with_bias and not program.adds_bias:
        time_us += bias_us(program.problem, rates)
    return time_us


def is_allowed(program: Program, workspace: float | None, deterministic: bool) -> bool:
    """Return whether a program's own steps meet the constraints. Its engine must meet them too."""
    # PyTorch promises no reproducible matmul unless the user has set cuBLAS up for it.
    if deterministic and program.method == FFT and not fft.is_elementwise(program.inner):
        return False
    return workspace is None or program.workspace_bytes <= workspace


def _may_win(incumbent: Incumbent, cost_us: float) -> bool:
    if incumbent.time_us == math.inf:
        return True
    return incumbent.time_us - cost_us > max(MIN_GAIN_US, _MIN_GAIN_SHARE * incumbent.time_us)


def is_sure_gain(rival: Estimate, rewrite: RewriteEstimate) -> bool:
    """Return whether a rewrite beats a candidate by the margin for errors and by its host time."""
    return gain_after_margin_us(rival, rewrite.estimate) - host_us(rewrite.program) > MIN_GAIN_US


def _combined(program: Program, steps_us: float, engine: Estimate, is_outside: bool) -> Estimate:
    return engine._replace(
        time_us=program.calls * engine.time_us + steps_us,
        low_us=program.calls * engine.low_us + steps_us / _STEP_ERROR,
        high_us=program.calls * engine.high_us + steps_us * _STEP_ERROR,
        candidate=str(RewriteName(program.name, engine.candidate)),
        workspace_bytes=program.workspace_bytes + engine.workspace_bytes,
        deterministic=engine.deterministic and is_allowed(program, None, deterministic=True),
        unfamiliar=engine.unfamiliar or is_outside,
    )


def _estimate(
    incumbent: Incumbent,
    program: Program,
    steps_us: float,
    ranking: RankedEstimates | None,
    constraints: Constraints,
) -> RewriteEstimate | None:
    """Return a program's estimate, or None if no engine of its inner problem is allowed."""
    if ranking is None:
        time_us = incumbent.engine_us if program.method == CUDNN_WITH_BIAS else 0
        inner = _NO_ENGINE._replace(time_us=time_us, low_us=time_us, high_us=time_us)
        return RewriteEstimate(program, _combined(program, steps_us, inner, False), ())
    allowed = [
        (whole, engine)
        for engine in ranking.estimates
        if not engine.compiled  # Compiling takes longer than timing ten problems.
        and constraints.met_by(whole := _combined(program, steps_us, engine, ranking.extrapolated))
    ]
    return RewriteEstimate(program, allowed[0][0], [e for _, e in allowed]) if allowed else None


def estimate_rewrites(
    model: Model, incumbents: Sequence[Incumbent], constraints: Constraints
) -> list[list[RewriteEstimate]]:
    """Return, for each problem, the allowed programs that may beat its incumbent, best first.

    Ranking engines is slow, so a roofline rules programs out first.
    """
    rates, kept = model.peak_rates, []
    for i, incumbent in enumerate(incumbents):
        problem, with_bias = incumbent.problem, incumbent.with_bias
        floor_us = rates.roofline_us(problem.dtype, 0, tensor_bytes(problem))
        for program in (
            programs_for(problem, with_bias).values() if _may_win(incumbent, floor_us) else ()
        ):
            inner, steps_us = program.inner, _steps_us(program, with_bias, rates)
            inner_us = rates.roofline_us(inner.dtype, inner.flops, tensor_bytes(inner))
            least_us = steps_us / _STEP_ERROR**MARGIN_SHARE + host_us(program)
            least_us += program.calls * inner_us * (program.method == CUDNN)
            if _may_win(incumbent, least_us) and is_allowed(
                program, constraints.workspace, constraints.deterministic
            ):
                kept.append((i, program, steps_us))
    inners = list({program.inner: None for _, program, _ in kept if program.method == CUDNN})
    query = replace(constraints, level="engine", top=None)
    ranked = estimate_candidates(model, query, inners, [()] * len(inners)) if inners else []
    rankings = dict(zip(inners, ranked, strict=True))
    results: list[list[RewriteEstimate]] = [[] for _ in incumbents]
    for i, program, steps_us in kept:
        ranking = rankings[program.inner] if program.method == CUDNN else None
        if found := _estimate(incumbents[i], program, steps_us, ranking, constraints):
            doubt_us = MARGIN_SHARE * (found.estimate.time_us - found.estimate.low_us)
            if _may_win(incumbents[i], found.cost_us - doubt_us):
                results[i].append(found)
    return [sorted(found, key=lambda item: item.cost_us) for found in results]
