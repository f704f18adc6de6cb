"""Time every rewrite of a problem beside PyTorch and the best engine, and check their results."""

import math
import multiprocessing
import signal
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch

from seer.core.errors import SeerError
from seer.core.problem import Conv
from seer.core.records import Status
from seer.measurement.pools import exit_with_parent
from seer.plans.builder import PlanBuilder
from seer.plans.rewrite_plans import RewritePlan
from seer.plans.tuning import Tuner
from seer.prediction import rewrites
from seer.prediction.ranking import Constraints
from seer.torch import autotuner, cuda
from seer.torch.ahead_of_time import cudnn_flags_for
from seer.torch.options import OptimizeOptions
from seer.torch.rewriting import tuning
from seer.torch.selection.choosing import EngineChooser
from seer.torch.selector import EngineSelector

START_METHOD = "spawn"
_START_S = 60
"""What a worker may take beyond its first problem's time, to import PyTorch and start CUDA."""
_HOPELESS_FACTOR = 5
"""A rewrite is skipped if it is predicted to take this many times as long as PyTorch."""


class RewriteTiming(NamedTuple):
    """One row of the table of rewrites. docs/formats.md says what the fields mean."""

    bias: bool
    candidate: str | None
    status: str
    reason: str | None = None
    time_us: float | None = None
    host_us: float | None = None
    predicted_us: float | None = None
    short_listed: bool | None = None
    workspace_bytes: int | None = None
    pytorch_us: float | None = None
    engine: str | None = None
    engine_us: float | None = None


def _timings(
    chooser: EngineChooser, builder: PlanBuilder, with_bias: bool
) -> Iterator[RewriteTiming]:
    """Yield a row for each program, on its fastest engine. With a bias, only fused ones run."""
    problem, gpu, device = builder.problem, chooser.gpu, chooser.device
    if not gpu.model:
        raise SeerError(f"rewrites need a model to propose their engines: {gpu.why_no_model}")
    testbed = autotuner.TorchTestbed(builder, device, replay=True, with_bias=with_bias)
    tuner = Tuner(gpu.handle, builder, testbed)
    autotuner.add_engines(tuner, builder, gpu, chooser.options)
    best, engine_us, pytorch_us, *_ = tuner.outcome()
    bias_us = with_bias * rewrites.bias_us(problem, gpu.model.peak_rates)
    plain_us = max(1, engine_us - bias_us) if best else None, max(1, pytorch_us - bias_us)
    rival = tuning.incumbent(problem, with_bias, *plain_us, device, gpu)
    if not rival:
        return
    (short_list,) = tuning.worth_timing(gpu, [rival], builder.constraints)
    limits = Constraints("engine", None, builder.constraints.workspace)
    (found,) = rewrites.estimate_rewrites(gpu.model, [rival._replace(time_us=math.inf)], limits)
    for rewrite in found:
        program, predicted_us = rewrite.program, round(rewrite.estimate.time_us, 1)
        if with_bias and not program.adds_bias:
            continue
        row = RewriteTiming(
            *(with_bias, program.name, Status.SKIPPED, "it is predicted to be far slower"),
            host_us=rewrites.host_us(program),
            predicted_us=predicted_us,
            short_listed=any(program.name == item.program.name for item in short_list),
            pytorch_us=pytorch_us,
            engine=best.candidate if best else None,
            engine_us=engine_us,
        )
        if predicted_us < _HOPELESS_FACTOR * pytorch_us:
            row = _fastest(row, tuner, testbed, tuning.plans_to_time(builder, gpu, rewrite, best))
        yield row


def _fastest(
    row: RewriteTiming, tuner: Tuner, testbed: autotuner.TorchTestbed, plans: Iterable[RewritePlan]
) -> RewriteTiming:
    """Fill a row in from a program's fastest plan, or from any whose result is wrong."""
    row = row._replace(status=Status.UNSUPPORTED, reason="no engine runs its inner problem")
    for plan in plans:
        try:
            time_us, is_right = tuner.time_alone(testbed.bind(plan))
        except SeerError as error:
            row = row if row.time_us else row._replace(status=Status.FAILED, reason=str(error))
            continue
        if not is_right or time_us < (row.time_us or math.inf):
            row = row._replace(candidate=plan.candidate, workspace_bytes=plan.workspace_bytes)
            row = row._replace(status=Status.OK, reason=None, time_us=round(time_us, 1))
        if not is_right:
            return row._replace(status=Status.WRONG, reason="its result is not PyTorch's")
    return row


def time_rewrites(device: int, problem: Conv) -> list[RewriteTiming]:
    """Return the rows of a problem, which must be as PyTorch runs it."""
    with cuda.on_device(device), cudnn_flags_for(problem, False), torch.no_grad():
        chooser = EngineSelector(OptimizeOptions(picks=False)).chooser(device)
        if (builder := chooser.builder(problem)).may_overrun:
            reason = "PyTorch's call may write past its result"
            return [RewriteTiming(False, None, Status.SKIPPED, reason)]
        biases = [False, True][: 1 + chooser.may_fuse_bias(problem)]
        return [row for bias in biases for row in _timings(chooser, builder, bias)]


def _attempt(function: Callable[[Conv], Any], problem: Conv) -> Any:
    try:
        return function(problem)
    except Exception as error:
        return SeerError(f"{type(error).__name__}: {error}".partition("\n")[0])


def _start_worker() -> None:
    # The pool ends its worker with SIGTERM, and would wait forever if an inherited handler took it.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    exit_with_parent()


def in_worker(
    function: Callable[[Conv], Any], problems: Iterable[Conv], timeout_s: float
) -> Iterator[tuple[Conv, Any]]:
    """Yield each problem with a function's result, or with the SeerError that took its place.

    The calls run in another process. After a failure, which may have spoilt its CUDA context, or
    after a call that takes too long, a new one takes over.
    """
    remaining = iter(problems)
    while problem := next(remaining, None):
        with multiprocessing.get_context(START_METHOD).Pool(1, _start_worker) as pool:
            limit_s: float = timeout_s + _START_S
            while problem:
                try:
                    result = pool.apply_async(_attempt, (function, problem)).get(limit_s)
                except multiprocessing.TimeoutError:
                    result = SeerError(f"it crashed, or took over {limit_s:.0f} s")
                yield problem, result
                if isinstance(result, SeerError) and "OutOfMemoryError" not in str(result):
                    break
                problem, limit_s = next(remaining, None), timeout_s


def survey(
    device: int, problems: Iterable[Conv], timeout_s: float
) -> Iterator[tuple[Conv, list[RewriteTiming]]]:
    """Yield each problem's rows. One that fails or has no rewrite gets a row that says so."""
    for problem, rows in in_worker(partial(time_rewrites, device), problems, timeout_s):
        if isinstance(rows, SeerError):
            rows = [RewriteTiming(False, None, Status.FAILED, str(rows))]
        yield problem, rows or [RewriteTiming(False, None, Status.SKIPPED, "no rewrite applies")]
