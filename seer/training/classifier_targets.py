"""Build the variant classifier's targets from cuDNN's lists and refusals, and from the timings."""

import functools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from seer.core.candidates import ALGORITHMS, engine_of, parse_engine
from seer.core.records import Status
from seer.measurement.tables.schema import WORKSPACES
from seer.prediction.catalog import Catalog, Variant
from seer.training.algorithm_variants import AlgorithmCase, EngineFamily
from seer.training.dataset import Survey

UNKNOWN = -1

_TOP_K = 8
"""The number of a problem's fastest engines, and of its split-K factors, that become targets."""
_MAX_LAG = 0.25
"""An engine that is this far behind the fastest, in log time, gets a weight of zero."""
_LISTED_WEIGHTS = (0.06, 0.04, 0.03, 0.02)
"""The weights of the first engines in a survey's list. They sum to far less than a timed 1."""
_REFUSED = (Status.UNSUPPORTED, Status.FAILED, Status.FAULT)

PassAlgorithm = tuple[str, str]
"""A pass and an algorithm's name."""
Mask = NDArray[np.bool_]


class ClassifierTargets(NamedTuple):
    """The variant classifier's targets, with a row per problem in each array."""

    supported: NDArray[np.int8]
    """1, 0 or `UNKNOWN`, for each variant of the problem's pass."""
    fastest: NDArray[np.int16]
    """The catalog indices of the fastest variants."""
    fastest_weights: NDArray[np.float32]
    """Their weights in a soft-label cross entropy."""
    split_k_variants: NDArray[np.int16]
    """The catalog indices of variants that cuDNN listed with a split-K factor, or `UNKNOWN`."""
    log_split_k: NDArray[np.float32]
    dispatch: NDArray[np.int16]
    """For each algorithm, which of its possible variants it ran, or `UNKNOWN`."""


def _unknown_targets(count: int, catalog: Catalog, algorithm_count: int) -> ClassifierTargets:
    return ClassifierTargets(
        supported=np.full((count, catalog.width), UNKNOWN, dtype=np.int8),
        fastest=np.zeros((count, _TOP_K), dtype=np.int16),
        fastest_weights=np.zeros((count, _TOP_K), dtype=np.float32),
        split_k_variants=np.full((count, _TOP_K), UNKNOWN, dtype=np.int16),
        log_split_k=np.zeros((count, _TOP_K), dtype=np.float32),
        dispatch=np.full((count, algorithm_count), UNKNOWN, dtype=np.int16),
    )


def fit_algo_variants(
    dispatched: pd.DataFrame,
    families: Mapping[AlgorithmCase, EngineFamily],
    algorithms: Sequence[PassAlgorithm],
    catalog: Catalog,
    known: Mapping[PassAlgorithm, set[int]],
) -> list[list[int]]:
    """List, for each algorithm, the variants it was seen to run and the others of their family.

    `known` adds those of a base model.
    """
    seen = (
        dispatched[dispatched["level"] == "algo"]
        .groupby(["cudnn_pass", "candidate"])["variant_index"]
        .unique()
    )
    algo_variants = {
        algorithm: {*map(int, seen.get(algorithm, ())), *known.get(algorithm, ())}
        for algorithm in algorithms
    }
    for case, family in families.items():
        algo_variants[case.pass_, case.algorithm] |= {
            index
            for (pass_, name), index in catalog.index.items()
            if pass_ == case.pass_ and family.includes(name)
        }
    return [sorted(indices) for indices in algo_variants.values()]


def _classes(variants: Sequence[int]) -> dict[int, int]:
    """Map each of an algorithm's variants to its class in that algorithm's softmax."""
    return {variant: i for i, variant in enumerate(variants)}


def _top_rows(rows: pd.DataFrame, order: str) -> tuple[pd.DataFrame, tuple[NDArray[Any], ...]]:
    """Return each problem's first rows by a column, and their cells in a targets array."""
    kept = rows.sort_values(order, kind="stable").groupby("problem").head(_TOP_K)
    return kept, (kept["problem"].to_numpy(), kept.groupby("problem").cumcount().to_numpy())


def unprobed_variants(catalog: Catalog, survey: Survey, inherited: Sequence[Variant]) -> Mask:
    """Mark the variants of engines whose support neither a survey nor a base model has shown."""
    probes = survey.rows.assign(pass_=[conv.pass_ for conv in survey.convs])
    probes = probes.loc[probes["runs"].notna(), ["pass_", "probed"]].drop_duplicates()
    known = {(variant.pass_, engine_of(variant.name)) for variant in inherited}
    known |= {(pass_, engine_of(name)) for pass_, names in probes.values for name in names.split()}
    unknown = np.array([(v.pass_, engine_of(v.name)) not in known for v in catalog.variants])
    unknown &= catalog.is_engine
    return unknown


def _refuse_unlisted(
    supported: NDArray[np.int8], listed: pd.DataFrame, catalog: Catalog, unprobed: Mask
) -> None:
    """Count an unprobed engine as refused wherever cuDNN did not list it.

    The classifier would otherwise see only problems that it runs, and take it to run all.
    """
    for pass_, rows in listed.groupby(catalog.passes[listed["variant_index"]]):
        variants = np.flatnonzero(unprobed & (catalog.passes == pass_))
        engines = catalog.engine_ids[rows["variant_index"]]
        for engine in np.unique(catalog.engine_ids[variants]):
            problems = np.setdiff1d(rows["problem"], rows["problem"][engines == engine])
            positions = catalog.positions[variants[catalog.engine_ids[variants] == engine]]
            supported[np.ix_(problems, positions)] = 0


def measured_targets(
    rows: pd.DataFrame,
    dispatched: pd.DataFrame,
    count: int,
    catalog: Catalog,
    algo_variants: Mapping[PassAlgorithm, Sequence[int]],
    unprobed: Mask,
) -> ClassifierTargets:
    """Build the targets of `count` measured problems."""
    targets = _unknown_targets(count, catalog, len(algo_variants))
    engines = rows[(rows["level"] == "engine") & (rows["variant_index"] >= 0)]
    listed = engines[engines["cudnn_rank"].notna()]
    _refuse_unlisted(targets.supported, listed, catalog, unprobed)
    refused = engines["status"].isin(_REFUSED).to_numpy()
    # A variant with split-K may have been refused only for that one factor.
    conclusive = ~(refused & catalog.can_split[engines["variant_index"]])
    positions = catalog.positions[engines["variant_index"]][conclusive]
    targets.supported[engines["problem"].to_numpy()[conclusive], positions] = ~refused[conclusive]

    timed = engines[engines["timed"]]
    lag = np.log(timed["time_us"] / timed.groupby("problem")["time_us"].transform("min"))
    top, cells = _top_rows(timed.assign(lag=lag), "lag")
    targets.fastest[cells] = top["variant_index"]
    targets.fastest_weights[cells] = (1 - top["lag"] / _MAX_LAG).clip(lower=0) ** 2
    targets.fastest_weights[:] /= np.maximum(targets.fastest_weights.sum(axis=1, keepdims=True), 1)

    split_rows, cells = _top_rows(listed[catalog.can_split[listed["variant_index"]]], "cudnn_rank")
    targets.split_k_variants[cells] = split_rows["variant_index"]
    targets.log_split_k[cells] = np.log(split_rows["split_k"])
    for column, ((pass_, name), variants) in enumerate(algo_variants.items()):
        calls = dispatched[(dispatched["cudnn_pass"] == pass_) & (dispatched["candidate"] == name)]
        classes = calls["variant_index"].map(_classes(variants))
        targets.dispatch[calls["problem"].to_numpy(), column] = classes
    return targets


def surveyed_targets(
    survey: Survey,
    catalog: Catalog,
    algo_variants: Mapping[PassAlgorithm, Sequence[int]],
    families: Mapping[AlgorithmCase, EngineFamily],
    fallbacks: Mapping[PassAlgorithm, NDArray[np.intp]],
    unprobed: Mask,
) -> ClassifierTargets:
    """Build the targets of the surveyed problems, for which there are no timings.

    `fallbacks` has each problem's variant, in case the list has none of the algorithm's family.
    """
    targets = _unknown_targets(len(survey.convs), catalog, len(algo_variants))
    algorithms, families_by_case = list(algo_variants), defaultdict(list)
    for (pass_, name, layout, dtype, is_3d), family in families.items():
        column, algo = algorithms.index((pass_, name)), ALGORITHMS[pass_].index(name)
        classes = _classes(algo_variants[pass_, name])
        families_by_case[pass_, layout, dtype, is_3d].append((column, algo, family, classes))

    @functools.cache
    def entry(pass_: str, name: str) -> tuple[str, int, int]:
        engine = parse_engine(name)
        return engine.variant, catalog.index.get((pass_, engine.variant), UNKNOWN), engine.split_k

    @functools.cache
    def positions_of(pass_: str, variants: str) -> NDArray[np.intp]:
        indices = [catalog.index.get((pass_, name), UNKNOWN) for name in variants.split()]
        return np.take(catalog.positions, np.array([i for i in indices if i != UNKNOWN], np.intp))

    texts = survey.rows[["listed", "runs", "probed"]].itertuples(index=False)
    algo_supported = survey.rows[WORKSPACES].notna().to_numpy()
    all_listed: list[tuple[int, int]] = []
    for row, (conv, (listed, runs, probed)) in enumerate(zip(survey.convs, texts, strict=True)):
        entries = [entry(conv.pass_, name) for name in listed.split()]
        if isinstance(runs, str):
            targets.supported[row, positions_of(conv.pass_, probed)] = 0
            targets.supported[row, positions_of(conv.pass_, runs)] = 1
        known = [(index, split_k) for _, index, split_k in entries if index != UNKNOWN]
        all_listed += [(row, index) for index, _ in known]
        for i, ((index, _), weight) in enumerate(zip(known, _LISTED_WEIGHTS, strict=False)):
            targets.fastest[row, i], targets.fastest_weights[row, i] = index, weight
        for i, (index, split_k) in enumerate(known[:_TOP_K]):
            targets.supported[row, catalog.positions[index]] = 1
            if catalog.can_split[index]:
                targets.split_k_variants[row, i] = index
                targets.log_split_k[row, i] = np.log(split_k)
        for column, algo, family, classes in families_by_case[
            conv.pass_, conv.layout, conv.dtype, conv.ndim == 3
        ]:
            if algo_supported[row, algo]:
                if variant_name := family.dispatch([variant for variant, _, _ in entries]):
                    index = catalog.index.get((conv.pass_, variant_name), UNKNOWN)
                else:
                    index = int(fallbacks[algorithms[column]][row])
                targets.dispatch[row, column] = classes.get(index, UNKNOWN)
    pairs = pd.DataFrame(all_listed, columns=["problem", "variant_index"], dtype=np.intp)
    _refuse_unlisted(targets.supported, pairs, catalog, unprobed)
    return targets
