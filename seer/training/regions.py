"""Find the feature ranges that were measured, and the regions around wrong results."""

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from seer.core.candidates import engine_of
from seer.core.records import Status
from seer.prediction.catalog import Variant
from seer.prediction.errata import overruns
from seer.prediction.features import COLUMN
from seer.prediction.regions import RANGE_FEATURES, Ranges

SIMILARITY_FEATURES = ("precision", "t", "r", "s", "stride", "dilation")
WRONG_DEPTH_MARGIN = 4
"""A wrong result bars its candidate on problems that are equal in those features, unless their
reduction (the GEMM's K, or `depth`) is this many times shorter."""
LONG_REDUCTION = 1 << 19
"""From this K on, accumulated rounding explains a wrong result, whatever the filter."""
UNTRUSTED_SHARE = 1 / 500
"""An engine is barred everywhere if this fraction of its calls is wrong, long reductions aside.

It has not been run often enough to tell where it fails.
"""

_UNBOUNDED = float(np.finfo(np.float32).max)


def measured_ranges(features: NDArray[np.float32]) -> dict[str, Ranges]:
    """Return the box that contains these problems, for each number of spatial axes."""
    ranges: dict[str, Ranges] = {}
    for axes in np.unique(features[:, COLUMN["axes"]]):
        part = features[features[:, COLUMN["axes"]] == axes]
        low, high = part.min(axis=0).tolist(), part.max(axis=0).tolist()
        ranges[f"{axes:.0f}"] = {
            name: [low[COLUMN[name]], high[COLUMN[name]]] for name in RANGE_FEATURES
        }
    return ranges


def joined_ranges(*parts: Mapping[str, Ranges]) -> dict[str, Ranges]:
    """Return the smallest box that contains all these, for each number of spatial axes."""
    ranges: dict[str, Ranges] = {}
    for axes in sorted(set().union(*parts)):
        boxes = [part[axes] for part in parts if axes in part]
        ranges[axes] = {
            name: [min(box[name][0] for box in boxes), max(box[name][1] for box in boxes)]
            for name in RANGE_FEATURES
        }
    return ranges


def new_wrong_results(rows: pd.DataFrame, features: NDArray[np.float32]) -> pd.DataFrame:
    """Return the rows with a wrong result, but for known overruns, whose exact region is barred."""
    wrong = rows[rows["status"] == Status.WRONG]
    is_known = [
        any(
            (level == "algo" or erratum.name == engine_of(name))
            and erratum.pass_ == pass_
            and erratum.region.contains(features[problem])
            for erratum in overruns()
        )
        for level, name, pass_, problem in zip(
            *(wrong[key] for key in ("level", "candidate", "cudnn_pass", "problem")), strict=True
        )
    ]
    return wrong[~np.array(is_known, bool)]


def around_wrong(
    wrong: NDArray[np.float32],
    same_in: tuple[str, ...] = SIMILARITY_FEATURES,
    margin: int = WRONG_DEPTH_MARGIN,
) -> list[Ranges]:
    """Return boxes around wrongly computed problems. Those that differ only in K share one."""
    shortest: dict[tuple[float, ...], float] = {}
    for values in wrong.tolist():
        key = tuple(values[COLUMN[name]] for name in same_in)
        shortest[key] = min(values[COLUMN["depth"]], shortest.get(key, _UNBOUNDED))
    return [
        {
            **{name: [value] * 2 for name, value in zip(same_in, key, strict=True)},
            "depth": [depth / margin, _UNBOUNDED],
        }
        for key, depth in shortest.items()
    ]


def wrong_engines(
    rows: pd.DataFrame, features: NDArray[np.float32], earlier: Sequence[Variant] = ()
) -> dict[str, list[Ranges]]:
    """Return the regions in which engines are barred, by `PASS NAME`.

    A wrong result in a long reduction bars its variant, and any other bars every variant of its
    engine. The calls of a base model's `earlier` variants count towards an engine's good record.
    """
    earlier_calls: Counter[tuple[object, object]] = Counter()
    for variant in earlier:
        earlier_calls[variant.pass_, engine_of(variant.name)] += variant.measurements
    ran = rows[(rows["level"] == "engine") & rows["status"].isin([Status.OK, Status.WRONG])]
    ran = ran.assign(engine=ran["variant"].map(engine_of))
    ran["calls"] = ran.groupby(["cudnn_pass", "engine"])["status"].transform("size")
    wrong = new_wrong_results(ran, features)
    long = features[wrong["problem"].to_numpy(), COLUMN["depth"]] >= LONG_REDUCTION
    names = wrong["variant"].where(long, wrong["engine"])
    regions: dict[str, list[Ranges]] = {}
    for (pass_, name, is_long), part in wrong.groupby([wrong["cudnn_pass"], names, long]):
        wrong_features = features[part["problem"].to_numpy()]
        boxes = (
            around_wrong(wrong_features, ("precision",), 2)
            if is_long
            else around_wrong(wrong_features)
        )
        if not is_long and len(part) >= UNTRUSTED_SHARE * (
            part["calls"].iloc[0] + earlier_calls[pass_, name]
        ):
            boxes = [{}]
        regions.setdefault(f"{pass_} {name}", []).extend(boxes)
    return regions
