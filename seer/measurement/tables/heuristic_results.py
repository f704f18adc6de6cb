"""Write answers.parquet, the table of cuDNN's heuristic results for untimed problems."""

from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from seer.core.errors import InputError
from seer.core.heuristic_result import HeuristicResult
from seer.core.problem import to_row
from seer.measurement.tables.io import SMALLEST_FILES, Provenance, write_shard
from seer.measurement.tables.schema import COLUMNS, WORKSPACES

_KEPT_BITS = 7


def _rounded_up(size: int) -> int:
    """Round a workspace size up by less than 2%, which halves the file's size."""
    step = 1 << max(0, size.bit_length() - _KEPT_BITS)
    return -(-size // step) * step


def refuse_earlier_survey(folder: Path) -> None:
    if (table := folder / "answers.parquet").exists():
        raise InputError(f"{table} holds an earlier survey: choose another --out")


def write_heuristic_results(
    folder: Path, results: Sequence[HeuristicResult], provenance: Provenance
) -> None:
    """Write one row for each result to `folder/answers.parquet`."""
    rows = [
        {
            **to_row(result.conv),
            **{WORKSPACES[algo]: _rounded_up(size) for algo, size in result.workspaces.items()},
            "listed": " ".join(result.listed),
            "runs": None if result.runs is None else " ".join(result.runs),
        }
        for result in results
    ]
    types = COLUMNS["answers"]
    frame = pd.DataFrame(rows, columns=list(types), dtype=object).astype(types)
    if results and results[0].listed_workspaces is not None:
        sizes = (map(_rounded_up, result.listed_workspaces or ()) for result in results)
        frame["listed_workspaces"] = [" ".join(map(str, row)) for row in sizes]
    # Similar rows compress better when they are adjacent.
    frame = frame.sort_values(["pass", "dtype", "layout", "t", "r", "s", "groups", "c", "k", "w"])
    write_shard(folder, {"answers": frame}, [provenance], compression_level=SMALLEST_FILES)
