"""Which engine a classic algorithm really runs.

cuDNN serves most algorithms with the first engine in its heuristic's list that is of their kind.
The kinds are not documented, so they are read from the kernels that both levels launched.
"""

from collections.abc import Sequence
from typing import NamedTuple

import pandas as pd

from seer.kernel_names import family_of

_SAME_TIME = 0.1
_LEAST_MATCHES = 3
_OF_ITS_KIND = 0.3
"""An engine is of an algorithm's kind if, this often when it leads the list, they match."""
_FOLLOWS_LIST = 0.9


class Kind(NamedTuple):
    """The engines that an algorithm takes from cuDNN's list."""

    engines: frozenset[str]
    otherwise: str
    """The variant that it runs where the list has none of them."""

    def includes(self, variant: str) -> bool:
        return _engine(variant) in self.engines

    def route(self, listed: Sequence[str]) -> str:
        """From the listed variants, best first."""
        return next(filter(self.includes, listed), self.otherwise)


def _engine(variant: str) -> str:
    return variant.partition("_")[0]


def with_routes(timed: pd.DataFrame) -> pd.DataFrame:
    """Sets each algorithm's `variant` and `parts` to those of the engine that it ran, if any.

    `twin` says that this engine was timed on the same problem. Rows that are unclear are dropped.
    """
    is_algo = timed["level"] == "algo"
    traced = timed[timed["kernel"].notna()]
    same = ["problem", "kernel", "blocks", "launches"]
    algos = traced[is_algo[traced.index]]
    engines = traced.loc[
        ~is_algo[traced.index], [*same, "variant", "parts", "time_us", "cudnn_rank"]
    ]
    pairs = algos[[*same, "time_us"]].reset_index().merge(engines, on=same, suffixes=("", "_twin"))
    pairs = pairs[(pairs["time_us"] / pairs["time_us_twin"] - 1).abs() < _SAME_TIME]
    twins = pairs.sort_values("cudnn_rank").drop_duplicates("index").set_index("index")
    routed = timed.assign(twin=timed.index.isin(twins.index))
    routed.loc[twins.index, ["variant", "parts"]] = twins[["variant", "parts"]]

    # Without a twin, the kernel names the engine if other problems had one with such a kernel.
    names = algos["kernel"].unique()
    families = algos["kernel"].map(dict(zip(names, map(family_of, names), strict=True)))
    for _, alike in routed.loc[algos.index].groupby(["cudnn_pass", "candidate", families]):
        known = alike.loc[alike["twin"] & (alike["parts"] == 1), "variant"].value_counts()
        if len(known) and known.iloc[0] >= max(_LEAST_MATCHES, 0.8 * alike["twin"].sum()):
            routed.loc[alike.index[~alike["twin"]], "variant"] = known.index[0]

    # A table may have kept only a call's longest kernel, and that may be a layout conversion.
    has_engines = (
        routed["twin"].groupby([timed["cudnn_pass"], timed["candidate"]]).transform("mean")
    )
    return routed[timed["kernel"].notna() | (has_engines < _OF_ITS_KIND)]


def fit_kinds(routed: pd.DataFrame) -> dict[tuple[str, str], Kind]:
    """For each pass and algorithm whose engine follows from cuDNN's list."""
    listed = routed[(routed["level"] == "engine") & routed["cudnn_rank"].notna()]
    lists = listed.sort_values("cudnn_rank").groupby("problem")["variant"].agg(list)
    algos = routed[(routed["level"] == "algo") & routed["problem"].isin(lists.index)]
    kinds = {}
    for (pass_, name), rows in algos[algos["kernel"].notna()].groupby(["cudnn_pass", "candidate"]):
        own_lists, ran = lists[rows["problem"]].tolist(), rows["variant"].tolist()
        leads = [_engine(variants[0]) for variants in own_lists]
        matches = pd.Series([a == _engine(b) for a, b in zip(leads, ran, strict=True)], leads)
        shares = matches.groupby(level=0).mean()
        kind = Kind(frozenset(shares.index[shares >= _OF_ITS_KIND]), "")
        guesses = pd.DataFrame({"guess": map(kind.route, own_lists), "ran": ran})
        found = guesses["guess"] != ""
        if found.any() and (guesses["guess"] == guesses["ran"])[found].mean() >= _FOLLOWS_LIST:
            otherwise = [*guesses["ran"][~found].mode(), str(name)][0]
            if kind.engines != {_engine(otherwise)}:
                kinds[str(pass_), str(name)] = kind._replace(otherwise=otherwise)
    return kinds
