"""The two variants of depthwise.yaml, which run the plans that the package itself would."""

import functools

import cupy

from seer.core.problem import as_cudnn_runs_it, from_sizes
from seer.cuda.cudnn import library
from seer.cuda.gpus import find_gpu
from seer.cuda.tensors import OPERANDS
from seer.plans import Planner
from seer.plans.direct_plans import DirectPlan
from seer.rewrites.direct import Settings, schedule

_planner = functools.cache(Planner)


def _problem(direction, ndim, n, c, size, r, stride, m):
    fields = {"n": n, "c": c, "k": m * c, "groups": c, "stride": stride, "pad": r // 2}
    fields |= {"dtype": "fp16", "layout": "nhwc", "pass_": direction}
    return as_cudnn_runs_it(from_sizes([size] * ndim, [r] * ndim, **fields))


def _bound(plan, workspace_bytes, direction, *arrays):
    named = dict(zip(OPERANDS[direction], arrays, strict=True))
    workspace, stream = cupy.empty(max(workspace_bytes, 1), "uint8"), cupy.cuda.get_current_stream()
    addresses = [array.data.ptr for array in (*map(named.get, "xwy"), workspace)]
    return lambda alive=workspace: plan.run(*addresses, stream.ptr)


def direct(
    first, second, result, direction, ndim, n, c, size, r, stride, m,
    channels, tile_height, tile_width, unrolled, threads, blocks,
):  # fmt: skip
    settings = Settings(channels, tile_height, tile_width, bool(unrolled), threads, blocks)
    chosen = schedule(_problem(direction, ndim, n, c, size, r, stride, m), settings)
    plan = DirectPlan(chosen, find_gpu(cupy.cuda.Device().id), library().cuda_major)
    return _bound(plan, chosen.workspace_bytes, direction, first, second, result)


def cudnn(first, second, result, direction, ndim, n, c, size, r, stride, m):
    problem = _problem(direction, ndim, n, c, size, r, stride, m)
    plan = _planner(cupy.cuda.Device().id).plan(problem)
    return _bound(plan, plan.workspace_bytes, direction, first, second, result)
