"""Rank changes to a workload by the time that each is predicted to save on its own."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

from seer.core.candidates import level_of, parse_rewrite
from seer.core.errors import InputError
from seer.core.problem import Conv, element_counts
from seer.network import formulations, optimizing, picking, rewriting, wall_time
from seer.network.memory import memory_use
from seer.network.operators.default_engines import cudnn_problem
from seer.network.operators.lowering import DeviceOp
from seer.network.step_ops import StepOp
from seer.network.step_predictor import StepPredictor
from seer.network.wall_time import SYSTEMATIC_ERROR, Z_90
from seer.network.what_if import MIN_SAVING_SHARE, WhatIf, what_ifs_for
from seer.network.workloads import ConvCalls, Trace, Workload
from seer.prediction.estimates import Estimate
from seer.prediction.gains import MARGIN_SHARE, margin_us
from seer.prediction.ranking import Constraints, estimate_candidates
from seer.rewrites.catalog import REWRITES
from seer.rewrites.split import MAX_ELEMENTS

_TRIED = {
    "engine": "other engines",
    "rewrite": "rewrites",
    "optimize": "the layouts of seer.torch",
    "taps": "smaller filters",
    "phases": "dilation as phases",
    "layout": "the other layout",
    "precision": "lower precision",
    "input_channels": "padding the input's channels",
    "channels": "padding channels",
    "features": "padding the widths of linear layers",
    "group_width": "other group widths",
    "batch": "nearby batch sizes",
    "size": "nearby input sizes",
}
_TOO_FULL = "ask for advice at a smaller batch: the GPU is too full for cuDNN's workspaces"


@dataclass(frozen=True)
class Advice:
    """One suggested change, with its predicted saving."""

    kind: str
    """`optimize`, `engine`, `rewrite`, `taps`, `phases`, `layout`, `precision`,
    `input_channels`, `channels`, `features`, `group_width`, `batch`, `size`, or `split` or
    `memory`, which have no saving."""
    value: str
    saving_us: float
    """For another batch or a smaller size, the saving on the same number of samples or pixels."""
    share: float
    """The saving as a fraction of the step's wall time, or of the convolutions' if that is all."""
    noise_us: float
    """How far the saving may be off."""
    changes: str
    """What else changes: `nothing` but the summation order, `numerics`, or the `architecture`."""
    message: str


class Suggestions(list[Advice]):
    """A list of advice, which also says what was tried."""

    tried: Sequence[str] = ()
    expected_us: float | None = None
    """For a list of convolutions, their predicted time as PyTorch runs them."""


class _OpTotal(NamedTuple):
    """The time of all calls of one device operation."""

    time_us: float = 0
    relative_error: float = 0


class _ScoredWhatIf(NamedTuple):
    what_if: WhatIf
    saving_us: float
    noise_us: float
    step_us: float | None = None
    """The wall time after it, where that does not follow from the what-if's operations."""


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def _with_logged_candidates(predictor: StepPredictor, ops: Sequence[StepOp]) -> list[StepOp]:
    """Give each call whose candidate is known that candidate's time, in place of the default's."""
    model, ops = predictor.model, list(ops)
    logged = {
        i: (cudnn_problem(op.conv, model), op.ran)
        for i, op in enumerate(ops)
        if op.conv and op.ran and op.measured_us is None
        if model.engines or level_of(op.ran) == "algo"
    }
    if not logged:
        return ops
    convs, names = [conv for conv, _ in logged.values()], [[name] for _, name in logged.values()]
    estimates = predictor.estimate([ops[i] for i in logged])
    rankings = estimate_candidates(model, Constraints(), convs, names)
    for i, estimate, ranking in zip(logged, estimates, rankings, strict=True):
        candidates = (*ranking.estimates, *ranking.barred)
        if ran := next((item for item in candidates if item.candidate == ops[i].ran), None):
            ops[i] = ops[i]._replace(measured_us=ran.time_us * estimate.in_step_factor)
    return ops


def _op_totals(
    predictor: StepPredictor, what_if: WhatIf, corrections: Sequence[float]
) -> dict[DeviceOp, _OpTotal]:
    """Add up a what-if's time by device operation. `corrections` has a factor for each, or none."""
    times_us: dict[DeviceOp, float] = defaultdict(float)
    errors = {}
    scales = what_if.time_scales or {}
    estimates = predictor.estimate(what_if.ops)
    for i, (op, estimate) in enumerate(zip(what_if.ops, estimates, strict=True)):
        correction, scale = corrections[i] if corrections else 1, scales.get(op.device_op, 1)
        times_us[op.device_op] += op.calls * estimate.time_us * correction * scale
        errors[op.device_op] = estimate.relative_error
    return {
        device_op: _OpTotal(time_us / what_if.relative_work, errors[device_op])
        for device_op, time_us in times_us.items()
    }


def _saving_and_noise(
    before: dict[DeviceOp, _OpTotal], after: dict[DeviceOp, _OpTotal]
) -> tuple[float, float]:
    """Return a saving and how far it may be off. The errors of unchanged operations cancel."""
    removed_us, added_us, variance = 0.0, 0.0, 0.0
    for device_op in before | after:
        old, new = before.get(device_op, _OpTotal()), after.get(device_op, _OpTotal())
        saving_us = old.time_us - new.time_us
        removed_us, added_us = removed_us + max(0, saving_us), added_us + max(0, -saving_us)
        variance += (max(old.relative_error, new.relative_error) * saving_us) ** 2
    noise_us = Z_90 * math.sqrt(variance) + SYSTEMATIC_ERROR * max(removed_us, added_us)
    return removed_us - added_us, noise_us


def _step_us(predictor: StepPredictor, what_if: WhatIf) -> float:
    """Return the wall time of a changed step, for as much work as the unchanged one does."""
    ops, scales = what_if.ops, what_if.time_scales or {}
    times_us = [
        op.calls * estimate.time_us * scales.get(op.device_op, 1)
        for op, estimate in zip(ops, predictor.estimate(ops), strict=True)
    ]
    host_us = wall_time.host_times_us(ops, predictor)
    return wall_time.wall_us(ops, host_us, times_us) / what_if.relative_work


def _other_engines(
    predictor: StepPredictor, ops: Sequence[StepOp], picks: Mapping[int, Estimate], in_torch: bool
) -> _ScoredWhatIf | None:
    """Score running the convolutions on seer's picks: through `seer.torch`, or as bare plans."""
    estimates = predictor.estimate(ops)
    if not picks:
        return None
    saving_us, scales = 0.0, {}
    margins_us: dict[Conv | None, float] = defaultdict(float)
    for i, pick in picks.items():
        default = picking.default_estimate(ops[i], estimates[i])
        factor = ops[i].calls * estimates[i].in_step_factor
        saving_us += factor * (default.time_us - pick.time_us)
        scales[ops[i].device_op] = pick.time_us / default.time_us
        margins_us[ops[i].conv] += factor * margin_us(default, pick)
    names, count = {pick.candidate for pick in picks.values()}, len(margins_us)
    value = names.pop() if count == len(names) == 1 else "picks"
    how = "seer.torch.optimize(model)" if in_torch else "`seer predict --level engine` names them"
    message = f"run {_counted(count, 'problem')} on other engines: {how}"
    message = message if value == "picks" or in_torch else f"run it on the engine {value}"
    noise_us = math.hypot(*margins_us.values()) / MARGIN_SHARE
    return _ScoredWhatIf(
        WhatIf("engine", value, "nothing", message, ops, 1, scales), saving_us, noise_us
    )


def _rewrites(
    predictor: StepPredictor, ops: Sequence[StepOp], engines: Mapping[int, Estimate]
) -> _ScoredWhatIf | None:
    """Score running those convolutions as rewrites for which that should beat the best engine."""
    if not (picks := rewriting.faster_rewrites(predictor, ops, engines)):
        return None
    margins_us: dict[Conv | None, float] = defaultdict(float)
    scales: dict[DeviceOp, float] = {}
    candidates = {pick.rewrite.estimate.candidate: None for pick in picks.values()}
    for i, pick in picks.items():
        margins_us[ops[i].conv] += ops[i].calls * pick.margin_us
        scales |= pick.time_scales
    names = list({name.rewrite: None for name in map(parse_rewrite, candidates) if name})
    value, what = "picks", f"rewrite {len(margins_us)} problems ({', '.join(names)})"
    if len(margins_us) == len(candidates) == 1:
        (value,) = candidates
        what = f"run one problem {REWRITES[names[0]].summary} ({value})"
    how = "`seer tune --deterministic`" if predictor.deterministic else "seer.torch.optimize(model)"
    message = f"{what}: predicted from the parts, and timed by {how}"
    return _ScoredWhatIf(
        WhatIf("rewrite", value, "nothing", message, ops, 1, scales),
        sum(ops[i].calls * pick.saving_us for i, pick in picks.items()),
        math.hypot(*margins_us.values()) / MARGIN_SHARE,
    )


def _optimize(
    predictor: StepPredictor, trace: Trace, before: dict[DeviceOp, _OpTotal]
) -> _ScoredWhatIf | None:
    """Score all that `seer.torch` does together, unless engines or rewrites are all there is."""
    step = optimizing.optimized(predictor, trace)
    if predictor.deterministic or not (step.moved or (step.engines and step.rewrites)):
        return None
    after: dict[DeviceOp, _OpTotal] = defaultdict(_OpTotal)
    for op, estimate, time_us in zip(
        step.ops, predictor.estimate(step.ops), step.times_us, strict=True
    ):
        sum_us = after[op.device_op].time_us + op.calls * time_us
        after[op.device_op] = _OpTotal(sum_us, estimate.relative_error)
    engines, rewrites = (len({step.ops[i].conv for i in x}) for x in (step.engines, step.rewrites))
    parts = {
        "layouts": step.moved and f"{_counted(step.moved, 'convolution')} channels-last",
        "engines": engines and f"{_counted(engines, 'problem')} on other engines",
        "rewrites": rewrites and f"{_counted(rewrites, 'problem')} rewritten",
    }
    done = {name: text for name, text in parts.items() if text}
    message = f"run {', '.join(done.values())}: seer.torch.optimize(model)"
    what_if = WhatIf("optimize", " ".join(done), "nothing", message, step.ops)
    return _ScoredWhatIf(what_if, *_saving_and_noise(before, after), step.wall_us)


def _splits(ops: Sequence[StepOp]) -> list[Advice]:
    """Advise to split the problems that are too large for 32-bit indices. That promises no time."""
    sizes = {op.conv: max(element_counts(op.conv)[::2]) for op in ops if op.conv}
    batches = [MAX_ELEMENTS * conv.n // size for conv, size in sizes.items() if size > MAX_ELEMENTS]
    if not batches:
        return []
    by = " or ".join(dict.fromkeys("samples" if batch else "rows" for batch in batches))
    limit = f", with batches of at most {min(filter(None, batches))}" if any(batches) else ""
    message = (
        f"split {_counted(len(batches), 'problem')} by {by}{limit}: PyTorch can fail or run out of "
        "memory on a tensor of 2^31 elements or more"
    )
    return [Advice("split", by, 0, 0, 0, "nothing", message)]


def advise(workload: Workload, predictor: StepPredictor) -> Suggestions:
    """Return the best change of each kind whose saving exceeds the noise, the largest first."""
    splits = _splits(workload.ops)
    if splits and not (predictor.model.engines or predictor.model.transfer):
        return Suggestions(splits)  # No algorithm takes such a tensor, so it has no time.
    if isinstance(workload, Trace) and memory_use(workload, predictor).fallbacks:
        # The other savings are predicted for engines whose workspaces would not fit.
        return Suggestions(splits or [Advice("memory", "batch", 0, 0, 0, "numerics", _TOO_FULL)])
    ops = _with_logged_candidates(predictor, workload.ops)
    corrections = []
    if isinstance(workload, ConvCalls):
        # A change is assumed to alter a measured time by the same factor as the predicted one.
        corrections = [
            1.0 if op.measured_us is None else op.measured_us / estimate.time_us
            for op, estimate in zip(ops, predictor.estimate(ops), strict=True)
        ]
    before = _op_totals(predictor, WhatIf("", "", "", "", ops), corrections)
    total_us = sum(total.time_us for total in before.values())
    in_torch = isinstance(workload, Trace)
    picks = picking.faster_picks(predictor, ops, predictor.estimate(ops), in_torch)
    same_layers = _other_engines(predictor, ops, picks, in_torch), _rewrites(predictor, ops, picks)
    together = _optimize(predictor, workload, before) if isinstance(workload, Trace) else None
    scored = [item for item in (together, *same_layers) if item]
    for what_if in chain(
        formulations.what_ifs_for(workload, predictor), what_ifs_for(workload, predictor)
    ):
        with suppress(InputError):  # The GPU cannot run the changed workload.
            after = _op_totals(predictor, what_if, corrections)
            scored.append(_ScoredWhatIf(what_if, *_saving_and_noise(before, after)))
    candidates = ["engine", "rewrite"] if predictor.model.engines else ["engine"]
    tried = candidates * any(op.conv for op in ops) + [item.what_if.kind for item in scored]
    if isinstance(workload, Trace):
        # Faster kernels save nothing while the GPU waits for the host. Time saved on the host alone
        # is too unsure to promise.
        total_us = _step_us(predictor, WhatIf("", "", "", "", ops))
        for i, item in enumerate(scored):
            saving_us = total_us - (item.step_us or _step_us(predictor, item.what_if))
            scored[i] = item._replace(saving_us=min(item.saving_us, saving_us))
    best: dict[str, Advice] = {}
    for what_if, saving_us, noise_us, _ in sorted(scored, key=lambda item: -item.saving_us):
        if saving_us > (noise_us := max(noise_us, MIN_SAVING_SHARE * total_us)):
            kind, value, changes, message = what_if[:4]
            numbers = round(saving_us, 2), round(saving_us / total_us, 4), round(noise_us, 2)
            # Both fp16 and TF32 may be advised, and taps for either reason.
            key = f"{kind} {value}" if kind in ("precision", "taps") else kind
            best.setdefault(key, Advice(kind, value, *numbers, changes, message))
    if "optimize" in best:  # It includes these.
        best = {key: item for key, item in best.items() if key not in ("engine", "rewrite")}
    suggestions = Suggestions([*best.values(), *splits])
    suggestions.tried = list(dict.fromkeys(tried))
    if isinstance(workload, ConvCalls):
        suggestions.expected_us = predictor.total_us(ops)
    return suggestions


def nothing_to_suggest(advice: Sequence[Advice]) -> str:
    """Return the sentence that stands in for an empty list of advice."""
    tried = [_TRIED.get(kind, kind) for kind in getattr(advice, "tried", ())]
    attempts = f" seer tried {', '.join(tried)}." if tried else ""
    if expected_us := getattr(advice, "expected_us", None):
        attempts += (
            f" In PyTorch the convolutions should take about {expected_us:,.1f} us. A "
            "framework that takes far longer may run them in another way, such as with a launch "
            "for each group."
        )
    return f"No change saves more than the predictions' noise.{attempts}"
