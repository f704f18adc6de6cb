"""Print, as problems for `seer measure`, a model's top engines that the test split has not tried.

A pick without a time gives way to the next when a model is scored. So after a rebuild, measure
these and add them to the tables.

example:
  python benchmarks/untimed_picks.py data/h100
"""

import argparse
import sys
from collections.abc import Iterator
from pathlib import Path

from seer.core.io.output import write_rows
from seer.core.problem import COLUMNS
from seer.prediction.model import Model
from seer.prediction.ranking import Constraints, estimate_candidates
from seer.training.active_learning import PICKS
from seer.training.dataset import Dataset, load_dataset
from seer.training.evaluate import model_for

PROBLEM_COLUMNS = [*COLUMNS, "source"]


def untimed_picks(model: Model, dataset: Dataset) -> Iterator[tuple[int, list[object]]]:
    """Yield each such engine's rank, and its problem's cells followed by its name."""
    rows = dataset.rows.query("split == 'test' and level == 'engine'")
    tried = set(rows.query("status != 'skipped'")[["problem", "candidate"]].itertuples(index=False))
    problems = rows.groupby("problem")[PROBLEM_COLUMNS].first().astype(object)
    for problem, *cells in problems.where(problems.notna(), None).itertuples():
        conv = dataset.convs[problem]
        (ranking,) = estimate_candidates(model, Constraints("engine"), [conv], [()])
        for rank, pick in enumerate(ranking.estimates[:PICKS], 1):
            if (problem, pick.candidate) not in tried:
                yield rank, [*cells, pick.candidate]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("tables", type=Path, nargs="+")
    parser.add_argument("--model", help="default: that of the tables' GPU")
    args = parser.parse_args()
    dataset = load_dataset(args.tables)
    model, _ = model_for(dataset, None, args.model, "engine")
    picks = list(untimed_picks(model, dataset))
    write_rows([*PROBLEM_COLUMNS, "candidate"], (row for _, row in picks), "csv", sys.stdout)
    firsts = sum(rank == 1 for rank, _ in picks)
    print(f"{len(picks)} engines, of which {firsts} are first picks", file=sys.stderr)


if __name__ == "__main__":
    main()
