"""Build the two tables `operators` and `steps` from the files of measured cases."""

import gzip
import json
import random
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import pandas as pd

from seer.core.errors import InputError
from seer.core.format_version import newer_format
from seer.generation import zoo
from seer.measurement.tables.build import round_significant, with_schema
from seer.measurement.tables.io import (
    SMALLEST_FILES,
    Provenance,
    merge_provenance,
    read_table,
    write_shard,
)
from seer.network.operators import worker_pool
from seer.network.operators.attribution import AttributedLaunch
from seer.network.operators.calls import operands_text
from seer.network.operators.cases import PROGRAMS, OperatorCase, case_from_json
from seer.network.operators.lowering import DEPTHWISE, DeviceOp, OpLowering
from seer.parsing.shapes.kineto_times import KernelEvent, busy_us, first_of_wgrad, role_in_backward

BOTH_GRADIENTS = "convolution_both"
"""The operator of a row whose kernels cannot be divided between `dgrad` and `wgrad`."""

VALIDATION_FAMILIES = (
    "inception",
    "mnasnet",
    "vovnet",
    "darknet",
    "dpn",
    "mambaout",
    "inception3d",
)
"""These networks are not trained on. They serve for early stopping and for validation."""

MeasuredOp = tuple[DeviceOp, list[AttributedLaunch]]

_KEPT_SHARE = {
    **{"uniform_": 0.01, "fill_": 0.1, "randint": 0.1},
    **{"zeros": 0, "zeros_like": 0, "_foreach_add_": 0},
}
"""The share of these calls that is kept from programs, where most only fill the inputs.

The last three see only an optimizer's state, which says nothing about larger tensors.
"""


class OperatorTables(NamedTuple):
    """A row for each distinct device operation of a case, and a row for each case's whole step."""

    operators: pd.DataFrame
    steps: pd.DataFrame
    provenance: list[Provenance]


def is_validation_network(source: str) -> bool:
    network = zoo.networks().get(source.rpartition(":")[2])
    return network is not None and network.family in VALIDATION_FAMILIES


def _summed_us(launches: list[AttributedLaunch]) -> float:
    return sum(launch.duration_us for launch in launches)


def _role(launch: AttributedLaunch) -> str:
    """Return a launch's `DeviceOp.role` in a convolution, or "" if it belongs to a pass."""
    path = launch.operators.split(">")
    if "sum" in path or "add_" in path:
        return "bias"
    return "copy" if "copy_" in path else ""


def _split_gradients(
    launches: list[AttributedLaunch], is_native: bool
) -> dict[str, list[AttributedLaunch]]:
    """Divide a backward call's launches between its passes, or return {} if that is unclear."""
    if is_native:
        wgrad = [item for item in launches if "weight" in item.name.partition("<")[0]]
        return {"dgrad": [item for item in launches if item not in wgrad], "wgrad": wgrad}
    kernels = [
        KernelEvent(0, item.start_us, item.duration_us, role_in_backward(item.name))
        for item in launches
    ]
    i = first_of_wgrad(kernels, ())
    return {"dgrad": launches[:i], "wgrad": launches[i:]} if i else {}


def _assign_launches(ops: list[DeviceOp], launches: list[AttributedLaunch]) -> Iterator[MeasuredOp]:
    """Yield a call's device operations with their launches, where the trace is unambiguous."""
    if len(ops) == 1:
        yield ops[0], launches
        return
    roles: dict[str, list[AttributedLaunch]] = defaultdict(list)
    for launch in launches:
        roles[_role(launch)].append(launch)
    passes, pass_launches = [op for op in ops if op.conv], roles.pop("", [])
    if len(passes) == 1:
        roles[passes[0].role] = pass_launches
    elif passes:
        first = passes[0]
        split = _split_gradients(pass_launches, first.call.name.startswith(DEPTHWISE))
        roles |= split
        if not split:
            yield first._replace(call=first.call._replace(name=BOTH_GRADIENTS)), pass_launches
    counts = Counter(op.role for op in ops)
    yield from (
        (item, roles[item.role]) for item in ops if counts[item.role] == 1 and roles[item.role]
    )


def measured_ops(record: dict[str, Any]) -> Iterator[MeasuredOp]:
    """Yield a case's operations, each from its fastest run: other processes can only slow it."""
    dtype, texts, lost = record["case"]["dtype"], record["texts"], set(record["lost"])
    lowering = OpLowering("fp32" if dtype == "fp32" else "float32")
    for i, call in enumerate(record["calls"]):
        runs = [
            [AttributedLaunch(texts[name], texts[path], *times) for name, path, *times in run[i]]
            for run_index, run in enumerate(record["passes"])
            if i < len(run) and run[i] and f"{run_index}/{i}" not in lost
        ]
        ops = lowering.lower(call)
        if ops and runs:
            yield from _assign_launches(ops, min(runs, key=_summed_us))


def _operator_rows(case: OperatorCase, record: dict[str, Any]) -> Iterator[dict[str, Any]]:
    times: dict[tuple[str, str, float], list[list[AttributedLaunch]]] = defaultdict(list)
    rng = random.Random(case.name)
    for op, launches in measured_ops(record):
        name = op.call.name
        is_dropped = case.source in PROGRAMS and rng.random() > _KEPT_SHARE.get(name, 1)
        if not is_dropped:
            times[name, operands_text(op.call), op.cold_share].append(launches)
    for (name, operands, cold_share), calls in times.items():
        time_us = median(map(_summed_us, calls))
        yield {
            **{"case": case.name, "operator": name, "operands": operands, "cold": cold_share},
            **{"calls": len(calls), "time_us": round_significant(time_us, 3)},
            "overlap": round(1 - median(map(busy_us, calls)) / time_us, 1) + 0.0,
        }


def _step_row(case: OperatorCase, record: dict[str, Any]) -> dict[str, Any]:
    row = {"case": case.name, **case._asdict(), "input": "x".join(map(str, case.input))}
    del row["gib"]
    row |= {key: record.get(key) for key in ("peak_bytes", "host_us", "wall_us", "failure")}
    if steps := [step for step in record.get("steps", ()) if step["launches"] and not step["lost"]]:
        fastest = min(steps, key=lambda step: step["device_us"])
        row |= {key: fastest[key] for key in ("device_us", "busy_us", "launches")}
        row["spread"] = round(max(step["device_us"] for step in steps) / row["device_us"] - 1, 3)
    if "calls" in record and case.source not in PROGRAMS:
        lowering = OpLowering()
        ops = [op for call in record["calls"] for op in lowering.lower(call)]
        row |= {"operators": len(record["calls"]), "pieces": len(ops)}
        row["passes"] = sum(op.conv is not None for op in ops)
    return row


def read_record(path: Path) -> dict[str, Any]:
    """Read the file of one measured case."""
    record: dict[str, Any] = json.loads(gzip.decompress(path.read_bytes()))
    if record["format"] > worker_pool.FORMAT:
        raise newer_format(path, "case", record["format"], worker_pool.FORMAT)
    return record


def build(folders: Sequence[Path]) -> OperatorTables:
    """Build the tables from the folders of `seer operators measure`, which must be of one GPU."""
    paths = [path for folder in folders for path in sorted(folder.glob(f"*{worker_pool.SUFFIX}"))]
    operators: list[dict[str, Any]] = []
    steps, provenance = [], []
    for path in paths:
        try:
            record = read_record(path)
            case = case_from_json(record["case"])
            steps.append(_step_row(case, record))
            if "calls" in record:
                operators += _operator_rows(case, record)
            if "failure" not in record:
                provenance.append((path, record["about"]))
        except InputError:
            raise
        except (
            ValueError,
            TypeError,
            LookupError,
            EOFError,
            zlib.error,
            gzip.BadGzipFile,
        ) as error:
            raise InputError(f"{path} is damaged: {type(error).__name__}: {error}") from error
    if not provenance:
        raise InputError(f"no measured case in {', '.join(map(str, folders))}")
    return OperatorTables(
        with_schema(pd.DataFrame(operators, dtype=object), "operators"),
        with_schema(pd.DataFrame(steps, dtype=object), "steps"),
        merge_provenance(provenance),
    )


def write(folder: Path, tables: OperatorTables) -> None:
    """Write the tables. Raise InputError if that would lose cases that the folder has."""
    if (path := folder / "steps.parquet").is_file():
        existing = read_table(path, "steps")
        merge_provenance(
            [(path, entry) for entry in existing.provenance] + [("a case", tables.provenance[0])]
        )
        if lost := set(existing.frame["case"]) - set(tables.steps["case"]):
            raise InputError(
                f"{path} holds {len(lost)} cases that would be lost: give their folder too, or "
                "choose another --out"
            )
    frames = {"operators": tables.operators, "steps": tables.steps}
    write_shard(folder, frames, tables.provenance, compression_level=SMALLEST_FILES)


def read(*folders: Path) -> OperatorTables:
    """Read the tables in folders of one GPU. A case that several have comes from the first."""
    operators, steps, provenance = [], [], []
    seen: set[str] = set()
    for folder in folders:
        rows, cases = (
            read_table(folder / f"{name}.parquet", name) for name in OperatorTables._fields[:2]
        )
        operators.append(rows.frame[~rows.frame["case"].isin(seen)])
        steps.append(cases.frame[~cases.frame["case"].isin(seen)])
        provenance += [(folder, entry) for entry in cases.provenance]
        seen.update(cases.frame["case"])
    return OperatorTables(
        pd.concat(operators, ignore_index=True),
        pd.concat(steps, ignore_index=True),
        merge_provenance(provenance),
    )
