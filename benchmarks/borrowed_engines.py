"""Check on an H100 whether the engines of Ampere and Ada run there, and with which kernels.

`list` needs cuDNN but no GPU. It writes problems with the engines that cuDNN lists first for these
architectures, and with the H100's own first one. `seer measure` times them, and `check` prints:

- the share of each architecture's engines that ran;
- of those, the share whose main kernel is not one of Hopper's, by its name, and the share that
  also needs the workspace of its own architecture's plan. Both suggest that the kernel is the same,
  which only that other GPU could prove;
- for those that pass both, their median time over that of the H100's first engine, the share that
  the H100's model can time, and its error on them.

The tables are ordinary measurements of the H100. A model that is trained with them times more of
these engines, and seer/prediction/listed_engines.py carries those times over.

examples:
  scripts/gpu-runs borrowed-engines
  python benchmarks/borrowed_engines.py check data/h100-borrowed
"""

import argparse
import re
import sys
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from seer.cli.options import int_between
from seer.core.io.output import write_rows
from seer.core.problem import COLUMNS, as_cudnn_runs_it, to_row
from seer.cuda import cudnn
from seer.cuda.deviceless import ARCHITECTURES, DevicelessGraph, describe_device
from seer.generation.sets import generate
from seer.measurement.deviceless_query import buildable
from seer.prediction.lookup import choose_model
from seer.training.dataset import load_dataset, load_kernels
from seer.training.evaluate import with_predictions
from seer.training.launches import with_launches

HOPPER = "9.0"
LEADING = {HOPPER: 1, "8.0": 3, "8.6": 3, "8.9": 3}
"""How many engines are taken from the head of each architecture's list."""
LIST_COLUMNS = (*COLUMNS, "candidate", "source", "listed_for")
SAME_WORKSPACE_BYTES = 1024
_OF_HOPPER = re.compile(r"sm_?90|nvjet|hopper|gmma|cutlass3x", re.IGNORECASE)


def listed_rows(count: int) -> Iterator[tuple[object, ...]]:
    """Yield a row for each problem and engine. `listed_for` holds `ARCHITECTURE:WORKSPACE`s."""
    cudnn.preload_dependencies()
    devices = {
        name: describe_device(ARCHITECTURES[tuple(map(int, name.split(".")))]) for name in LEADING
    }
    for sample in generate("networks", count, 117):
        listed_for: dict[str, list[str]] = {}
        for name, device in devices.items():
            graph = DevicelessGraph(as_cudnn_runs_it(sample.conv), device)
            for config, size in islice(buildable(graph), LEADING[name]):
                listed_for.setdefault(str(config.engine), []).append(f"{name}:{size}")
        for engine, entries in listed_for.items():
            yield *to_row(sample.conv).values(), engine, sample.source, " ".join(entries)


def checked_rows(tables: Path) -> Iterator[tuple[object, ...]]:
    dataset = load_dataset([tables])
    rows = with_predictions(choose_model("H100", None, "engine"), dataset, dataset.rows)
    rows = with_launches(rows, load_kernels([tables]))
    rows = rows.assign(entry=rows["listed_for"].str.split()).explode("entry", ignore_index=True)
    rows[["architecture", "planned_bytes"]] = rows["entry"].str.split(":", expand=True)
    is_own = rows["architecture"] == HOPPER
    own_us = rows[is_own & rows["timed"]].groupby("problem_id")["time_us"].min()
    for architecture, engines in rows[~is_own].groupby("architecture"):
        ran = engines[engines["timed"] & engines["kernel"].notna()]
        older = ran[~ran["kernel"].str.contains(_OF_HOPPER).astype(bool)]
        difference = older["workspace_bytes"].astype(float) - older["planned_bytes"].astype(float)
        same = older[difference.abs() <= SAME_WORKSPACE_BYTES]
        shares = (
            engines["timed"].mean(),
            *(len(part) / max(len(ran), 1) for part in (older, same)),
            same["seer_time_us"].notna().mean(),
            (same["seer_time_us"] / same["time_us"] - 1).abs().mean(),
        )
        slowdown = (same["time_us"] / same["problem_id"].map(own_us)).median()
        yield architecture, len(engines), *(f"{share:.1%}" for share in shares), f"{slowdown:.2f}"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    steps = parser.add_subparsers(dest="step", required=True)
    steps.add_parser("list").add_argument("--count", type=int_between(1), default=1200)
    steps.add_parser("check").add_argument("tables", type=Path, help="what `seer measure` wrote")
    args = parser.parse_args()
    if args.step == "list":
        write_rows(LIST_COLUMNS, listed_rows(args.count), "csv", sys.stdout)
    else:
        columns = ["architecture", "engines", "ran", "older_kernel", "and_workspace"]
        columns += ["modelled", "error", "slowdown"]
        write_rows(columns, checked_rows(args.tables), "table", sys.stdout)


if __name__ == "__main__":
    main()
