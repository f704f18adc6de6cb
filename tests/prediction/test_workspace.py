"""Workspaces: learnt rules, upper bounds, and cuDNN's own sizes where the GPU is there."""

import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import seer
from seer.generation.sets import generate
from seer.prediction.features import UNIT_RATES, feature_matrix
from seer.prediction.lookup import choose_model
from seer.prediction.ranking import Constraints, rank_problems
from seer.prediction.workspace import COPIES, DEFAULT_MARGIN, WorkspaceRules
from seer.training.workspace_rules import MIN_PROBLEMS, fit_workspace_margins, fit_workspace_rules
from tests.conftest import fake_machine, run_seer
from tests.prediction.test_predict import CONV, ONE

H100 = "NVIDIA H100 80GB HBM3"
NET_BYTES = 1000


def learnt_sizes(size_of, count):
    """Learn from `count` batch sizes, and return the size and its bound for a batch of 999."""
    catalog = choose_model("H100", None).kernel_model.catalog
    variant = catalog.index["fwd", "eng0"]
    batches = [*range(1, count + 1), 999]
    convs = [seer.Conv(n=n, c=3, h=8, w=8, k=16, r=1, s=1, dtype="fp16") for n in batches]
    features = feature_matrix(convs, UNIT_RATES)
    columns = {"level": "engine", "variant_index": variant, "supported": True}
    rows = pd.DataFrame({"problem": range(count), **columns})
    rows["workspace_bytes"] = list(map(size_of, batches[:-1]))
    stored = json.loads(json.dumps(fit_workspace_rules(rows, features, catalog)))
    query = map(np.array, ([count], [variant], [NET_BYTES], [1.0]))
    return tuple(
        size.item() for size in WorkspaceRules(stored, {}, catalog).sizes(features, *query)
    )


def padded_input_and_output(n):
    return n * 64 * (8 + 16) * 2 + 16


def test_a_rule_is_exact_far_beyond_its_examples():
    assert learnt_sizes(padded_input_and_output, 20) == (padded_input_and_output(999),) * 2


def test_a_rule_may_pad_the_channels_to_four():
    def padded_input(n):
        return n * 64 * 4 * 2 + 16

    assert learnt_sizes(padded_input, 20) == (padded_input(999),) * 2


def test_too_few_examples_or_one_exception_leave_the_nets_bound():
    by_net = (NET_BYTES, NET_BYTES * DEFAULT_MARGIN[0])
    assert learnt_sizes(padded_input_and_output, MIN_PROBLEMS - 1) == by_net
    assert learnt_sizes(lambda n: padded_input_and_output(n) + 4096 * (n == 7), 20) == by_net


@pytest.mark.parametrize("rule", [[COPIES, 0, 0, 0, 0], [0, 0, 0, -1, 0], [1, 1], "rule"])
def test_a_damaged_rule_is_refused(rule):
    with pytest.raises(ValueError):
        WorkspaceRules(
            {"fwd eng0": {"": rule}}, {}, choose_model("H100", None).kernel_model.catalog
        )


@pytest.mark.parametrize("margin", [[0.5, 0], [2, -1], [2, float("nan")], [2], "margin"])
def test_a_damaged_margin_is_refused(margin):
    with pytest.raises(ValueError):
        WorkspaceRules({}, {"fwd eng0": margin}, choose_model("H100", None).kernel_model.catalog)


@pytest.mark.parametrize(("factor", "extra"), [(4, 0), (1, 1 << 22)])
def test_a_margin_is_a_factor_or_further_bytes_as_the_nets_errors_demand(factor, extra):
    model = choose_model("H100", None)
    kernels, count = model.kernel_model, 200
    variant = kernels.catalog.index["wgrad", "eng49_k0=*_k2=7_k5=3_k14=5"]
    shapes = [(1 + i % 5 * 40, 8 << i % 7) for i in range(count)]
    convs = [
        seer.Conv(n=n, c=c, h=14, w=14, k=c, r=3, s=3, dtype="fp16", pass_="wgrad")
        for n, c in shapes
    ]
    features, pairs = feature_matrix(convs, model.peak_rates), (np.arange(count), [variant] * count)
    pairs = tuple(map(np.array, pairs))
    by_net = kernels.latency(kernels.encode(features), *pairs, np.full(count, 2.0)).workspaces()
    sizes = np.floor(factor * by_net[0] + extra)
    columns = {"level": "engine", "variant_index": variant, "timed": True, "split_k": 2}
    rows = pd.DataFrame({"problem": range(count), "workspace_bytes": sizes, **columns})
    margins = fit_workspace_margins(kernels, rows, features)
    assert margins["wgrad eng49"] == pytest.approx([max(factor, 2), extra], rel=0.05)
    _, bounds = WorkspaceRules({}, margins, kernels.catalog).sizes(features, *pairs, *by_net)
    assert (bounds >= sizes).all()


@pytest.mark.parametrize("level", ["algo", "engine"])
def test_a_limit_tests_the_bound_unless_the_caller_builds_the_plans(level):
    model, doubtful = choose_model("H100", None), 0
    for sample in generate("networks", 20, seed=4):
        first = seer.predict(sample.conv, "H100", level=level)[0]
        limit = first.workspace_bytes
        sure = seer.predict(sample.conv, "H100", level=level, workspace=limit)
        assert all(p.workspace_bytes <= p.max_workspace_bytes <= limit for p in sure)
        (ranking,) = rank_problems(model, Constraints(level, None, limit), [sample.conv], [()])
        assert first.candidate in {p.candidate for p in ranking.of_all()}
        doubtful += first.max_workspace_bytes > limit
    assert doubtful


def sizes_on(*arguments, **machine):
    done = run_seer(*ONE, "--format", "json", *arguments, env=fake_machine(**machine))
    assert done.returncode == 0, done.stderr
    rows = json.loads(done.stdout)
    return {row["candidate"]: (row["workspace_bytes"], row["max_workspace_bytes"]) for row in rows}


def test_the_local_cudnn_decides_which_algorithms_fit():
    """The fake's first two algorithms need nothing, its third the input's size, and no more run."""
    size = 4 * 32 * 64 * 56 * 56
    fitting = {"IMPLICIT_GEMM": (0, 0), "IMPLICIT_PRECOMP_GEMM": (0, 0)}
    assert sizes_on("--workspace", 0, name=H100) == fitting
    assert sizes_on("--workspace", size, name=H100) == {**fitting, "GEMM": (size, size)}
    assert list(sizes_on("--workspace", 0, name="NVIDIA A100")) == ["IMPLICIT_GEMM"]


def test_the_local_cudnn_decides_which_engines_fit():
    first = seer.predict(CONV, "H100", level="engine")[0].candidate
    number = first.removeprefix("eng").partition("_")[0]
    machine = {"name": H100, "listed": [], "workspaces": {number: 7}}
    sizes = sizes_on("--level", "engine", "--workspace", 7, "--top", 1, **machine)
    assert list(sizes.values()) == [(7, 7)]
    assert next(iter(sizes)).startswith(f"eng{number}_")


def test_the_library_starts_cuda_only_if_no_gpu_is_named():
    code = (
        f"import seer; conv = seer.{CONV!r}\n"
        "print([len(seer.predict(conv, gpu, workspace=0)) for gpu in ('H100', None)])"
    )
    done = subprocess.run(
        [sys.executable, "-c", code], env=fake_machine(name=H100), capture_output=True, text=True
    )
    assert done.stdout == "[1, 2]\n", done.stderr
