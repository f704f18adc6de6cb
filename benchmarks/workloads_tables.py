"""Print the manual's three tables of the twenty networks, from the rows of `workloads.py`.

example:
  python benchmarks/workloads_tables.py
"""

import argparse
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import pandas as pd
from workloads_summary import BY_HAND, by_network, mean_ratio, speed_ups

DATA = Path(__file__).parent.parent / "data"
UNSTEADY_SPREAD = 0.1
"""A step gets an asterisk if the range of its turns is over this share of their median."""
MEANS = "mean speed-up without mednext"


def _line(cells: Iterable[object]) -> str:
    return "|" + "".join(f" {cell} |" if cell else " |" for cell in cells)


def _cell(value: float, form: str) -> str:
    return "" if pd.isna(value) else format(value, form)


def _step(row: Any, setup: str) -> str:
    if pd.isna(row["peak_mib", setup]):
        return ""
    mark = r"\*" if row["wall_spread", setup] > UNSTEADY_SPREAD else ""
    return f"{row['wall_ms', setup]:.0f}{mark} / {row['device_ms', setup]:.0f}"


def _mean(wide: Any, setup: str, peer: str = "default") -> str:
    return "{:.2f} / {:.2f}".format(*speed_ups(wide, setup, peer))


def eager(wide: Any) -> Iterator[list[str]]:
    setups = [*BY_HAND, "seer"]
    for network, row in wide.iterrows():
        yield [
            network,
            *(_step(row, setup) for setup in setups),
            f"{row['peak_mib', 'seer'] / row['peak_mib', 'default']:.2f}",
            f"{row['start_up_s', 'default']:.1f} / {row['start_up_s', 'seer']:.1f}",
            f"{row['conv_ms', 'seer'] / row['roofline_ms', 'seer']:.1f}",
        ]
    yield [MEANS, "", *(_mean(wide, setup) for setup in setups[1:]), "", "", ""]


def compiled(wide: Any) -> Iterator[list[str]]:
    for network, row in wide.iterrows():
        yield [network, _step(row, "compiled"), _step(row, "compiled+seer")]
    yield [MEANS, "", _mean(wide, "compiled+seer", "compiled")]


def start_up(wide: Any, other_cudnn: Any) -> Iterator[list[str]]:
    device, other = wide["device_ms"], other_cudnn["device_ms"]
    gains = 1 - device["hidden"] / device["default"], 1 - other["seer"] / other["default"]
    kept = pd.concat(gains, axis=1).div(1 - device["seer"] / device["default"], axis=0)
    seconds = wide["start_up_s"][["default", "benchmark", "seer", "hidden"]]
    seconds = seconds.assign(other=other_cudnn["start_up_s", "seer"]).dropna(subset="hidden")
    for network, row in seconds.iterrows():
        shares = [_cell(share, ".0%") for share in kept.loc[network]]
        yield [network, *shares, *(_cell(value, ".1f") for value in row)]
    means = {key: f"{mean_ratio(seconds[key] / seconds['benchmark']):.2f}" for key in seconds}
    yield ["mean share of `cudnn.benchmark`'s", "", "", *(means | {"benchmark": ""}).values()]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    for option, default in (
        ("--speed", "h100/workloads.csv"),
        ("--start-up", "h200/workloads-seer.csv"),
        ("--other-cudnn", "h200-cudnn-9.14/workloads-seer.csv"),
    ):
        parser.add_argument(option, default=DATA / default, help=f"default: data/{default}")
    args = parser.parse_args()
    order = pd.read_csv(args.speed)["network"].unique()
    wide, starts, other = (
        by_network(pd.read_csv(path)).reindex(order)
        for path in (args.speed, args.start_up, args.other_cudnn)
    )
    for table in (eager(wide), compiled(wide), start_up(starts, other)):
        print(*map(_line, table), sep="\n", end="\n\n")


if __name__ == "__main__":
    main()
