"""Tests of the measuring code, with CPU tensors and with kernels added to the profiler's trace."""

import contextlib
import itertools
import os
import time
from unittest import mock

import pytest

from seer.generation.splits import HELD_OUT_NETWORKS
from seer.network.operators import tables, worker_pool
from seer.network.operators.attribution import AttributedLaunch, launches_by_range
from seer.network.operators.cases import (
    PROGRAMS,
    OperatorCase,
    case_lines,
    read_cases,
    training_cases,
)
from seer.parsing.shapes.kineto_times import busy_us
from tests.conftest import assert_refused

torch = pytest.importorskip("torch")

from seer.network.operators import programs, steps, timing  # noqa: E402

GPU = {"gpu": "H100", "device_name": "NVIDIA H100 80GB HBM3", "capability": [9, 0]}
GPU |= {"sm_count": 132, "l2_bytes": 50 << 20, "memory_bytes": 80 << 30}
BLOCK = OperatorCase("tests.network.networks:block", (2, 64, 6, 6), train=True)


def event(category, name, start, duration, **details):
    return {"ph": "X", "cat": category, "name": name, "ts": start, "dur": duration, "args": details}


def launch(operator, correlation, start, duration=None, name="kernel"):
    call = {"External id": operator, "correlation": correlation}
    ran = [event("kernel", name, start + 500, duration, **call)] if duration else []
    return [event("cuda_runtime", "cudaLaunchKernel", start, 1, **call), *ran]


def test_launches_go_to_their_range_by_id_and_else_by_time():
    events = [
        event("cpu_op", "seer/0/0", 0, 20, **{"External id": 1}),
        event("cpu_op", "aten::convolution", 1, 18, **{"External id": 2}),
        event("cpu_op", "aten::add_", 10, 5, **{"External id": 3}),
        event("cpu_op", "seer/0/1", 30, 10, **{"External id": 4}),
        *launch(2, 100, 5, 7.0),
        *launch(3, 101, 31, 2.0),  # The two clocks differ.
        *launch(0, 102, 35, 3.0),
        *launch(4, 103, 36),
        *launch(0, 104, 90, 1.0),
    ]
    by_range, lost = launches_by_range(reversed(events))
    assert {name: [item[1::2] for item in launches] for name, launches in by_range.items()} == {
        "seer/0/0": [("convolution", 7.0), ("convolution>add_", 2.0)],
        "seer/0/1": [("", 3.0)],
        "": [("", 1.0)],
    }
    assert lost == {"seer/0/1": 1}
    assert (
        busy_us(
            [
                AttributedLaunch("", "", 0, 4),
                AttributedLaunch("", "", 1, 1),
                AttributedLaunch("", "", 3, 3),
            ]
        )
        == 6
    )


def test_training_cases_repeat_and_leave_the_held_out_networks_out(tmp_path):
    cases = list(itertools.islice(training_cases(3), 200))
    assert cases[:20] == list(itertools.islice(training_cases(3), 20))
    assert set(PROGRAMS[:3]) < {case.source for case in cases}
    assert not {case.source.partition(":")[2] for case in cases} & set(HELD_OUT_NETWORKS)
    (path := tmp_path / "cases").write_text("".join(case_lines(cases[:20])))
    assert read_cases(path) == cases[:20]


@pytest.mark.parametrize(
    "line",
    ["[", "[1]", '{"source": 3}', '{"source": "a", "input": [0]}', '{"source": "a", "x": 1}'],
)
def test_a_bad_case_is_refused_with_its_line(cli, tmp_path, line):
    (path := tmp_path / "cases").write_text(f"\n{line}\n")
    assert_refused(cli("operators", "measure", "--cases", path, "--out", tmp_path), "line 2")


@pytest.fixture
def measure(monkeypatch):
    """Each call of ReLU launches a kernel of 2 us."""
    answers = {"memory_stats": {}, "memory_allocated": 10, "max_memory_allocated": 110}
    for name in (*answers, "synchronize", "empty_cache", "reset_peak_memory_stats"):
        monkeypatch.setattr(torch.cuda, name, mock.Mock(return_value=answers.get(name)))
    monkeypatch.setattr(timing, "clear_cublas_workspaces", lambda: None)
    monkeypatch.setattr(timing, "DEVICE", "cpu")
    monkeypatch.setattr(timing, "_RUN_BUDGET_S", 60)
    monkeypatch.setattr(timing.gc, "collect", lambda: None)
    recorded = timing._events

    def with_kernels(profiler):
        events = recorded(profiler)
        for i, item in enumerate(list(events)):
            if item.get("name") == "aten::clamp_min_":
                events += launch(item["args"]["External id"], i, item["ts"], 2.0)
        return events

    monkeypatch.setattr(timing, "_events", with_kernels)
    return lambda case: timing.measure(case, lambda _: contextlib.nullcontext())


@pytest.mark.filterwarnings("ignore")
def test_a_case_becomes_rows_and_a_held_out_one_only_totals(measure, tmp_path):
    hidden = BLOCK._replace(train=False, held_out=True)
    for case in (BLOCK, hidden):
        worker_pool.write_record(
            tmp_path, case, {"about": GPU | {"cudnn_version": "9"}, **measure(case)}
        )
    tables.write(tmp_path, tables.build([tmp_path]))
    operators, measured, _ = tables.read(tmp_path)
    assert operators[["case", "operator", "time_us"]].values.tolist() == [[BLOCK.name, "relu_", 2]]
    assert measured[["device_us", "launches", "peak_bytes"]].values.tolist() == [[2, 1, 100]] * 2


def test_programs_reach_every_family_of_operators(monkeypatch):
    monkeypatch.setattr(programs, "_MAX_ELEMENTS", 20_000)
    monkeypatch.setattr(programs, "_MAX_FLOPS", 1e5)
    monkeypatch.setattr(programs, "_FLUSH_BYTES", 64)
    for prepare in (*programs._FAMILY_WEIGHTS, programs._depthwise, *programs._TRAINING_WEIGHTS):
        sampler = programs.TensorSampler(prepare.__name__, "cpu")
        sampler.dtype, sampler.train = torch.float32, True
        assert prepare(sampler)().requires_grad == (prepare is not programs._update)


@pytest.mark.parametrize(
    ("name", "change", "value", "shapes"),
    [
        ("odd", "pad_inner", 0, [(48, 64), (64, 48)]),
        ("grouped", "group_width", 8, [(432, 8)]),
        ("grouped", "group_width", 32, [(432, 24)]),
    ],
)
def test_advice_is_carried_out_on_the_layers(name, change, value, shapes):
    case = OperatorCase(f"tests.network.networks:{name}", (1, 64, 4, 4), change=change, value=value)
    module, _ = steps.changed_network(case)
    assert [item.shape[:2] for item in module.parameters() if item.dim() == 4] == shapes


@pytest.mark.filterwarnings("ignore")
def test_a_worker_pool_times_alone_and_outlives_its_processes(monkeypatch, tmp_path):
    def measure(case, gpu_access):
        spans = []
        for kind in ("shared", "exclusive"):
            with gpu_access(kind):
                if case.source == "crash":
                    os._exit(3)
                started = time.monotonic()
                time.sleep(0.02)
                spans.append((kind, started, time.monotonic()))
        return {"spans": spans}

    monkeypatch.setattr(timing, "measure", measure)
    monkeypatch.setattr(timing, "start", dict)
    monkeypatch.setattr(timing, "free_memory", lambda: None)
    cases, messages = [OperatorCase(name) for name in ("a", "crash", "b", "c", "d", "e")], []
    worker_pool.WorkerPool(tmp_path, GPU, 3, messages.append).run(cases, time.monotonic() + 60)
    records = [tables.read_record(tmp_path / f"{case.name}{worker_pool.SUFFIX}") for case in cases]
    assert records.pop(1)["failure"] == "its process ended" and len(messages) == 1
    spans = [span for record in records for span in record["spans"]]
    for first, second in itertools.combinations(spans, 2):
        if "exclusive" in (first[0], second[0]):
            assert first[2] <= second[1] or second[2] <= first[1]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("at_least", [0, 2])
def test_a_worker_pool_goes_past_its_deadline_only_for_the_cases_it_must_have(
    monkeypatch, tmp_path, at_least
):
    monkeypatch.setattr(timing, "start", dict)
    monkeypatch.setattr(timing, "free_memory", lambda: None)
    monkeypatch.setattr(timing, "measure", lambda *_: {"calls": []})
    cases = [OperatorCase(name) for name in "abcde"]
    worker_pool.WorkerPool(tmp_path, GPU, 1, print).run(cases, time.monotonic(), at_least)
    assert len(list(tmp_path.iterdir())) == at_least
