"""Small files in the place of those that the docs name."""

import gzip
import re
import shutil
import sqlite3
from functools import cache
from types import SimpleNamespace
from unittest import mock

import onnx.parser
from torch import nn

from seer.cli import main
from seer.measurement.tables.io import read_table, write_shard
from tests.conftest import ROOT
from tests.parsing.shapes.helpers import Trace

FORMATS, TRACES = ROOT / "tests/fixtures/formats", ROOT / "tests/fixtures/traces"
_LAYERS = "n,c,h,w,k,r,s,pad,dtype,layout\n32,64,56,56,128,3,3,1,fp16,nhwc\n"
_GRAPH = """<ir_version: 8, opset_import: ["": 17]>
g (float[batch, 3, H, W] x, float[8, 3, 3, 3] w) => (float[] y) { y = Conv (x, w) }"""

_TIMES = "size,time_ms\n64,1.0\n256,4.0\n"
_BOTH_SIDES = "size,naive_ms,tiled_ms\n64,1.0,2.0\n1024,16.1,8.0\n"
_LOGS = ROOT / "tests/analysis/diagnosis/fixtures"

_read = cache(read_table)


def network():
    return nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU())


def torchvision():
    """Every name gives the same small network."""
    weights = SimpleNamespace(transforms=lambda: SimpleNamespace(crop_size=[224]))
    models = mock.Mock(
        list_models=lambda: ["regnet_y_3_2gf", "resnet50"],
        get_model_builder=lambda name: lambda **settings: network(),
        get_model_weights=lambda name: SimpleNamespace(DEFAULT=weights),
    )
    return SimpleNamespace(models=models)


def text(content):
    return lambda path: path.write_text(content)


def copy(source):
    return lambda path: (shutil.copytree if source.is_dir() else shutil.copy)(source, path)


def pytorch_trace(path):
    trace = Trace()
    trace.forward(0)
    trace.launch(10, 500, 20)
    path.write_bytes(gzip.compress(trace.text().encode()))


def cut(shard, below):
    """The problems of a recorded shard whose ids come first."""

    def make(path):
        for source in (ROOT / "data" / shard).glob("*.parquet"):
            frame, provenance, _ = _read(source, source.stem)
            write_shard(path, {source.stem: frame[frame["problem_id"] < below]}, provenance)

    return make


def nsys_report(path):
    """As the stand-in for nsys reads it."""
    export = gzip.decompress((TRACES / "h100-nsys.sqlite.gz").read_bytes())
    path.write_bytes(b"NVIDIA Tegra Profiler Report" + export)


def finished_run(path):
    copy(FORMATS / "tables-1")(path / "tables")
    copy(FORMATS / "model-3")(path / "model")


def h200(path):
    cut("h200/test", "02")(path / "test")
    cut("h200/calibration/round-1", "02")(path / "calibration/round-1")
    H100(path.with_name("h100"))


def paper_stage(*names):
    def make(path):
        PAPER(path)
        for table in path.iterdir():
            if table.stem not in names:
                table.unlink()

    return make


def renamed_nsys_report(path):
    """Its first kernel has the name that a page pairs with another."""
    database = sqlite3.connect(":memory:")
    database.deserialize(gzip.decompress((TRACES / "h100-nsys.sqlite.gz").read_bytes()))
    name = {"old": "scale", "new": "fused_scale"}[path.stem]
    first = "SELECT demangledName FROM CUPTI_ACTIVITY_KIND_KERNEL LIMIT 1"
    with database:
        database.execute(f"UPDATE StringIds SET value = ? WHERE id = ({first})", [name])
    path.write_bytes(b"NVIDIA Tegra Profiler Report" + database.serialize())


def sweep_description(path):
    """The one that the page shows."""
    path.write_text(
        re.search(r"```yaml\n(.*?)```", (ROOT / "docs/kernels.md").read_text(), re.S)[1]
    )
    path.with_suffix(".cu").write_text("__global__ void twice(const float* x, float* y, int n) {}")


def sweep_table(path):
    rows = [
        f"{n},{threads},{1 + n / threads}"
        for n in range(10**5, 10**6, 10**5)
        for threads in (64, 256)
    ]
    path.write_text("\n".join(["n,threads,time_us", *rows]))


def sweep_model(path):
    sweep_table(table := path.with_suffix(".csv"))
    assert main(["train", str(table), "--out", str(path)]) == 0


def run_results(path):
    H100(path / "tables")


H100, PAPER = cut("h100/default", "03"), cut("h100-paper", "2")

STAND_INS = {
    **dict.fromkeys(("layers.csv", "problems.csv", "more.csv"), text(_LAYERS)),
    **dict.fromkeys(("trace.json.gz", "rank0.json.gz", "rank1.json.gz"), pytorch_trace),
    **dict.fromkeys(("round1", "round2"), finished_run),
    **dict.fromkeys(("before.csv", "after.csv"), text(_TIMES)),
    **dict.fromkeys(("old.nsys-rep", "new.nsys-rep"), renamed_nsys_report),
    "cases.jsonl": text(""),
    "data/h100": H100,
    "data/h100-paper": PAPER,
    "data/h100-borrowed": copy(ROOT / "data/h100-borrowed"),
    "data/h100-stems": copy(ROOT / "data/h100-stems"),
    "data/h100/kernels": copy(ROOT / "data/h100/kernels"),
    "data/h100/test": cut("h100/test", "03"),
    "data/h100/workloads.csv": copy(ROOT / "data/h100/workloads.csv"),
    "data/h200": h200,
    "data/h200/test": cut("h200/test", "03"),
    "kernels/depthwise.yaml": lambda path: shutil.copytree(
        ROOT / "kernels", path.parent, dirs_exist_ok=True
    ),
    "ops.txt": text("128 64 80 128 0 3 1 1\n"),
    "report.nsys-rep": nsys_report,
    "results": run_results,
    "results/mine": H100,
    "results/model": copy(ROOT / "seer/models/h100"),
    "results/paper/counted": paper_stage("counters"),
    "results/paper/timed": paper_stage("measurements", "kernels"),
    "run.jsonl": copy(_LOGS / "h100-monitor-1.jsonl"),
    "seer-h100.json": copy(FORMATS / "paper-model-1.json"),
    "steps.csv": copy(_LOGS / "h100-steps.csv"),
    "times.csv": text(_BOTH_SIDES),
    "twice-model": sweep_model,
    "twice.yaml": sweep_description,
    "unet.onnx": lambda path: onnx.save(onnx.parser.parse_model(_GRAPH), path),
}
"""What makes each file or folder, given its path."""

PRINTED = {"nvprof ./train 2>&1": TRACES / "nvprof-summary.txt"}
"""The output of programs at the head of a pipe."""
