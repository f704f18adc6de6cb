import json
from contextlib import nullcontext

import pytest
import torch
from torch import nn

import seer.torch
from seer.cuda.gpus import find_gpu
from seer.measurement.locks import acquire_gpu
from tests.conftest import assert_refused, run_seer
from tests.torch.checks import seer_engines, step

TABLE = """id,n,c,h,w,k,r,s,stride,transposed,layout,pass,candidate
a,4,8,20,20,16,3,3,2,1,nhwc,fwd,
b,4,8,20,20,16,3,3,2,1,nhwc,dgrad,
c,4,8,20,20,16,3,3,2,1,nhwc,wgrad,
=d,4,8,,200,16,,3,1,0,nhwc,fwd,eng7_k2=1
"""


@pytest.fixture
def problems(tmp_path):
    (path := tmp_path / "problems.csv").write_text(TABLE)
    return path


def tune(cli, problems, *arguments):
    done = cli("tune", "--problems", problems, "--format", "json", *arguments)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_optimize_finds_what_was_tuned(fake, cli, problems):
    fake.order["spans_us"] = {"eng7_k2=1": 3, "others": 5}
    rows = tune(cli, problems)
    assert [(row["id"], row["basis"], row["dtype"]) for row in rows] == [
        (name, "measured", "tf32") for name in ("a", "b", "c", "=d")
    ]
    assert (rows[3]["candidate"], rows[3]["layout"]) == ("eng7_k2=1", "nchw")

    layer = seer.torch.optimize(nn.ConvTranspose2d(8, 16, 3, 2))
    step(layer, torch.randn(4, 8, 20, 20).contiguous(memory_format=torch.channels_last))
    assert seer_engines(layer) == {row["pass"]: row["candidate"] for row in rows[:3]}
    assert (seer.torch.summary(layer).hits, seer.torch.summary(layer).misses) == (3, 0)


def test_a_second_run_measures_only_if_asked_to(fake, cli, problems, tmp_path):
    picks = ("--picks", tmp_path / "new" / "mine.jsonl")
    first = tune(cli, problems, *picks)
    fake.state.executed = []
    assert tune(cli, problems, *picks) == [{**row, "basis": "saved"} for row in first]
    assert not fake.state.executed and not fake.picks.exists()
    assert {row["basis"] for row in tune(cli, problems, *picks, "--again")} == {"measured"}


def test_constraints_go_into_the_key_and_the_flags_come_back(fake, cli, problems):
    tune(cli, problems, "--deterministic", "--workspace", "1MiB")
    line = json.loads(fake.picks.read_text().splitlines()[0])
    assert (line["deterministic"], line["workspace_limit"]) == (True, 1 << 20)
    assert torch.backends.cudnn.allow_tf32 and not torch.backends.cudnn.deterministic


def test_a_gpu_without_a_model_is_tuned_from_cudnns_list(fake, cli, problems):
    fake.order.update(name="NVIDIA L4", listed=["eng1", "eng2"], spans_us={"eng2": 4, "others": 9})
    done = cli("tune", "--problems", problems, "--format", "csv")
    assert "no model for the L4" in done.stderr
    assert done.stdout.count(",eng2,") == 4
    assert "'=d" in done.stdout


def test_a_problem_that_does_not_fit_is_named_and_the_rest_is_kept(
    fake, cli, problems, monkeypatch
):
    def empty(sizes, *arguments, real=seer.torch.cuda.empty):
        if len(sizes) == 3:
            raise torch.OutOfMemoryError
        return real(sizes, *arguments)

    monkeypatch.setattr(seer.torch.cuda, "empty", empty)
    done = cli("tune", "--problems", problems)
    assert done.returncode == 1
    assert done.stdout.count("PyTorch: 1000.0 us; measured") == 3
    assert "line 5: its tensors do not fit" in done.stderr
    assert len(fake.picks.read_text().splitlines()) == 3


def test_a_pick_is_not_saved_if_a_workspace_did_not_fit(fake, cli, problems):
    fake.order.update(workspaces={"7": 1 << 24}, free_bytes=1 << 23)
    done = cli("tune", "--problems", problems)
    assert done.returncode == 1 and "line 5: the workspace of one of its engines" in done.stderr
    assert [json.loads(line)["w"] for line in fake.picks.read_text().splitlines()] == [20] * 3


def test_any_device_is_the_first_that_is_free(fake, cli, problems, monkeypatch):
    fake.order["cards"] = [fake.order["name"]] * 2
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    used = set()
    monkeypatch.setattr(seer.torch.cuda, "on_device", lambda i: nullcontext(used.add(i)))
    with acquire_gpu([find_gpu(0)], pytest.fail):
        assert len(tune(cli, problems, "--device", "any")) == 4
    assert used == {1}


def test_bad_input_is_refused_before_any_measuring(fake, cli, problems):
    assert_refused(cli("tune", "--problems", problems, "--picks", problems), "over a source")
    (other := problems.with_name("other.csv")).write_bytes(problems.read_bytes())
    assert_refused(cli("tune", "--problems", problems, "--picks", other), "line 1", "not a pick")
    assert problems.read_text() == TABLE
    assert_refused(
        cli("tune", "--problems", problems, "--picks", problems / "p"), "Not a directory"
    )
    problems.write_text(TABLE.replace("eng7_k2=1", "GEMM"))
    assert_refused(cli("tune", "--problems", problems), "line 5", "algorithm")
    assert not fake.state.executed


def test_without_a_gpu_it_says_so(problems):
    assert_refused(run_seer("tune", "--problems", problems), "no NVIDIA GPU", status=1)
