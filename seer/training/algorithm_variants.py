"""Infer from the traces which engine a legacy algorithm dispatches to.

cuDNN serves most algorithms with the first engine in its heuristic's list that belongs to the
algorithm's family. The families are not documented, so they are inferred from the kernels that both
levels launched. An algorithm's *twin* is an engine that launched the same kernel and grid on the
same problem, and took the same time.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from seer.core.candidates import engine_of
from seer.core.errors import require
from seer.core.kernel_names import family_of, plain_name
from seer.core.problem import PASSES
from seer.prediction.features import COLUMN

sklearn_ensemble = require("sklearn.ensemble", "workflow")

_TIME_TOLERANCE = 0.1
_MIN_MATCHES = 3
_IN_FAMILY = 0.3
"""An engine is in an algorithm's family if it is run this often when cuDNN lists it first."""
_FOLLOWS_LIST = 0.9
"""A case's family is kept only if it predicts the dispatched variant this often."""
_FOREST_SETTINGS = {"n_estimators": 50, "max_features": 0.3, "random_state": 0}
_SHARPENING = 2
"""The power on a random forest's probabilities, which are too timid."""


class AlgorithmCase(NamedTuple):
    """An algorithm, with the properties of a problem on which its dispatch depends."""

    pass_: str
    algorithm: str
    layout: str
    dtype: str
    is_3d: bool


class EngineFamily(NamedTuple):
    """The engines that an algorithm may take from the list of cuDNN's heuristic."""

    engines: frozenset[str]

    def includes(self, variant: str) -> bool:
        return engine_of(variant) in self.engines

    def dispatch(self, listed: Sequence[str]) -> str:
        """Return the variant that the algorithm takes from cuDNN's list, or "" if it takes none."""
        return next(filter(self.includes, listed), "")


def _template(kernel: str) -> str:
    """Return a key for a kernel's template.

    The tile is not enough: `wgrad_alg0` and `wgrad_alg1` share one, but are different engines.
    """
    return " ".join([family_of(kernel), *plain_name(kernel).split("_")[:2]])


def with_dispatched_variants(timed: pd.DataFrame) -> pd.DataFrame:
    """Set each algorithm's `variant` and `split_k` to those of the engine that it ran, if any.

    Adds `has_twin`, which says that this engine was timed on the same problem. Rows whose engine is
    unclear are dropped.
    """
    is_algo = timed["level"] == "algo"
    traced = timed[timed["kernel"].notna()]
    keys = ["problem", "kernel", "blocks", "launches"]
    algos = traced[is_algo[traced.index]]
    engines = traced.loc[
        ~is_algo[traced.index], [*keys, "variant", "split_k", "time_us", "cudnn_rank"]
    ]
    pairs = algos[[*keys, "time_us"]].reset_index().merge(engines, on=keys, suffixes=("", "_twin"))
    pairs = pairs[(pairs["time_us"] / pairs["time_us_twin"] - 1).abs() < _TIME_TOLERANCE]
    twins = pairs.sort_values("cudnn_rank").drop_duplicates("index").set_index("index")
    dispatched = timed.assign(has_twin=timed.index.isin(twins.index))
    dispatched.loc[twins.index, ["variant", "split_k"]] = twins[["variant", "split_k"]]

    # Without a twin, the kernel names the engine if other problems had one with such a kernel.
    names = algos["kernel"].unique()
    templates = algos["kernel"].map(dict(zip(names, map(_template, names), strict=True)))
    narrow = dispatched[["cudnn_pass", "candidate", "has_twin", "split_k", "variant"]].loc[
        algos.index
    ]
    for _, group in narrow.groupby(["cudnn_pass", "candidate", templates]):
        known = group.loc[group["has_twin"] & (group["split_k"] == 1), "variant"].value_counts()
        if len(known) and known.iloc[0] >= max(_MIN_MATCHES, 0.8 * group["has_twin"].sum()):
            dispatched.loc[group.index[~group["has_twin"]], "variant"] = known.index[0]

    # A table may have kept only a call's longest kernel, and that may be a layout conversion.
    twin_share = (
        dispatched["has_twin"].groupby([timed["cudnn_pass"], timed["candidate"]]).transform("mean")
    )
    return dispatched[timed["kernel"].notna() | (twin_share < _IN_FAMILY)]


def _heuristic_lists(rows: pd.DataFrame) -> "pd.Series[Any]":
    """Return each problem's variants in cuDNN's order, up to the first one not recorded."""
    listed = rows[(rows["level"] == "engine") & rows["cudnn_rank"].notna()].sort_values(
        "cudnn_rank"
    )
    unbroken = listed["cudnn_rank"] == listed.groupby("problem").cumcount() + 1
    return listed[unbroken].groupby("problem")["variant"].agg(list)


def fit_engine_families(
    rows: pd.DataFrame, dispatched: pd.DataFrame
) -> dict[AlgorithmCase, EngineFamily]:
    """Find the family of each case in which an algorithm's engine follows from cuDNN's list."""
    lists = _heuristic_lists(rows)
    algos = dispatched[(dispatched["level"] == "algo") & dispatched["problem"].isin(lists.index)]
    columns = ["problem", "cudnn_pass", "candidate", "variant", "layout", "dtype", "ndim"]
    algos = algos.loc[algos["kernel"].notna(), columns]
    families = {}
    for (pass_, name), group in algos.groupby(["cudnn_pass", "candidate"]):
        group_lists = lists[group["problem"]].tolist()
        first_engines = [engine_of(variants[0]) for variants in group_lists]
        shares = (
            pd.Series(group["variant"].map(engine_of).to_numpy() == first_engines)
            .groupby(first_engines)
            .mean()
        )
        family = EngineFamily(frozenset(shares.index[shares >= _IN_FAMILY]))
        guessed = group.assign(guess=list(map(family.dispatch, group_lists)))
        for (layout, dtype, is_3d), part in guessed.groupby(
            ["layout", "dtype", group["ndim"] == 3]
        ):
            has_guess, ran = part["guess"] != "", part["variant"]
            if has_guess.any() and (part["guess"] == ran)[has_guess].mean() >= _FOLLOWS_LIST:
                fallback = [*ran[~has_guess].mode(), str(name)][0]
                if family.engines != {engine_of(fallback)}:
                    case = AlgorithmCase(
                        str(pass_), str(name), str(layout), str(dtype), bool(is_3d)
                    )
                    families[case] = family
    return families


def draw_fallbacks(
    rows: pd.DataFrame,
    dispatched: pd.DataFrame,
    families: Mapping[AlgorithmCase, EngineFamily],
    features: NDArray[np.float32],
    surveyed: NDArray[np.float32],
) -> dict[tuple[str, str], NDArray[np.intp]]:
    """Draw the variant that an algorithm runs if cuDNN's list has no engine of its family.

    That depends on the problem, so a random forest learns it from the measured calls. The result
    has a catalog index for each row of `surveyed`, by pass and algorithm, and -1 for other passes.
    """
    lists, rng, fallbacks = _heuristic_lists(rows), np.random.default_rng(0), {}
    traced = dispatched[dispatched["problem"].isin(lists.index) & dispatched["kernel"].notna()]
    for (pass_, name), family in {case[:2]: family for case, family in families.items()}.items():
        calls = traced[(traced["cudnn_pass"] == pass_) & (traced["candidate"] == name)]
        calls = calls.loc[[not family.dispatch(listed) for listed in lists[calls["problem"]]]]
        fallbacks[pass_, name] = drawn = np.full(len(surveyed), -1)
        of_pass = surveyed[:, COLUMN["pass"]] == PASSES.index(pass_)
        if len(calls) and of_pass.any():
            forest = sklearn_ensemble.RandomForestClassifier(**_FOREST_SETTINGS)
            forest.fit(features[calls["problem"]], calls["variant_index"].to_numpy(np.intp))
            totals = (forest.predict_proba(surveyed[of_pass]) ** _SHARPENING).cumsum(axis=1)
            draws = rng.random((len(totals), 1)) * totals[:, -1:]
            drawn[of_pass] = forest.classes_[(totals < draws).sum(axis=1)]
    return fallbacks
