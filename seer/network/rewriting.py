"""Find the passes of a step that a rewrite is predicted to speed up."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from seer.core.problem import with_resolved_dtype
from seer.network import picking
from seer.network.operators.lowering import DeviceOp
from seer.network.step_ops import StepOp
from seer.network.step_predictor import StepPredictor
from seer.prediction import rewrites
from seer.prediction.estimates import Estimate
from seer.prediction.gains import margin_us
from seer.prediction.ranking import Constraints
from seer.prediction.rewrites import Incumbent, RewriteEstimate
from seer.rewrites.programs import CUDNN_WITH_BIAS


class RewritePick(NamedTuple):
    """The rewrite of one pass, and what one call gains over PyTorch's default."""

    rewrite: RewriteEstimate
    saving_us: float
    margin_us: float
    time_scales: dict[DeviceOp, float]


def _bias_op(ops: Sequence[StepOp], index: int) -> DeviceOp | None:
    following = [op.device_op for op in ops[index + 1 : index + 2]]
    is_forward = ops[index].device_op.role == "fwd"
    return next((op for op in following if is_forward and op.role == "bias"), None)


def faster_rewrites(
    predictor: StepPredictor, ops: Sequence[StepOp], engines: Mapping[int, Estimate]
) -> dict[int, RewritePick]:
    """Return, by the index of their operation, the rewrites that surely beat PyTorch's default.

    They must also be expected to beat seer's `engines`, which have the same indices.
    """
    model, passes = predictor.model, {}
    if not model.engines:
        return {}
    for i, (op, estimate) in enumerate(zip(ops, predictor.estimate(ops), strict=True)):
        if op.conv:
            problem = with_resolved_dtype(op.conv, model.has_tf32)
            default = picking.default_estimate(op, estimate)
            with_bias, engine_us = bool(_bias_op(ops, i)), engines.get(i, default).time_us
            bias_us = with_bias * rewrites.bias_us(problem, model.peak_rates)
            rival = Incumbent(problem, engine_us + bias_us, with_bias, engine_us)
            if picking.adds_its_bias(op):  # Its time and its pick's include the bias.
                rival = Incumbent(problem, engine_us, with_bias=True)
            passes[i] = rival, default, bias_us, estimate.in_step_factor
    rivals = list(dict.fromkeys(rival for rival, *_ in passes.values()))
    limits = Constraints("engine", deterministic=predictor.deterministic)
    found = dict(zip(rivals, rewrites.estimate_rewrites(model, rivals, limits), strict=True))
    picks = {}
    for i, (rival, default, bias_us, factor) in passes.items():
        for rewrite in found[rival][:1]:
            is_fused, whole = rewrite.program.method == CUDNN_WITH_BIAS, rewrite.estimate
            # A fused engine is the plain one, so the error of its time cancels.
            low_us = default.time_us if is_fused else default.low_us
            before = default._replace(time_us=default.time_us + bias_us, low_us=low_us + bias_us)
            if rewrite.cost_us < rival.time_us and rewrites.is_sure_gain(before, rewrite):
                own_us = whole.time_us - bias_us * (not rewrite.program.adds_bias)
                scales = {ops[i].device_op: own_us / default.time_us}
                if rewrite.program.adds_bias and (bias_op := _bias_op(ops, i)):
                    scales[bias_op] = 0
                saving_us = factor * (before.time_us - rewrite.cost_us)
                picks[i] = RewritePick(
                    rewrite, saving_us, factor * margin_us(before, whole), scales
                )
    return picks
