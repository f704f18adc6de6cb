"""Fitting a sweep's model. The validation sizes set the number of trees and the intervals."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from seer.errors import InputError
from seer.model.bundle import Stored
from seer.model.forest import Forest, Tree, pack
from seer.model.registry import SWEEP_FORMAT
from seer.sweep import features
from seer.sweep.features import Matrix
from seer.sweep.layout import size_hash, split_of
from seer.sweep.model import Smooth
from seer.sweep.smoothing import Process, Rows, fit_process, fit_trend
from seer.sweep.timings import Timings
from seer.training.trees import Examples, constant, fit_boosted, fit_rule
from seer.version import __version__

MAX_ANCHORS = 1000
"""The process takes so many sizes at most, since its cost is cubic. The trees take all."""
FEW_SIZES = 40
"""A smaller table cannot spare its test sizes, so the model that is kept learns from them too."""
MAX_WORDS = 100
COVERAGE = 0.9

_TREES = {"objective": "reg:pseudohubererror", "huber_slope": 0.1, "eta": 0.06, "max_depth": 6}
_TREES |= {"subsample": 0.8, "colsample_bynode": 0.5, "min_child_weight": 5}
_MAX_TREES = 500
_LEAST_VALIDATION_SIZES = 4
_LEAST_ERROR, _UNKNOWN_ERROR = 0.02, 0.7
_RULE_DEPTH = 8


class TooFewSizesError(InputError):
    pass


class _Stage(NamedTuple):
    """The smooth part, with what it leaves for the trees in each row that has a time."""

    arrays: dict[str, NDArray[Any]]
    process: Process
    inputs: NDArray[np.float32]
    errors: Matrix
    """Out of sample: a size that the process has learnt from is left out for its own rows."""


class _Fitter:
    def __init__(self, timings: Timings, all_sizes: bool) -> None:
        self._layout = layout = timings.layout
        named = {sizes: dict(zip(layout.sizes, sizes, strict=True)) for sizes, _ in timings.times}
        splits = {sizes: split_of(values) for sizes, values in named.items()}
        times = {
            point: time
            for point, time in timings.times.items()
            if all_sizes or splits[point[0]] != "test"
        }
        candidates = list(dict.fromkeys(own for (_, own), time in times.items() if time == time))
        if len({sizes for (sizes, _), time in times.items() if time == time}) < 2:
            raise TooFewSizesError("a model needs times at two sizes or more")
        # In a random order, so that the first of them are a fair sample.
        self._sizes = sorted(
            {sizes for sizes, _ in times},
            key=lambda sizes: (size_hash(named[sizes], "order"), str(sizes)),
        )
        size_at = {sizes: at for at, sizes in enumerate(self._sizes)}
        candidate_at = {candidate: at for at, candidate in enumerate(candidates)}
        table = np.array(
            sorted(
                (size_at[sizes], candidate_at[candidate], time)
                for (sizes, candidate), time in times.items()
                if candidate in candidate_at
            )
        )
        self._tried = Rows(
            table[:, 0].astype(np.intp), table[:, 1].astype(np.intp), np.log(table[:, 2])
        )
        self._rows = self._tried.where(np.isfinite(self._tried.log_time))
        self._validates = np.array([splits[sizes] == "validation" for sizes in self._sizes])

        columns = [*zip(*self._sizes, strict=True), *zip(*candidates, strict=True)]
        axes = [features.axis_of(column) for column in columns]
        for name, axis in zip(layout.point, axes, strict=True):
            if len(axis.get("words", ())) > MAX_WORDS:
                raise InputError(f"{name} has over {MAX_WORDS} values that are not numbers")
        self._places = features.coordinates(axes[: len(layout.sizes)], self._sizes)
        self._numeric = features.count_numeric(axes[: len(layout.sizes)])
        self._numeric_settings = features.count_numeric(axes[len(layout.sizes) :])
        logs = self._places[:, : self._numeric]
        self._extents = np.column_stack([logs, logs.sum(axis=1)])
        self._about: dict[str, Any] = {
            "format": SWEEP_FORMAT,
            "sweep": layout._asdict(),
            "seer_version": __version__,
            "gpu": timings.gpu,
            "variant_column": timings.variant_column,
            "axes": axes,
            "candidates": candidates,
            "sizes": self._sizes,
            "span": [self._extents[:, -1].min(), self._extents[:, -1].max()],
        }
        self._shape = Smooth(self._about, {})

    def _stage(self, learns: NDArray[np.bool_], earlier: Process | None) -> _Stage:
        rows = self._rows
        terms = features.trend_terms(self._places, self._numeric, self._about["span"])
        launches = self._shape.launches
        trend = fit_trend(terms, launches, self._numeric_settings, rows.where(learns))
        errors = rows.log_time - (terms[rows.size_of] * trend.T[rows.candidate_of]).sum(axis=1)
        anchored = learns & (rows.size_of < MAX_ANCHORS)
        process = fit_process(self._places, rows.where(anchored), errors[anchored], earlier)
        arrays: dict[str, NDArray[Any]] = {
            "trend": trend,
            "anchors": self._places[:MAX_ANCHORS],
            "scales": process.scales,
            "anchor_of": rows.size_of[anchored].astype(np.int32),
            "candidate_of": rows.candidate_of[anchored].astype(np.int32),
            "weights": process.weights,
        }
        errors[anchored] = process.left_out
        smooth = Smooth(self._about, arrays)
        for size in np.unique(rows.size_of[~anchored]):
            own = slice(*np.searchsorted(rows.size_of, [size, size + 1]))
            errors[own] = (
                rows.log_time[own] - smooth.at(self._places[[size]])[0, rows.candidate_of[own]]
            )
        inputs = smooth.tree_inputs(self._sizes, *rows[:2], rows.log_time - errors)
        return _Stage(arrays, process, inputs, errors)

    def _failures(self) -> list[Tree]:
        """A rule from the sizes and settings alone, since a failed call has no time to compare."""
        tried = self._tried
        inputs = self._shape.tree_inputs(self._sizes, *tried[:2], np.zeros(len(tried.log_time)))
        return fit_rule(Examples(inputs, np.isnan(tried.log_time)), _RULE_DEPTH)

    def _variants(self, errors: Matrix, known: NDArray[np.bool_]) -> dict[str, Any]:
        """Each one's measured ranges, and the error that 90% of its predictions stay within."""
        names = np.array([candidate[0] for candidate in self._shape.candidates])
        variants = {}
        for name in dict.fromkeys(names.tolist()):
            own = (names == name)[self._rows.candidate_of]
            extents, seen = self._extents[self._rows.size_of[own]], own & known
            # A size's rows err together, so it is the number of sizes that limits what is known.
            count = len(np.unique(self._rows.size_of[seen]))
            error = _UNKNOWN_ERROR
            if count > 2:
                error = float(np.quantile(abs(errors[seen]), min(COVERAGE * (1 + 1 / count), 1)))
            variants[name] = {
                "ranges": [extents.min(axis=0).tolist(), extents.max(axis=0).tolist()],
                "error": max(error, _LEAST_ERROR),
            }
        return variants

    def _reach(self) -> float:
        """The farthest that a measured size lies from the nearest other one."""
        apart = features.distances(
            self._places[:, : self._numeric], self._places[:MAX_ANCHORS, : self._numeric]
        )
        return float(np.where(apart > 1e-6, apart, np.inf).min(axis=1).clip(1, 64).max())

    def fit(self) -> Stored:
        rows = self._rows
        every, checks = np.ones(len(rows.log_time), bool), self._validates[rows.size_of]
        trees, process, errors = constant(0), None, None
        counts = [len(np.unique(rows.size_of[part])) for part in (checks, ~checks)]
        if min(counts) >= _LEAST_VALIDATION_SIZES:
            _, process, inputs, errors = self._stage(~checks, None)
            parts = (Examples(inputs[part], errors[part]) for part in (~checks, checks))
            trees = fit_boosted(next(parts), next(parts), _MAX_TREES, _TREES)
            places = np.flatnonzero(checks).tolist()
            errors[checks] -= Forest.of([trees], inputs.shape[1]).sums(
                inputs, places, [0] * len(places)
            )
        stage = self._stage(every, process)
        if len(trees) > 1:
            nothing = Examples(stage.inputs[:0], stage.errors[:0])
            trees = fit_boosted(
                Examples(stage.inputs, stage.errors), nothing, len(trees) - 1, _TREES
            )
        about = {
            **self._about,
            "variants": self._variants(
                *((stage.errors, every) if errors is None else (errors, checks))
            ),
            "reach": self._reach(),
            "tree_inputs": stage.inputs.shape[1],
            "trained_on": {"measurements": len(rows.log_time), "problems": len(self._sizes)},
        }
        return Stored(about, {**stage.arrays, **pack([trees, self._failures()])})


def fit_model(timings: Timings, all_sizes: bool = False) -> Stored:
    """From the training and validation sizes, and with `all_sizes` from the test sizes too."""
    return _Fitter(timings, all_sizes).fit()
