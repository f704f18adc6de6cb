"""Writing, reading and merging shards, and the shards in data/."""

import csv
import json
import re

import pandas as pd
import pyarrow.parquet as pq
import pytest

from seer.core.io.parquet_rows import FORMAT, METADATA_KEY
from seer.core.io.problems import open_problems
from seer.core.launch import COUNTERS
from seer.core.problem import problem_id
from seer.core.records import KernelRecord, Measurement, SensorExtremes
from seer.cuda.gpus import OCCUPANCY_LIMITS
from seer.measurement.tables.build import MeasuredProblem, build_tables
from seer.measurement.tables.io import read_table, write_shard
from seer.measurement.tables.schema import COLUMNS, KEY
from tests.conftest import ROOT, assert_refused, read_shard
from tests.fakes.runs import layer

PROVENANCE = {
    "gpu": "Fake",
    "device_name": "NVIDIA Fake",
    "capability": [9, 0],
    "sm_count": 132,
    "l2_bytes": 1 << 20,
    "memory_bytes": 1 << 30,
    "cudnn_version": "9.19.0",
    "method": {"profiler": "cupti"},
}
DATA = sorted(set((ROOT / "data").rglob("*.parquet")) - set((ROOT / "data").rglob("sweep*")))
PRIVATE = re.compile(
    r"(?<![\w/])/(?:home|root|tmp|work|usr|opt|var|mnt|Users)/|[A-Z]:\\|GPU-[0-9a-f]{8}-"
    r"|\w@\w+\.|localhost|\w\.(?:internal|local|com|net|org)\b|(?i:host_?name)"
)


def kernel(name, duration_ns):
    counters = dict.fromkeys(COUNTERS, 1.5) if name == "counted" else {}
    kind = "memset" if name == "memset" else "kernel"
    return KernelRecord(kind, name, 1, duration_ns, 4, 2, 1, 128, 1, 1, 64, 2048, counters)


def timed(time_us=12.3456, candidate="GEMM", **fields):
    kernels = [kernel("memset", 9000), kernel("main", 2345), kernel("tail", 100)]
    return Measurement(candidate, time_us=time_us, repeats=5, kernels=kernels, **fields)


def tables_of(batches=(1,), rows=None, extras=None, counts=False, **provenance_changes):
    if rows is None:
        rows = [timed(workspace_bytes=2**40 + 1), Measurement("eng0", "unsupported", 'a "b", c')]
    measured = [
        MeasuredProblem(layer(n), {None: extras or {}}, SensorExtremes(1980), rows) for n in batches
    ]
    return build_tables(measured, {**PROVENANCE, **provenance_changes}, counts)


def shard(folder, *arguments, rows=None, extras=None, counts=False, **provenance_changes):
    write_shard(
        folder,
        tables_of(*arguments, rows=rows, extras=extras, counts=counts, **provenance_changes),
        [{**PROVENANCE, **provenance_changes}],
    )
    return folder


def counters_shard(folder, **provenance_changes):
    return shard(
        folder,
        rows=[Measurement("GEMM", kernels=[kernel("counted", 5)])],
        counts=True,
        **provenance_changes,
    )


@pytest.fixture
def merge(cli, tmp_path):
    return lambda *arguments: cli("tables", *arguments, "--out", tmp_path / "out")


@pytest.mark.parametrize("batches", [(1, 2), ()])
def test_a_shard_reads_back_as_it_was_written(tmp_path, batches):
    tables = tables_of(batches, extras={"id": "007", "empty": ""})
    write_shard(tmp_path, tables, [PROVENANCE], "a note")
    for name, frame in tables.items():
        table = read_table(tmp_path / f"{name}.parquet", name)
        pd.testing.assert_frame_equal(table.frame, frame, check_dtype=False)
        assert table.frame.dtypes[list(COLUMNS[name])].astype(str).to_dict() == COLUMNS[name]
        assert table[1:] == ([PROVENANCE], "a note")


def test_times_are_rounded_and_sizes_are_exact(tmp_path):
    rows, kernels = read_shard(shard(tmp_path)), read_shard(tmp_path, "kernels")
    assert (rows["time_us"][0], rows["workspace_bytes"][0]) == (12.3, 2**40 + 1)
    assert list(kernels["duration_ns"]) == [9000, 2340, 100]
    assert list(kernels["main"]) == [False, True, False]


def rewritten(change):
    def damage(path):
        table = pq.read_table(path)
        metadata = change(json.loads(table.schema.metadata[METADATA_KEY]))
        encoded = None if metadata is None else {METADATA_KEY: json.dumps(metadata)}
        pq.write_table(table.replace_schema_metadata(encoded), path)

    return damage


def changed(**fields):
    return rewritten(lambda metadata: {**metadata, **fields})


def flip_a_bit_of_a_time(path):
    column = (
        pq.read_metadata(path).row_group(0).column(list(COLUMNS["measurements"]).index("time_us"))
    )
    content = bytearray(path.read_bytes())
    content[column.data_page_offset - 2] ^= 1
    path.write_bytes(content)


DAMAGES = {
    "empty": (lambda path: path.write_bytes(b""), "not a Parquet table"),
    "cut off": (lambda path: path.write_bytes(path.read_bytes()[:-100]), "damaged"),
    "one bit": (flip_a_bit_of_a_time, "damaged"),
    "predictions": (lambda path: path.write_text("time_us,low_us,high_us\n"), "predictions"),
    "a column less": (
        lambda path: pq.write_table(pq.read_table(path).drop_columns("time_us"), path),
        "no column time_us",
    ),
    "another table": (lambda path: path.with_stem("kernels").replace(path), "holds kernels"),
    "no metadata": (rewritten(lambda metadata: None), "not a Parquet table that"),
    "no object": (rewritten(lambda metadata: [1]), "no format version"),
    "no format": (changed(format="1"), "no format version"),
    "newer": (changed(format=FORMAT + 1), "upgrade seer"),
    "no provenance": (changed(provenance=[]), "which GPU"),
    "incomplete provenance": (changed(provenance=[{"gpu": "Fake"}]), "which GPU"),
    "a list as provenance": (changed(provenance=[list(PROVENANCE)]), "which GPU"),
}


@pytest.mark.parametrize("name", DAMAGES)
def test_a_damaged_or_newer_table_is_refused(merge, tmp_path, name):
    damage, words = DAMAGES[name]
    path = shard(tmp_path / "a") / "measurements.parquet"
    damage(path)
    assert_refused(merge(tmp_path / "a"), str(path), words)
    assert not (tmp_path / "out").exists()


def test_merging_keeps_each_row_once_with_its_kernels(merge, tmp_path):
    shard(tmp_path / "in" / "a", (1, 2), extras={"id": "mine"})
    shard(tmp_path / "in" / "deep" / "b", (2, 3), rows=[timed(50)])
    shard(tmp_path / "in" / "c", (1,), rows=[timed(70)], method={"profiler": "nsys"})
    assert merge(tmp_path / "in", tmp_path / "in" / "a").returncode == 0
    rows, provenance, _ = read_table(tmp_path / "out" / "measurements.parquet", "measurements")
    gemm = rows[rows["candidate"] == "GEMM"].fillna({"id": ""})
    assert gemm[["n", "profiler", "time_us", "id"]].to_numpy().tolist() == [
        [1, "cupti", 12.3, "mine"],
        [2, "cupti", 12.3, "mine"],
        [1, "nsys", 70, ""],
        [3, "cupti", 50, ""],
    ]
    assert len(provenance) == 2
    assert list(read_shard(tmp_path / "out", "kernels").groupby(list(KEY)).size()) == [3] * 4


IN_MERGE_PRIORITY = [
    timed(1, status="wrong"),
    timed(2),
    timed(3, flags=["busy_gpu"]),
    Measurement("GEMM", "skipped"),
]


@pytest.mark.parametrize("index", range(3))
@pytest.mark.parametrize("names", ["ab", "ba"])
def test_of_two_rows_the_better_priority_stays_whichever_shard_is_first(
    merge, tmp_path, index, names
):
    for name, row in zip(names, IN_MERGE_PRIORITY[index:], strict=False):
        shard(tmp_path / name, rows=[row])
    assert merge(tmp_path / "a", tmp_path / "b").returncode == 0
    assert list(read_shard(tmp_path / "out")["time_us"]) == [index + 1]
    assert len(read_shard(tmp_path / "out", "kernels")) == 3


@pytest.mark.parametrize(
    "other", [{"device_name": "NVIDIA Fake PCIe"}, {"cudnn_version": "9.20.0"}]
)
@pytest.mark.parametrize("make", [shard, counters_shard])
def test_gpus_and_cudnn_versions_are_never_mixed(merge, tmp_path, other, make):
    done = merge(shard(tmp_path / "a"), make(tmp_path / "b", **other))
    assert_refused(done, *other.values(), "never merged")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("key", "values"),
    [
        ("driver_version", ("575.5", "580.9")),
        ("cuda_version", ("12.9", "13.0")),
        ("sm_count", (1, 2)),
    ],
)
def test_other_differences_between_shards_are_told_and_kept(merge, tmp_path, key, values):
    shards = [shard(tmp_path / f"{n}", (n,), **{key: value}) for n, value in enumerate(values, 1)]
    assert "warning" not in merge(shards[0]).stderr
    assert "differ in {} ({}, {})".format(key, *values) in merge(*shards).stderr
    merged = read_table(tmp_path / "out" / "measurements.parquet", "measurements")
    assert tuple(entry[key] for entry in merged.provenance) == values


SXM = {"gpu": "H100", "device_name": "NVIDIA H100 80GB HBM3", "memory_bytes": 85_017_493_504}
PLAIN = SXM | {"device_name": "NVIDIA H100", "memory_bytes": 84_929_347_584}
PCIE = SXM | {"gpu": "H100-PCIe", "device_name": "NVIDIA H100 PCIe", "sm_count": 114}
LARGER = {"memory_bytes": 99_875_094_528}
SLICE = {"sm_count": 60, "memory_bytes": 42_278_584_320}


@pytest.mark.parametrize(
    ("first", "second"),
    [(PLAIN, SXM), (PLAIN | {"sm_count": 114}, PCIE), (PLAIN | SLICE, PLAIN | SLICE)],
)
def test_a_plain_h100_is_merged_with_the_same_gpu(merge, tmp_path, first, second):
    done = merge(shard(tmp_path / "a", (1,), **first), shard(tmp_path / "b", (2,), **second))
    assert (done.returncode, "warning" in done.stderr) == (0, False)
    rows, provenance, _ = read_table(tmp_path / "out/measurements.parquet", "measurements")
    assert (set(rows["n"]), set(rows["gpu"])) == ({1, 2}, {second["gpu"]})
    assert {entry["device_name"] for entry in provenance} == {second["device_name"]}


@pytest.mark.parametrize("other", [SXM, PLAIN, PLAIN | {"sm_count": 16}])
@pytest.mark.parametrize("properties", [{"sm_count": 114}, LARGER, SLICE])
def test_a_plain_h100_is_not_merged_with_another_variant(merge, tmp_path, other, properties):
    shards = shard(tmp_path / "a", **other), shard(tmp_path / "b", **PLAIN | properties)
    assert_refused(merge(*shards), "never merged")


def test_another_gpus_rows_for_the_same_problems_are_not_replaced(merge, tmp_path):
    shard(tmp_path / "out", device_name="NVIDIA Other")
    assert_refused(merge(shard(tmp_path / "a")), "never merged")


def test_a_shard_is_merged_into_and_never_thinned_in_place(cli, merge, tmp_path):
    out, thin = shard(tmp_path / "out"), tmp_path / "thin"
    before = read_shard(out, "kernels")
    assert cli("tables", out, "--out", thin, "--kernel-share", 0).returncode == 0
    assert_refused(merge(out, "--kernel-share", 0), "kernels.parquet would be written over")
    assert_refused(merge(thin, out), "2 kernels that would be lost")
    assert merge(out, thin, "--csv").returncode == 0
    assert read_shard(out, "kernels").equals(before)


def test_counters_that_the_shards_lack_stay(merge, tmp_path):
    counted = [Measurement("FFT", kernels=[kernel("counted", 5)])]
    shard(tmp_path / "out", rows=counted, counts=True)
    assert merge(counters_shard(tmp_path / "a")).returncode == 0
    assert list(read_shard(tmp_path / "out", "counters")["candidate"]) == ["FFT", "GEMM"]


def test_a_table_left_by_another_gpu_is_not_joined(merge, tmp_path):
    counters_shard(tmp_path / "out", device_name="NVIDIA Other")
    assert_refused(merge(shard(tmp_path / "a")), "counters.parquet", "never merged")
    counters_shard(tmp_path / "out")
    assert merge(tmp_path / "a").returncode == 0


def test_the_reason_for_no_counters_lasts_until_there_are_some(merge, tmp_path):
    write_shard(tmp_path / "none", build_tables([], {}, reads_counters=True), [], "no privileges")
    found = []
    for other in (shard(tmp_path / "a"), counters_shard(tmp_path / "b")):
        assert merge(tmp_path / "none", other).returncode == 0
        table = read_table(tmp_path / "out" / "counters.parquet", "counters")
        found.append((list(table.frame["dram_read_sectors"]), table.note))
    assert found == [([], "no privileges"), ([1.5], None)]


def test_a_kernel_share_keeps_every_main_kernel_and_a_nested_sample(merge, tmp_path):
    source, whole = shard(tmp_path / "a", range(1, 201)), []
    for share in ("0", "25%", "0.5", "1"):
        assert merge(source, "--kernel-share", share).returncode == 0
        kernels = read_shard(tmp_path / "out", "kernels")
        assert kernels["main"].sum() == 200
        sizes = kernels.groupby("problem_id").size()
        assert set(sizes) <= {1, 3}
        whole.append(set(sizes.index[sizes == 3]))
    assert set() == whole[0] < whole[1] < whole[2] < whole[3]
    assert [len(ids) for ids in whole] == pytest.approx([0, 50, 100, 200], abs=15)
    assert read_shard(tmp_path / "out").equals(read_shard(source))


def test_csv_holds_the_same_rows_and_is_a_table_of_problems(merge, tmp_path):
    assert merge(shard(tmp_path / "a"), "--csv").returncode == 0
    with (tmp_path / "out" / "measurements.csv").open(newline="") as file:
        ran, refused = csv.DictReader(file)
    assert list(ran) == list(COLUMNS["measurements"])
    assert (ran["time_us"], ran["workspace_bytes"], ran["d"]) == ("12.3", str(2**40 + 1), "")
    assert (refused["time_us"], refused["reason"]) == ("", 'a "b", c')
    for name in ("measurements.csv", "measurements.parquet"):
        with open_problems(tmp_path / "out" / name) as table:
            read = [(problem_id(row.conv), row.candidate) for row in table]
        assert read == [(ran["problem_id"], "GEMM"), (ran["problem_id"], "eng0")]


def test_the_projects_data_is_small():
    assert DATA
    assert sum(path.stat().st_size for path in (ROOT / "data").rglob("*")) < 80 << 20


@pytest.mark.parametrize("text", ["at /home/ada/x.so", "gpu-7.corp.internal", "GPU-0123abcd-1"])
def test_private_details_would_be_noticed(text):
    assert PRIVATE.search(text)


@pytest.mark.parametrize("path", DATA, ids=lambda path: str(path.relative_to(ROOT)))
def test_each_of_the_projects_tables_opens_and_tells_nothing_of_its_machine(path):
    frame, provenance, _ = read_table(path, path.stem)
    user_columns = ["dataset"] * path.match("h100-paper/measurements.parquet")
    user_columns += ["listed_for"] * path.match("h100-borrowed/measurements.parquet")
    assert list(frame) == [*COLUMNS[path.stem], *user_columns]
    assert set(pq.read_schema(path).metadata) == {METADATA_KEY}
    recorded = {"driver_version", "cuda_version", "seer_version", *PROVENANCE}
    if path.stem == "answers":
        recorded = {"seer_version", "variants", *PROVENANCE} - {"method"}
    if path.stem in ("operators", "steps"):
        recorded = (recorded | {"torch_version", "profiler"}) - {"driver_version", "method"}
    optional = {"profiler_version", *OCCUPANCY_LIMITS}
    assert {key for entry in provenance for key in entry} - optional == recorded
    texts = [json.dumps(provenance)]
    for column in frame.select_dtypes("string"):
        texts += frame[column].dropna().unique().tolist()
    assert [word for word in set(" ".join(texts).split()) if PRIVATE.search(word)] == []
    if path.stem == "measurements":
        assert not frame.duplicated(list(KEY)).any()
        ran = frame["status"].isin(["ok", "wrong"])
        assert (frame["time_us"][ran] > 0).all()
        assert frame["reason"][~ran].notna().all()
