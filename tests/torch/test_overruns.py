"""Where PyTorch's own call may write past a weight gradient, seer runs another engine instead."""

import copy
import json
from dataclasses import replace

import pytest
import torch
from torch import nn

import seer.torch
from seer import Conv
from seer.plans.builder import EngineRefusedError, Plan
from seer.plans.pick_file import PickFile, SavedPick
from seer.plans.rewrite_plans import build_plan
from seer.torch import native
from seer.torch.rewriting import survey
from tests.torch.checks import assert_close, plain_and_optimized, seer_engines, step
from tests.torch.layout_fakes import clock, device  # noqa: F401
from tests.torch.rewritten import chooser_with

PROBLEM = Conv(n=2, c=92, h=8, w=8, k=92, r=3, s=3, pad=1, groups=23, dtype="bf16", pass_="wgrad")


@pytest.fixture
def kernels():
    return "python"


@pytest.fixture(autouse=True)
def pytorchs_wgrads(fake, monkeypatch):
    """The weights whose gradient PyTorch has computed for seer. It would win any timing."""
    fake.order.update(listed=["eng9", "eng10", "eng0"], spans_us={"others": 100})
    fake.pytorch_us, seen, engines, kernel = 1, [], set(), native.backward_kernel()

    def recording(grad, x, w, *rest):
        if rest[-1][1] and w.dtype == torch.bfloat16:  # The fake engines compute in another dtype.
            seen.append(w.shape)
        return kernel(grad, x, w, *rest)

    def checked(plan, *addresses, run=Plan.run):
        if (plan.problem.pass_, plan.problem.groups) == ("wgrad", 23):
            engines.add(plan.candidate.split("_")[0])
        run(plan, *addresses)

    monkeypatch.setattr(native, "backward_kernel", lambda: recording)
    monkeypatch.setattr(Plan, "run", checked)
    yield seen
    assert not engines & {"eng9", "eng10"}


def layer(groups=23):
    return nn.Conv2d(4 * groups, 4 * groups, 3, padding=1, groups=groups).bfloat16()


def train(model, steps=3, groups=23, **settings):
    x = torch.randn(2, 4 * groups, 8, 8).bfloat16()
    expected = [item.bfloat16() for item in step(copy.deepcopy(model).float(), x.float())]
    _, optimized = plain_and_optimized(model, **settings)
    for _ in range(steps):
        assert_close(step(optimized, x), expected)
    return optimized


@pytest.mark.filterwarnings("ignore:seer.*nothing is timed")
@pytest.mark.parametrize("cudnn", [91900, 92400])
@pytest.mark.parametrize("settings", [{}, {"measure": 0}, {"measure": 2}, {"dynamic": True}, None])
def test_pytorch_runs_no_call_of_it_and_no_baseline(fake, pytorchs_wgrads, cudnn, settings):
    fake.order["cudnn"], torch.backends.cudnn.deterministic = cudnn, settings is None
    assert "wgrad" in seer_engines(train(layer(), **settings or {}))
    assert not pytorchs_wgrads


@pytest.mark.parametrize(
    ("groups", "listed", "is_taken"),
    [(23, ["eng0", "eng10"], True), (23, ["eng0"], False), (22, ["eng0", "eng10"], False)],
)
def test_any_place_in_cudnns_list_counts(fake, pytorchs_wgrads, groups, listed, is_taken):
    fake.order["listed"] = listed
    optimized = train(layer(groups), groups=groups, measure=1, predictor=False)
    assert ("wgrad" in seer_engines(optimized)) == is_taken == (not pytorchs_wgrads)


def test_the_fastest_safe_engine_is_checked_and_saved(fake):
    fake.order.update(listed=["eng9", "eng0", "eng47", "eng49"], wrong="eng47")
    fake.order["spans_us"] = {"eng9": 1, "eng47": 10, "eng49": 90, "others": 100}
    for basis in ("measured", "saved"):
        rows = seer.torch.summary(train(layer(), predictor=False)).rows
        (row,) = (row for row in rows if row.problem == PROBLEM)
        assert (row.candidate, row.basis, row.pytorch_us) == ("eng49", basis, None)


@pytest.mark.parametrize("candidate", ["pytorch", "eng9"])
def test_a_pick_that_was_timed_against_pytorch_is_timed_anew(
    fake, pytorchs_wgrads, cli, tmp_path, candidate
):
    chooser = chooser_with()
    key = chooser.picks.keys(chooser.builder(PROBLEM), with_bias=False)[-1]
    PickFile(fake.picks).add(key, SavedPick(candidate, 1, 1, 0, None, False))
    (table := tmp_path / "p.csv").write_text(
        "n,c,h,w,k,r,s,pad,groups,dtype,pass\n2,92,8,8,92,3,3,1,23,bf16,wgrad\n"
    )
    (row,) = json.loads(cli("tune", "--problems", table, "--format", "json").stdout)
    assert (row["basis"], row["gain_us"]) == ("measured", None) and not pytorchs_wgrads


def test_the_survey_of_rewrites_skips_it(pytorchs_wgrads):
    (row,) = survey.time_rewrites(0, PROBLEM)
    assert row.status == "skipped" and "past its result" in row.reason and not pytorchs_wgrads


def test_a_rewrite_whose_inner_problem_has_such_groups_gets_no_such_engine():
    builder = chooser_with().builder(replace(PROBLEM, groups=92, dtype="tf32"))
    assert build_plan(builder, "merge_groups=4+eng0", with_bias=False).inner.problem.groups == 23
    with pytest.raises(EngineRefusedError, match="past the end"):
        build_plan(builder, "merge_groups=4+eng9", with_bias=False)


def test_seer_runs_it_where_a_region_has_moved_it(clock, pytorchs_wgrads):  # noqa: F811
    model = train(nn.Sequential(layer(), nn.ReLU(), layer()), steps=5)
    summary = seer.torch.summary(model)
    assert [region.channels_last for region in summary.regions] == [2]
    assert {row.problem.layout for row in summary.rows} == {"nhwc"} and not pytorchs_wgrads
