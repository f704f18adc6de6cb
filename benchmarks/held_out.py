"""Score a model on each held-out network, and its intervals for each dimension and pass.

With --beside, two models' picks are also compared on the problems where both were measured. A pick
that was never measured gives way to the next, which would count against the newer model.

example:
  python benchmarks/held_out.py data/h100 --model my-model --beside seer/models/h100
"""

import argparse
from pathlib import Path

import pandas as pd

from seer.core.candidates import LEVELS
from seer.core.records import Status
from seer.generation.splits import HELD_OUT_NETWORKS
from seer.training.dataset import Dataset, load_dataset
from seer.training.evaluate import model_for, with_predictions
from seer.training.scores import error_scores, in_pick_order, slowdown_scores


def predicted(dataset: Dataset, folder: str | None, split: str, level: str) -> pd.DataFrame:
    rows = dataset.rows
    model, _ = model_for(dataset, None, folder, level)
    return with_predictions(model, dataset, rows.query("split == @split and level == @level"))


def picks(rows: pd.DataFrame, order: str) -> pd.DataFrame:
    return in_pick_order(rows, order).drop_duplicates("problem").set_index("problem")


def networks(rows: pd.DataFrame) -> pd.DataFrame:
    """Return the total time of seer's picks over that of cuDNN's, for each network's layers."""
    source = rows.groupby("problem")["source"].first()
    seer_us, cudnn_us = (picks(rows, order)["time_us"] for order in ("seer_order", "cudnn_rank"))
    times = pd.DataFrame({"seer": seer_us, "cudnn": cudnn_us, "network": source}).dropna()
    totals = times[times["network"].isin(HELD_OUT_NETWORKS)].groupby("network")
    return pd.DataFrame(
        {"layers": totals.size(), "over cuDNN": totals["seer"].sum() / totals["cudnn"].sum()}
    )


def coverage(timed: pd.DataFrame) -> pd.DataFrame:
    """Return the share of times inside the 90% interval, by dimension and pass."""
    inside = timed["time_us"].between(timed["seer_low_us"], timed["seer_high_us"])
    return inside.groupby([timed["ndim"], timed["pass"]]).mean().unstack()


def paired(tables: dict[str, pd.DataFrame]) -> pd.DataFrame:
    """Score each model's times, and its picks where every model's first pick was tried."""
    tried = [
        set(rows.loc[(rows["seer_order"] == 1) & (rows["status"] != Status.SKIPPED), "problem"])
        for rows in tables.values()
    ]
    scores = {}
    for name, rows in tables.items():
        shared = picks(rows[rows["problem"].isin(set.intersection(*tried))], "seer_order")
        timed = rows[rows["timed"] & rows["seer_time_us"].notna()]
        error = error_scores(timed["seer_time_us"], timed["time_us"])["error"]
        scores[name] = {**slowdown_scores(shared["slowdown"]), "error": error}
    return pd.DataFrame.from_dict(scores, orient="index")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("tables", type=Path, nargs="+")
    parser.add_argument("--model", help="default: that of the tables' GPU")
    parser.add_argument("--beside", metavar="MODEL")
    parser.add_argument("--split", choices=("test", "validation"), default="test")
    args = parser.parse_args()
    dataset = load_dataset(args.tables)
    for level in LEVELS:
        rows = predicted(dataset, args.model, args.split, level)
        reports = {
            "in the 90% interval": coverage(rows[rows["timed"]].dropna(subset="seer_low_us"))
        }
        if args.split == "test":
            reports["held-out networks"] = networks(rows)
        if args.beside:
            other = predicted(dataset, args.beside, args.split, level)
            reports["on the same problems"] = paired({"model": rows, "beside": other})
        for title, table in reports.items():
            print(f"{level}, {title}:\n{table.round(4).to_string()}\n")


if __name__ == "__main__":
    main()
