"""Sum up the rows that `workloads.py` has printed, for each GPU and cuDNN among them.

Means are geometric. Those of speed-ups leave out MedNeXt, whose slow default would flatter them.

example:
  python benchmarks/workloads_summary.py data/h100/workloads.csv
"""

import argparse
from typing import Any

import numpy as np
import pandas as pd

BY_HAND = ["default", "benchmark", "last", "last+benchmark"]
LEAST_GAIN = 0.02
"""A network that gains less than this share of its device time says nothing of a gain kept."""


def mean_ratio(ratios: "pd.Series[float]") -> float:
    return float(np.exp(np.log(ratios.dropna()).mean()))


def _extreme(ratios: "pd.Series[float]", is_least: bool = False) -> str:
    ordered = ratios.dropna().sort_values(ascending=is_least)
    return f"{ordered.iloc[0]:.3f} ({ordered.index[0]})"


def by_network(rows: pd.DataFrame) -> Any:
    """Return a row for each network, with columns by quantity and set-up."""
    return rows.set_index(["network", "setup"]).unstack()


def _times(wide: Any, column: str) -> Any:
    times = wide[column].dropna(axis=1, how="all").drop("mednext", errors="ignore")
    for last, plain in zip(BY_HAND[2:], BY_HAND, strict=False):
        if last in times and plain in times:  # A 1D network has no channels-last.
            times[last] = times[last].fillna(times[plain])
    return times


def speed_ups(wide: Any, setup: str, peer: str) -> list[float]:
    """Return a set-up's mean speed-up over another, in wall time and on the device."""
    both = (_times(wide, column) for column in ("wall_ms", "device_ms"))
    return [mean_ratio(times[peer] / times[setup]) for times in both]


def print_speed(wide: Any) -> None:
    wall = _times(wide, "wall_ms")
    pairs = [("default", setup) for setup in wall if setup != "default"]
    for peer, setup in (*pairs, ("compiled", "compiled+seer")):
        if peer in wall and setup in wall:
            means = speed_ups(wide, setup, peer)
            least, peak = (
                wide[name, setup] / wide[name, peer] for name in ("least_ms", "peak_mib")
            )
            print(
                f"{setup} over {peer}: {means[0]:.2f} in wall time, {means[1]:.2f} on the device. "
                f"At worst: quickest turn {_extreme(least)}, peak {_extreme(peak)}"
            )
    if {*BY_HAND, "seer"} <= set(wall):
        for name, times in (("in wall time", wall), ("on the device", _times(wide, "device_ms"))):
            ratios = times[BY_HAND].min(axis=1) / times["seer"]
            print(
                f"seer over the best by hand: {mean_ratio(ratios):.2f} {name}, "
                f"and at least {_extreme(ratios, is_least=True)}"
            )


def print_start_up(wide: Any) -> None:
    # A start with a filled CUDA cache is no first start.
    seconds = wide["start_up_s"].loc[:, wide["shared_start_up_s"].isna().all()]
    for setup in {"seer", "hidden"} & set(seconds) if "benchmark" in seconds else ():
        ratios = (seconds[setup] / seconds["benchmark"]).dropna()
        print(
            f"start-up of {setup} over benchmark's: {mean_ratio(ratios):.2f}, "
            f"at most a third on {(ratios <= 1 / 3).sum()} of {len(ratios)}"
        )
    for setup in wide.get("timing_s", ()):
        if "restarted" in setup:
            timed = wide["timing_s", setup].dropna()
            print(f"{setup} timed nothing on {(timed == 0).sum()} of {len(timed)}")


def print_gain_kept(device: Any, setup: str, exact_gain: "pd.Series[float]") -> None:
    gain = 1 - device[setup] / device["default"]
    kept = (gain / exact_gain[exact_gain > LEAST_GAIN]).dropna()
    print(
        f"{setup} keeps 90% of the exact model's gain on {(kept >= 0.9).sum()} of {len(kept)}, "
        f"and at least {_extreme(kept, is_least=True)}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("rows", nargs="+", help="the first has the run with the exact model")
    rows = pd.concat(map(pd.read_csv, parser.parse_args().rows))
    exact_gain = None
    for (gpu, cudnn), own in rows.groupby(["gpu", "cudnn"], sort=False):
        print(f"{gpu}, cuDNN {cudnn}")
        wide = by_network(own)
        print_speed(wide)
        print_start_up(wide)
        if "seer" not in (device := wide["device_ms"]):
            continue
        setup = "hidden" if exact_gain is None else "seer"
        if exact_gain is None:
            exact_gain = 1 - device["seer"] / device["default"]
        if setup in device:
            print_gain_kept(device, setup, exact_gain)
        ratios = (wide["conv_ms", "seer"] / wide["roofline_ms", "seer"]).sort_values()
        print("convolutions over their roofline:", ratios.round(1).to_dict())


if __name__ == "__main__":
    main()
