"""Estimate the graph API's engines: propose the fastest without cuDNN, or time named ones."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice, repeat
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from seer.core.candidates import Engine, engine_of, parse_engine, with_split_k, with_usual_buffers
from seer.core.problem import PASSES
from seer.prediction import nets
from seer.prediction.catalog import Variant
from seer.prediction.errata import ANY_ENGINE, Errata, names_of
from seer.prediction.estimates import Estimate, TimeTransfer, no_transfer
from seer.prediction.features import COLUMN
from seer.prediction.geometry import FloatArray, tile_grid
from seer.prediction.kernel_model import EncodedProblems, KernelModel

SHORTLIST_SIZE = 24
"""The number of variants per problem that the latency net evaluates, unless more are asked for."""
EVERY_VARIANT = 1 << 30

_SURELY_SUPPORTED, _POSSIBLY_SUPPORTED = 2.5, -3.0
"""The logits from which a variant is proposed, and from which a named engine gets a time.

A proposal that fails costs the user, and so does an engine that cuDNN lists and seer cannot time.
"""
_LIKELY_SUPPORTED, _MIN_RISKY_SPEEDUP = 0, 3
"""A variant that is only likely supported is proposed if it has this speedup over the rest."""
_MASKED = -1e3
_MAX_LOG_LAUNCHES = 30
_WAVES = np.array([[1], [2]])
"""Besides cuDNN's own split-K factor, the factors that just fill this many waves are tried."""
_MIN_STEPS_PER_SLICE = 2
_FULL_BATCH = 0.9
"""With fewer samples for each SM, an engine that splits by samples gets two slices or more."""


class _CatalogMatch(NamedTuple):
    """The variant by which a named engine is timed."""

    variant_index: int
    split_k: int
    unfamiliar: bool
    """Whether the engine is unlike any that was measured."""


class _Predicted(NamedTuple):
    """The decoded outputs of the latency net, with an element for each (problem, engine) pair."""

    rows: NDArray[np.intp]
    variants: NDArray[np.intp]
    split_k: NDArray[np.int64]
    unfamiliar: NDArray[np.bool_]
    time_us: FloatArray
    low_us: FloatArray
    high_us: FloatArray
    workspace_bytes: NDArray[np.int64]
    workspace_margin: NDArray[np.int64]
    launches: FloatArray

    def select(self, indices: NDArray[np.intp]) -> "_Predicted":
        columns: Iterable[Any] = self
        return _Predicted(*[column[indices] for column in columns])


def _engine_name(variant: Variant, split_k: int) -> str:
    if "*" not in variant.name:
        return variant.name
    return with_usual_buffers(variant.name, split_k, variant.buffer_share)


def _has_usual_split_k(engine: Engine, variant: Variant) -> bool:
    """Return whether an engine's split-K factor and buffers are near those that were measured."""
    low, high = variant.splits
    usual = parse_engine(_engine_name(variant, engine.split_k))
    return (
        low / 2 <= engine.split_k <= 2 * high
        and engine.buffers <= max(engine.split_k, usual.buffers)
        and (engine.buffers > 0) == (usual.buffers > 0)
        and parse_engine(with_split_k(variant.name, engine.split_k, engine.buffers)) == engine
    )


def _knobs(variant: str) -> set[str]:
    return set(variant.split("_"))


def _worth_proposing(predicted: _Predicted, memory_bytes: int) -> NDArray[np.intp]:
    """Return the indices of each variant's fastest split-K factor that fits the memory.

    A variant that may be unsupported is left out, unless it is far faster than all others.
    """
    rows, variants, time_us, is_risky = (
        *(predicted.rows, predicted.variants),
        *(predicted.time_us, predicted.unfamiliar),
    )
    order = np.lexsort((time_us, variants, rows))
    order = order[predicted.workspace_bytes[order] < memory_bytes]
    is_first = np.ones(len(order), dtype=bool)
    keys = rows[order] * EVERY_VARIANT + variants[order]
    is_first[1:] = keys[1:] != keys[:-1]
    order = order[is_first]
    if not is_risky.any():
        return order
    safe, safe_us = order[~is_risky[order]], np.full(rows.max() + 1, np.inf)
    np.minimum.at(safe_us, rows[safe], time_us[safe])
    return order[~is_risky[order] | (_MIN_RISKY_SPEEDUP * time_us[order] < safe_us[rows[order]])]


def expand_split_k(
    kernel_model: KernelModel,
    problems: EncodedProblems,
    rows: NDArray[np.intp],
    variants: NDArray[np.intp],
) -> tuple[NDArray[np.intp], NDArray[np.intp], FloatArray]:
    """Repeat each (row, variant) pair once for every split-K factor that is worth trying."""
    catalog, classifier = kernel_model.catalog, kernel_model.classifier
    can_split = catalog.can_split[variants]
    if not can_split.any():
        return rows, variants, np.ones(len(rows))
    split_rows, split_variants = rows[can_split], variants[can_split]
    tiling = tile_grid(problems.features[split_rows], catalog, split_variants)
    blocks = tiling.blocks_per_group * tiling.tiles_g
    wave_filling = _WAVES * (catalog.slots[split_variants] / blocks) // 1
    cudnns = classifier.split_k(problems.classifier_outputs, split_rows, split_variants)
    by_samples = catalog.splits_by_samples[split_variants]
    if by_samples.any():  # Their grids do not follow from their tiles.
        is_few = problems.features[split_rows, COLUMN["n"]] < _FULL_BATCH * catalog.sm_count
        cudnns = np.maximum(cudnns, 1 + (by_samples & is_few))
        wave_filling = np.where(by_samples, cudnns, wave_filling)
    low, high = catalog.split_k_ranges[split_variants].T
    high = np.where(
        catalog.tensor_core[split_variants] & ~by_samples,
        np.minimum(high, tiling.steps // _MIN_STEPS_PER_SLICE),
        high,
    )
    factors = np.maximum(np.minimum(np.concatenate([cudnns[None], wave_filling]), high), low)
    factors.sort(axis=0)
    # Keep each distinct factor once, and none where K is too short for the smallest.
    is_new = np.ones(factors.shape, dtype=bool)
    is_new[1:] = factors[1:] != factors[:-1]
    option, pair = (is_new & (low <= np.maximum(high, 1))).nonzero()
    return (
        np.concatenate([rows[~can_split], split_rows[pair]]),
        np.concatenate([variants[~can_split], split_variants[pair]]),
        np.concatenate([np.ones((~can_split).sum()), factors[option, pair]]),
    )


class EngineModel:
    """The model of the `engine` level: the classifier shortlists, and the latency net times."""

    def __init__(
        self,
        kernel_model: KernelModel,
        errata: Callable[[], Errata],
        memory_bytes: int,
        transfer: TimeTransfer = no_transfer,
    ) -> None:
        self._kernel_model = kernel_model
        self._classifier = kernel_model.classifier
        self._errata = errata
        self._memory_bytes = memory_bytes
        self._transfer = transfer
        self._catalog = catalog = kernel_model.catalog
        self._deterministic = catalog.by_pass(catalog.deterministic)
        self._cached_unbarred = functools.lru_cache(maxsize=1 << 8)(self._unbarred)
        self._cached_name = functools.lru_cache(maxsize=1 << 14)(
            lambda index, split_k: _engine_name(catalog.variants[index], split_k)
        )
        self._cached_match = functools.lru_cache(maxsize=1 << 14)(self._match)

    def _unbarred(self, pass_: int, barred: tuple[str, ...]) -> NDArray[np.bool_]:
        """Return a mask of the pass's engines that these errata do not bar, or else of all."""
        catalog = self._catalog
        engines = set(map(engine_of, barred))
        # Parsing every variant's name would slow a cold start.
        is_free = [
            (ANY_ENGINE not in barred and engine_of(variant.name) not in engines)
            or names_of(variant.name).isdisjoint(barred)
            for variant in catalog.variants
        ]
        allowed = catalog.by_pass(catalog.is_engine & is_free)[pass_]
        return allowed if allowed.any() else catalog.by_pass(catalog.is_engine)[pass_]  # type: ignore[no-any-return]

    def propose(
        self,
        features: NDArray[np.float32],
        top_k: int = SHORTLIST_SIZE,
        deterministic: bool = False,
    ) -> list[list[Estimate]]:
        """Estimate each problem's most promising variants, each with its best split-K factor."""
        problems = self._kernel_model.encode(features)
        columns, outputs = self._classifier.columns, problems.classifier_outputs
        feature_rows, errata = features.tolist(), self._errata()
        allowed = np.array(
            [
                self._cached_unbarred(pass_, tuple(errata.barred(values)))
                for pass_, values in zip(problems.passes.tolist(), feature_rows, strict=True)
            ]
        )
        if deterministic:
            allowed &= self._deterministic[problems.passes]
        support = np.where(allowed, outputs[:, columns.supported], _MASKED)
        # Where nothing is surely supported, the likeliest variants have to do.
        near_best = support.max(axis=1, keepdims=True) - 1
        threshold = np.minimum(np.maximum(near_best, _POSSIBLY_SUPPORTED), _SURELY_SUPPORTED)
        scores = np.where(support >= threshold, outputs[:, columns.fastest], _MASKED)
        order = np.argsort(-scores, axis=1)[:, :top_k]
        rows, ranks = (scores[np.arange(len(order))[:, None], order] > _MASKED).nonzero()
        risky = (support >= _LIKELY_SUPPORTED) & (support < threshold)
        risky_rows, risky_positions = risky.nonzero()
        positions = np.concatenate([order[rows, ranks], risky_positions])
        rows = np.concatenate([rows, risky_rows])
        variants = self._catalog.starts[problems.passes[rows]] + positions
        rows, variants, split_k = expand_split_k(self._kernel_model, problems, rows, variants)

        is_risky = risky[rows, self._catalog.positions[variants]]
        predicted = self._predict(problems, rows, variants, split_k, is_risky)
        kept = predicted.select(_worth_proposing(predicted, self._memory_bytes))
        names = map(self._cached_name, kept.variants.tolist(), kept.split_k.tolist())
        by_row = self._estimates(kept, names)
        counts = np.bincount(kept.rows, minlength=len(features)).tolist()
        proposals = [list(islice(by_row, count)) for count in counts]
        return self._transfer(features, proposals)

    def named(
        self, features: NDArray[np.float32], names: Sequence[Sequence[str]]
    ) -> list[list[Estimate]]:
        """Estimate those of each problem's named engines that can run, barred or not."""
        problems = self._kernel_model.encode(features)
        support = problems.classifier_outputs[:, self._classifier.columns.supported]
        possible = support > _POSSIBLY_SUPPORTED
        pairs = [
            (row, name, *match)
            for row, pass_ in enumerate(problems.passes.tolist())
            for name in dict.fromkeys(names[row])
            if (match := self._cached_match(PASSES[pass_], name))
            and possible[row, self._catalog.positions[match.variant_index]]
        ]
        estimates: list[list[Estimate]] = [[] for _ in features]
        if pairs:
            rows, engine_names, variants, split_k, flags = zip(*pairs, strict=True)
            arrays = (np.array(rows), np.array(variants), np.array(split_k, float), np.array(flags))
            predicted = self._predict(problems, *arrays)
            for row, estimate in zip(rows, self._estimates(predicted, engine_names), strict=True):
                if estimate.workspace_bytes < self._memory_bytes:
                    estimates[row].append(estimate)
        return self._transfer(features, estimates)

    def _match(self, pass_: str, name: str) -> _CatalogMatch | None:
        """Find a named engine's variant, or return None if it or a knob value was never measured.

        A new combination of known knob values takes the variant that shares the most of them.
        """
        engine, catalog = parse_engine(name), self._catalog
        index = catalog.index.get((pass_, engine.variant))
        if index is not None:
            usual = _has_usual_split_k(engine, catalog.variants[index])
            return _CatalogMatch(index, engine.split_k, not usual)
        wanted = _knobs(engine.variant)
        siblings = {
            i: _knobs(variant.name)
            for i, variant in enumerate(catalog.variants)
            if variant.pass_ == pass_ and f"eng{engine.number}" in names_of(variant.name)
        }
        if not siblings or not wanted <= set().union(*siblings.values()):
            return None
        nearest = min(siblings, key=lambda i: len(siblings[i] ^ wanted))
        return _CatalogMatch(nearest, engine.split_k, True)

    def _predict(
        self,
        problems: EncodedProblems,
        rows: NDArray[np.intp],
        variants: NDArray[np.intp],
        split_k: FloatArray,
        unfamiliar: NDArray[np.bool_],
    ) -> _Predicted:
        """Run the latency net on (row, variant, split-K) triples, and decode its outputs."""
        kernels, features = self._kernel_model, problems.features
        latency = kernels.latency(problems, rows, variants, split_k)
        low, high = kernels.intervals["engine"]
        log_times = latency.log_time + np.array([[0], [low], [high]]) * latency.spread
        time_us, low_us, high_us = np.exp(log_times) * features[rows, COLUMN["roofline_us"]]
        sizes, bounds = kernels.workspace_rules.sizes(
            features, rows, variants, *latency.workspaces()
        )
        launches = np.exp(np.minimum(latency.outputs[0, :, nets.LAUNCHES], _MAX_LOG_LAUNCHES))
        return _Predicted(
            *(rows, variants, split_k.astype(np.int64), unfamiliar, time_us, low_us, high_us),
            *(sizes, bounds - sizes, launches),
        )

    def _estimates(self, predicted: _Predicted, names: Iterable[str]) -> Iterator[Estimate]:
        p, catalog = predicted, self._catalog
        times = [column.tolist() for column in (p.time_us, p.low_us, p.high_us)]
        others = (
            *(p.workspace_bytes, catalog.deterministic[p.variants], p.variants, p.split_k),
            *(catalog.compiled[p.variants], p.unfamiliar, p.launches, p.workspace_margin),
        )
        columns = (*times, names, repeat(None), *(c.tolist() for c in others), repeat(False))
        return map(tuple.__new__, repeat(Estimate), zip(*columns, strict=False))
