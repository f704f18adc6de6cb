"""The procedure of `seer measure --level rewrite`, which writes the table of rewrites."""

import time
from collections.abc import Sequence
from itertools import takewhile
from pathlib import Path
from typing import Any

import pandas as pd
import torch

from seer.core.problem import Conv, problem_id, to_row
from seer.core.version import __version__
from seer.cuda.gpus import GpuInfo, gpu_provenance
from seer.measurement.progress import progress
from seer.measurement.tables.build import with_schema
from seer.measurement.tables.io import (
    StoredTable,
    merge_provenance,
    read_table,
    write_shard,
)
from seer.torch import cuda
from seer.torch.gpus import open_handle
from seer.torch.rewriting.survey import survey

TABLE = "rewrites"
_SAVE_INTERVAL_S = 10


def measure_rewrites(
    problems: Sequence[Conv],
    gpu: GpuInfo,
    folders: Sequence[Path],
    budget_s: float | None,
    timeout_s: float,
) -> pd.DataFrame:
    """Add to the table the problems that it lacks, and return its rows.

    The table is kept in all `folders`, and continues from the rows that any of them has.
    """
    with cuda.on_device(gpu.ordinal):
        version = open_handle(gpu.ordinal).library.version
    origin = {**gpu_provenance(gpu), "cudnn_version": version, "seer_version": __version__}
    origin["pytorch_version"] = str(torch.__version__)
    paths = [path for folder in folders if (path := folder / f"{TABLE}.parquet").is_file()]
    earlier: dict[object, StoredTable] = {path: read_table(path, TABLE) for path in paths}
    entries = [(path, entry) for path, table in earlier.items() for entry in table.provenance]
    provenance = merge_provenance([*entries, ("this machine", origin)])
    rows: list[dict[str, Any]] = []

    def save() -> pd.DataFrame:
        frames = [
            *(table.frame for table in earlier.values()),
            with_schema(pd.DataFrame(rows), TABLE),
        ]
        frame = pd.concat(frames, ignore_index=True).drop_duplicates()
        for folder in folders:
            write_shard(folder, {TABLE: frame}, provenance)
        return frame

    done = set(save()["problem_id"])
    left = [problem for problem in problems if problem_id(problem) not in done]
    start = saved_at = time.monotonic()
    in_time = takewhile(lambda _: not budget_s or time.monotonic() < start + budget_s, left)
    try:
        with progress("measuring", len(left), "problems") as show:
            for count, (problem, timings) in enumerate(survey(gpu.ordinal, in_time, timeout_s), 1):
                cells = {"problem_id": problem_id(problem), **to_row(problem)}
                rows += [cells | timing._asdict() for timing in timings]
                show(count, len(rows))
                if time.monotonic() > saved_at + _SAVE_INTERVAL_S:
                    save()
                    saved_at = time.monotonic()
    finally:
        frame = save()
    return frame
