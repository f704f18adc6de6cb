"""Add up a step's predicted time by layer and by kind, with its wall time and its memory."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from seer.core.problem import Conv
from seer.core.units import format_bytes
from seer.network import optimizing, picking, wall_time
from seer.network.memory import Memory, MemoryUse, memory_use, usable_bytes
from seer.network.operators.kinds import kind_of
from seer.network.operators.lowering import DEPTHWISE, FUSED, OPTIMIZER_TRAFFIC
from seer.network.optimizing import OptimizedStep
from seer.network.picking import WorkspaceLimits
from seer.network.step_ops import Missing, Recording, StepOp
from seer.network.step_predictor import OpEstimate, StepPredictor
from seer.network.workloads import Trace

_SLOW_ENGINE_SHARE = 0.1
"""A slow engine that cuDNN may pick is warned of if it would add this share to the step."""
_ROOFLINE_SHARE = 0.002
"""Operators without a model are always listed, and warned of if they have this share of a step."""
_NATIVE_KERNEL = "pytorch"


@dataclass
class LayerRow:
    """The calls of one operator in one module, in one direction."""

    layer: str
    kind: str
    operator: str
    direction: str
    calls: int = 0
    time_us: float = 0
    time_us_with_seer: float = 0
    modelled: bool = True
    """False if the time is only a roofline."""
    problem: Conv | None = None
    default: str | None = None
    """The engine that cuDNN most likely picks, or `pytorch` for a kernel of PyTorch's own."""
    pick: str | None = None
    workspace_bytes: int | None = None
    """The workspace of the pick, or else of the default engine."""
    recorded_us: float | None = None
    """In a recorded step, its time. The parts of a convolution share that as they are predicted."""


@dataclass
class Total:
    """The summed time of the rows that share a layer, a kind or an operator."""

    name: str
    calls: int = 0
    forward_us: float = 0
    backward_us: float = 0
    time_us: float = 0
    share: float = 0
    recorded_us: float | None = None


@dataclass
class Report:
    """The prediction of one step on one GPU."""

    network: str
    gpu: str
    basis: str
    """What the convolution model rests on, such as measurements or only the GPU's specification."""
    operators_from: str
    """The GPU on which the other operators were measured."""
    batch: int
    device_us: float
    conv_us: float
    device_us_with_seer: float
    forward_us: float
    backward_us: float
    samples_per_s: float
    peak_bytes: int
    host_us: float
    """The time that Python and PyTorch need to enqueue the step."""
    host_bound: bool
    kinds: list[Total] = field(repr=False)
    unmodelled: list[Total] = field(repr=False)
    layers: list[LayerRow] = field(repr=False)
    warnings: list[str]
    step_us: float = 0
    """The wall time of a step in a steady loop, with any waiting for the host."""
    low_us: float = 0
    high_us: float = 0
    step_us_with_seer: float = 0
    memory: Memory | None = None
    fits: bool | None = None
    """It is None if the GPU's memory is unknown, or if only the traced part is known to fit."""
    includes: list[str] = field(default_factory=list)
    missing: Missing | None = None
    recording: Recording | None = None
    rank: int | None = None
    """Its place in a ranking of GPUs, if it is in one and may fit."""
    price_per_hour: float | None = None
    cost_per_million: float | None = None
    """What a million samples cost at that price, by the wall time."""
    channels_last: int = 0
    """How many calls of convolutions `optimize` is expected to move to channels-last."""

    @property
    def samples(self) -> int:
        """The samples in one step, with all its accumulated batches."""
        return max(self.batch, round(self.samples_per_s * self.device_us / 1e6), 1)

    def per_second(self, time_us: float) -> float:
        """Return the throughput in samples, if a step takes this long."""
        return 1e6 * self.samples / (time_us or self.device_us)


def _layer_rows(
    ops: Sequence[StepOp], estimates: Sequence[OpEstimate], with_seer: OptimizedStep
) -> list[LayerRow]:
    picks, with_seer_us = with_seer.picks_by_origin(), with_seer.times_by_origin()
    rows: dict[Any, LayerRow] = {}
    calls_us: dict[object, float] = defaultdict(float)
    for op, estimate in zip(ops, estimates, strict=True):
        calls_us[op.recorded] += estimate.time_us
    for i, (op, estimate) in enumerate(zip(ops, estimates, strict=True)):
        device_op, pick = op.device_op, picks.get(i)
        names = op.layer, kind_of(device_op), device_op.call.name
        direction = "backward" if op.backward else "forward"
        key = (*names, direction, device_op.conv, pick and pick.candidate)
        if (row := rows.get(key)) is None:
            row = rows[key] = LayerRow(
                *names, direction, modelled=estimate.modelled, problem=device_op.conv
            )
            if default := estimate.default:
                row.default = default.estimate.candidate if default.probability else None
                row.workspace_bytes = default.estimate.workspace_bytes
            elif device_op.call.name.startswith(DEPTHWISE):
                row.default = _NATIVE_KERNEL
            if pick:
                row.pick, row.workspace_bytes = pick.candidate, pick.workspace_bytes
        if op.recorded:
            part_us = op.recorded[1] * estimate.time_us / calls_us[op.recorded]
            row.recorded_us = round((row.recorded_us or 0) + part_us, 2)
        row.calls += op.calls
        row.time_us += op.calls * estimate.time_us
        row.time_us_with_seer += op.calls * with_seer_us[i]
    for row in rows.values():
        row.time_us, row.time_us_with_seer = round(row.time_us, 2), round(row.time_us_with_seer, 2)
    return list(rows.values())


def totals(layers: Sequence[LayerRow], by: str, step_us: float) -> list[Total]:
    """Sum the rows by their field `by`, and return the totals, the slowest first."""
    totals_by_name: dict[str, Total] = {}
    for layer in layers:
        total = totals_by_name.setdefault(name := getattr(layer, by), Total(name))
        total.calls += layer.calls
        if layer.recorded_us is not None:
            total.recorded_us = round((total.recorded_us or 0) + layer.recorded_us, 2)
        total.forward_us += layer.time_us * (layer.direction == "forward")
        total.backward_us += layer.time_us * (layer.direction == "backward")
    for total in totals_by_name.values():
        total.forward_us = round(total.forward_us, 2)
        total.backward_us = round(total.backward_us, 2)
        total.time_us = round(total.forward_us + total.backward_us, 2)
        total.share = round(total.time_us / step_us, 4)
    return sorted(totals_by_name.values(), key=lambda total: -total.time_us)


def _slow_engine(ops: Sequence[StepOp], estimates: Sequence[OpEstimate]) -> tuple[str, float]:
    """Name the slower engine that would cost most if cuDNN picked it, and return that cost."""
    extra_us: dict[Conv | None, float] = defaultdict(float)
    names = {}
    for op, estimate in zip(ops, estimates, strict=True):
        if estimate.default and (slowest := estimate.default.slowest):
            slow_us = slowest.time_us * estimate.in_step_factor
            extra_us[op.conv] += op.calls * (slow_us - estimate.time_us)
            names[op.conv] = f"{slowest.candidate} for {op.layer} ({op.device_op.role})"
    worst = max(extra_us, key=extra_us.__getitem__, default=None)
    return ("", 0) if worst is None else (names[worst], extra_us[worst])


def _warnings(
    report: Report, predictor: StepPredictor, ops: Sequence[StepOp], estimates: Sequence[OpEstimate]
) -> list[str]:
    warnings = predictor.caveats()
    if report.host_bound:
        remedy = (
            " or CUDA graphs" if "compiled" in report.includes else ", CUDA graphs or torch.compile"
        )
        warnings.append(
            f"the host will bound this step: it needs about {report.host_us / 1e3:.3g} ms to "
            f"launch {report.device_us / 1e3:.3g} ms of kernels, so faster kernels gain nothing. "
            f"Use a larger batch{remedy}"
        )
    if share := sum(total.share for total in report.unmodelled if total.name == FUSED):
        warnings.append(
            f"{share:.0%} of the time is in kernels that torch.compile generates, which are "
            "estimated from the bytes that they move"
        )
    # An optimizer that is not fused is listed as unmodelled too, but its roofline is close.
    unknown = [item for item in report.unmodelled if item.name not in (FUSED, *OPTIMIZER_TRAFFIC)]
    if (share := sum(total.share for total in unknown)) >= _ROOFLINE_SHARE:
        names = ", ".join(total.name for total in unknown[:6])
        warnings.append(
            f"{share:.1%} of the time is only a roofline, which is usually too low, for operators "
            f"without a model: {names}{', ...' * (len(unknown) > 6)}"
        )
    extrapolated_us = sum(
        op.calls * estimate.time_us
        for op, estimate in zip(ops, estimates, strict=True)
        if estimate.default and estimate.default.extrapolated
    )
    if extrapolated_us > 0.01 * report.device_us:
        warnings.append(
            f"{extrapolated_us / report.device_us:.0%} of the time is in convolutions outside the "
            "range that the model has seen"
        )
    if report.recording and report.channels_last:
        warnings.append(
            "the time with seer counts channels-last layouts. A trace does not show whether a "
            "hook or a side effect keeps seer.torch.optimize from those: give the network to check"
        )
    engine, extra_us = _slow_engine(ops, estimates)
    if extra_us >= _SLOW_ENGINE_SHARE * report.device_us:
        warnings.append(
            f"cuDNN may well pick the slow engine {engine}, which would make the step "
            f"{(report.device_us + extra_us) / 1e3:.3g} ms; seer.torch.optimize can avoid it"
        )
    return warnings


def _memory_warnings(use: MemoryUse, predictor: StepPredictor) -> list[str]:
    if use.fallbacks:
        return [
            f"there is no room for the workspace in {len(use.fallbacks)} of the convolutions' "
            "passes, so seer times engines that need little. A smaller batch may well be quicker"
        ]
    if use.fits or not predictor.spec:
        return []
    usable = usable_bytes(predictor) or 0
    needed, peak = use.needed_bytes, use.memory.peak
    text = (
        f"the step needs about {format_bytes(max(needed, peak))}, and the {predictor.gpu} has "
        f"{predictor.spec.memory_gib:g} GiB, of which a step can count on {format_bytes(usable)}"
    )
    if peak <= usable:
        text += (
            f". Its peak is only {format_bytes(peak)}, but the allocator cannot reuse the rest, so "
            "it may fit with PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True"
        )
    return [text]


def predict_step(trace: Trace, predictor: StepPredictor, limits: WorkspaceLimits) -> Report:
    """Predict a traced step on one GPU, with PyTorch's defaults and after `optimize`."""
    ops = trace.ops
    estimates = predictor.estimate(ops)
    use = None if trace.traced.recording else memory_use(trace, predictor)
    default = optimizing.on_engines(predictor, ops, use.fallbacks if use else {})
    if limits != WorkspaceLimits():
        picks = picking.picks_within_limits(predictor, ops, estimates, limits)
        with_seer = optimizing.on_engines(predictor, ops, picks)
    elif default.engines:  # `optimize` has no memory to time anything in.
        with_seer = default._replace(engines={})
    else:
        with_seer = optimizing.optimized(predictor, trace)
    estimates = picking.with_defaults(estimates, default.engines)
    layers = _layer_rows(ops, estimates, with_seer)

    def sum_of(field: str, only: str = "", value: str = "") -> float:
        kept = (layer for layer in layers if not only or getattr(layer, only) == value)
        return round(float(sum(getattr(layer, field) for layer in kept)), 2)

    host_us = default.host_us
    device_us, enqueue_us = sum_of("time_us"), round(sum(host_us), 2)
    shared_error = predictor.shared_error(any(op.backward for op in ops))
    low_us, high_us = wall_time.wall_range_us(ops, host_us, estimates, shared_error)
    high_us = max(high_us, device_us + _slow_engine(ops, estimates)[1])
    memory, fits = use[:2] if use else (None, None)
    report = Report(
        network=trace.name,
        gpu=predictor.gpu,
        basis=predictor.model.basis,
        operators_from=predictor.operators_from,
        batch=trace.batch,
        device_us=device_us,
        conv_us=sum_of("time_us", "kind", "convolution"),
        device_us_with_seer=sum_of("time_us_with_seer"),
        forward_us=sum_of("time_us", "direction", "forward"),
        backward_us=sum_of("time_us", "direction", "backward"),
        samples_per_s=round(1e6 * trace.batch * trace.step.accumulate / device_us, 2),
        peak_bytes=memory.peak if memory else 0,
        host_us=enqueue_us,
        host_bound=enqueue_us > device_us,
        kinds=totals(layers, "kind", device_us),
        unmodelled=totals([row for row in layers if not row.modelled], "operator", device_us),
        layers=layers,
        warnings=[],
        step_us=round(default.wall_us, 2),
        low_us=round(low_us, 2),
        high_us=round(high_us, 2),
        step_us_with_seer=round(with_seer.wall_us, 2),
        channels_last=with_seer.moved,
        memory=memory,
        fits=None if fits and trace.traced.missing else fits,
        includes=list(trace.traced.includes),
        missing=trace.traced.missing,
        recording=trace.traced.recording,
    )
    report.warnings = [
        *trace.warnings,
        *_warnings(report, predictor, ops, estimates),
        *(_memory_warnings(use, predictor) if use else ()),
    ]
    return report
