"""A step that the PyTorch profiler recorded, beside its prediction."""

import json

import pytest

from seer import network
from tests.conftest import assert_refused
from tests.parsing.shapes.helpers import SHARED, Trace, needs_shared

pytest.importorskip("torch")


@pytest.fixture
def recorded(tmp_path):
    """Two steps. Each has a convolution on two streams, its gradients, and a kernel of its own."""
    trace = Trace()
    for number, start in enumerate((0, 1000)):
        trace.add("user_annotation", f"ProfilerStep#{number}", start, 900)
        trace.add("python_function", "nn.Module: Conv2d_0", start + 1, 150)
        trace.forward(start + 10)
        trace.events[-3]["args"]["Sequence number"] = 7
        trace.launch(start + 20, start + 30, 40)
        trace.launch(start + 22, start + 50, 40)
        node = "autograd::engine::evaluate_function: ConvolutionBackward0"
        trace.add("cpu_op", node, start + 200, 200, **{"Sequence number": 7})
        trace.backward(start + 210)
        trace.launch(start + 220, start + 230, 100)
        trace.launch(start + 500, start + 510, 30, "ncclAllReduce")
    (path := tmp_path / "trace.json").write_text(trace.text())
    return path


def test_a_recorded_step_is_set_beside_the_prediction(cli, recorded):
    report = network.predict(recorded, gpu="H100")
    assert (report.recording.device_us, report.recording.unpredicted_us) == (190, 30)
    assert {row.layer for row in report.layers} == {"Conv2d_0"}
    assert [row.problem.pass_ for row in report.layers] == ["fwd", "dgrad", "wgrad"]
    forward, *backward = (row.recorded_us for row in report.layers)
    assert (forward, sum(backward)) == pytest.approx((60, 100), abs=0.02)
    assert report.memory is report.fits is None and "16% of the recorded" in report.warnings[0]
    assert "the last of 2 recorded steps" in report.includes
    assert "recorded_ms" in cli("network", recorded, "--gpu", "H100").stdout
    cards = json.loads(cli("network", recorded, "--gpu", "H100,V100", "--format", "json").stdout)
    assert [item["recording"]["device_us"] for item in cards] == [190, 190]
    assert "Recorded and predicted" in cli("report", recorded, "--gpu", "H100", "--out", "-").stdout


def test_what_a_recording_cannot_answer_is_refused(cli, recorded):
    command = ("network", recorded, "--gpu", "H100")
    assert_refused(cli(*command, "--batch", "8"), "cannot be changed")
    assert_refused(cli(*command, "--autocast", "bf16"), "cannot be changed")
    assert_refused(cli(*command, "--batch", "max"), "memory of a recorded step")
    text = recorded.read_text()
    recorded.write_text(text.replace("Input Dims", "Other"))
    assert_refused(cli(*command), "record_shapes=True")
    recorded.write_text(text[: len(text) // 2])
    assert_refused(cli(*command), str(recorded))


@needs_shared
@pytest.mark.parametrize("name", ["h100-resnet18-train", "h100-vit"])
def test_real_steps_take_about_what_is_predicted(name):
    report = network.predict(SHARED / f"kineto/{name}.json.gz", gpu="H100")
    assert report.recording.unpredicted_us < 0.01 * report.recording.device_us
    assert report.device_us == pytest.approx(report.recording.device_us, rel=0.25)


def test_steps_without_marks_end_with_the_last_update_after_a_backward_pass(tmp_path):
    trace = Trace()
    for start in (0, 1000, 2000):
        trace.forward(start + 10)
        trace.launch(start + 20, start + 30, 40)
        node = "autograd::engine::evaluate_function: ConvolutionBackward0"
        trace.add("cpu_op", node, start + 200, 200)
        for update in (start + 500, start + 600):
            trace.add("user_annotation", "Optimizer.step#SGD.step", update, 50)
            trace.launch(update + 10, update + 20, 5)
    (path := tmp_path / "trace.json").write_text(trace.text())
    report = network.predict(path, gpu="H100")
    assert "the last of 3 recorded steps" in report.includes and report.recording.device_us == 50


@needs_shared
def test_a_recorded_step_gives_the_same_operations_each_time():
    def operations():
        ops = network.trace(SHARED / "kineto/h100-vit.json.gz").ops
        return [op._replace(forward_call=op.forward_call and op.forward_call.reads) for op in ops]

    first, *others = (operations() for _ in range(3))
    assert all(ops == first for ops in others)
