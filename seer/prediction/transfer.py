"""Transfer a trained model's times from its source GPU to a target GPU.

Each time is decomposed into arithmetic, memory traffic, launch latency and the rest. Where both
GPUs' specifications are known, `scaling` carries these over. If there are timings of the target
GPU, each component then gets a factor, and gradient-boosted trees correct the residual.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from seer.core.candidates import ALGORITHMS, BEST, level_of, parse_engine
from seer.core.problem import DTYPES
from seer.prediction.engines import EVERY_VARIANT, EngineModel
from seer.prediction.estimates import Estimate
from seer.prediction.features import COLUMN
from seer.prediction.forest import FOREST_ARRAYS, Forest
from seer.prediction.geometry import FloatArray
from seer.prediction.regions import Region
from seer.prediction.scaling import Kernels, Scaling, convolution_traits

ARRAY_PREFIX = "transfer_"
EXTRA_TREE_INPUTS = 13
"""The number of columns that the correction trees read after the problem's features."""

_LAUNCH_US = 5
_MAX_ALGORITHMS = max(map(len, ALGORITHMS.values()))
_ABSENT = 9
"""Replaces the log time of an algorithm that cannot run."""
_MIN_SPREAD = 0.05
_SHORTLIST_SIZE = 8
_MAX_LOGARITHM = 20


class Scale(NamedTuple):
    """The factors on the components of a time. The field names are keys in `model.json`."""

    compute: Mapping[str, float]
    """The factor on arithmetic, by dtype."""
    memory: float
    start: float
    """The factor on launch latency."""
    rest: float
    overhead_us: float = 0
    """A constant that is added to every call's time."""

    def parts(self, components: "TimeComponents") -> FloatArray:
        """Return the scaled components, without the overhead."""
        parts = components.parts * (1, self.memory, self.start, self.rest)
        parts[:, 0] *= np.take([self.compute[name] for name in DTYPES], components.rate_dtypes)
        return parts

    def times(self, components: "TimeComponents") -> FloatArray:
        """Return each call's time on the target GPU."""
        return self.parts(components).sum(axis=1) + self.overhead_us  # type: ignore[no-any-return]


class TimeComponents(NamedTuple):
    """The predicted times of some (problem, candidate) pairs, decomposed, before any factor."""

    parts: FloatArray
    """A row per call: the time of arithmetic, of memory traffic, of launching, and the rest."""
    rate_dtypes: NDArray[np.intp]
    """The index in `DTYPES` of the dtype whose peak rate bounds the arithmetic."""
    log_widths: FloatArray
    """The log of the ratio between the ends of the 90% interval."""
    tree_inputs: NDArray[np.float32]

    def spreads(self, scale: Scale) -> FloatArray:
        """Return each call's expected log error.

        The overhead in a table of timings comes from its host, and varies by about its own size.
        """
        return _MIN_SPREAD + self.log_widths / 4 + scale.overhead_us / scale.times(self)


def with_best(
    engines: EngineModel | None, features: NDArray[np.float32], estimates: Sequence[list[Estimate]]
) -> list[list[Estimate]]:
    """Append to each problem's algorithms the fastest of them and of its engines, named `best`."""
    proposals = engines.propose(features, _SHORTLIST_SIZE) if engines else [[] for _ in estimates]
    return [
        [*group, min(group + engine_estimates)._replace(candidate=BEST, algo=None)]
        if group + engine_estimates
        else []
        for group, engine_estimates in zip(estimates, proposals, strict=True)
    ]


def fastest_engines(
    engines: EngineModel, features: NDArray[np.float32], deterministic: bool = False
) -> list[list[Estimate]]:
    """Return each problem's fastest engine, or none if no engine's workspace fits."""
    return [
        sorted(group or engines.propose(features[[row]], EVERY_VARIANT, deterministic)[0])[:1]
        for row, group in enumerate(engines.propose(features, _SHORTLIST_SIZE, deterministic))
    ]


def kind_of(candidate: str) -> str:
    """Return `best` for that pseudo-candidate, and the level of any other."""
    return BEST if candidate == BEST else level_of(candidate)


def _candidate_id(estimate: Estimate) -> int:
    """Number a candidate for the trees: an algorithm below 0, an engine by its global index."""
    if estimate.algo is not None:
        return -1 - estimate.algo
    return 1000 if estimate.candidate == BEST else parse_engine(estimate.candidate).number


def as_kernels(
    features: NDArray[Any], time_us: FloatArray, uses_tensor_cores: NDArray[np.bool_]
) -> Kernels:
    """Describe calls for `scaling`, with a row of features for each. Their caches are warm."""
    size, flops, precision = (
        features[:, COLUMN[name]].astype(float) for name in ("bytes", "flops", "precision")
    )
    rate_dtypes = (precision * uses_tensor_cores).astype(np.intp)
    work_us = time_us - np.minimum(_LAUNCH_US, time_us / 2)
    return Kernels(work_us, size, 0 * size, flops, rate_dtypes, convolution_traits(features))


def decompose(
    stored: Mapping[str, Any],
    tensor_core: NDArray[np.bool_],
    features: NDArray[np.float32],
    estimates: Sequence[list[Estimate]],
) -> TimeComponents:
    """Decompose each estimate's time, and scale the components if the `stored` transfer does.

    `tensor_core` marks the variants that use tensor cores.
    """
    flat = [estimate for group in estimates for estimate in group]
    rows = np.repeat(np.arange(len(estimates)), [len(group) for group in estimates])
    row_features = features[rows].astype(float)
    time, low, high = np.array([estimate[:3] for estimate in flat]).reshape(-1, 3).T
    uses_tensor_cores = tensor_core[[estimate.variant_index for estimate in flat]]
    kernels = as_kernels(row_features, time, uses_tensor_cores)
    if "scaling" in stored:
        traffic, work, rest = Scaling.from_json(stored["scaling"]).parts_us(kernels).T
    else:
        rates = [stored["peaks"]["flops_per_us"][name] for name in DTYPES]
        work = kernels.flops / np.take(rates, kernels.rate_dtypes)
        traffic = kernels.bytes / stored["peaks"]["bytes_per_us"]
        rest = np.maximum(kernels.time_us - work - traffic, 0)
        # FFT and Winograd do less arithmetic than a direct convolution, and caches beat DRAM.
        work, traffic = np.minimum(kernels.time_us / (work + traffic), 1) * (work, traffic)

    algorithm_us = np.full((len(estimates), _MAX_ALGORITHMS), np.nan)
    for row, estimate in zip(rows, flat, strict=True):
        if estimate.algo is not None:
            algorithm_us[row, estimate.algo] = estimate.time_us
    extra_inputs = (
        *(time, time / row_features[:, COLUMN["roofline_us"]], high / low, uses_tensor_cores),
        [_candidate_id(estimate) for estimate in flat],
        np.nan_to_num(np.log(algorithm_us[rows] / time[:, None]), nan=_ABSENT),
    )
    return TimeComponents(
        parts=np.column_stack([work, traffic, time - kernels.time_us, rest]),
        rate_dtypes=kernels.rate_dtypes,
        log_widths=np.log(high / low),
        tree_inputs=np.column_stack([row_features, *extra_inputs]).astype(np.float32),
    )


class Transfer:
    """A stored transfer, which converts estimates for the source GPU into ones for the target."""

    def __init__(
        self,
        metadata: Mapping[str, Any],
        arrays: Mapping[str, NDArray[Any]],
        columns: Sequence[int],
        engines: EngineModel | None,
        tensor_core: NDArray[np.bool_],
    ) -> None:
        """Read a transfer, or raise KeyError, TypeError or ValueError if it is damaged.

        `engines` is the source GPU's engine model.
        """
        self.best_only = bool(metadata["best_only"])
        self.has_engines = bool(metadata["engines"])
        self.source_engines, self._tensor_core = engines, tensor_core
        self._stored, self._scale = metadata, Scale(**metadata["scale"])
        self._is_scaled = bool("scaling" in metadata and Scaling.from_json(metadata["scaling"]))
        peaks = metadata["peaks"]
        self.dtypes = tuple(metadata["dtypes"])
        self._wide_interval = low, high = tuple(map(float, metadata["wide_interval"]))
        numbers = [*self._scale[1:4], low, high, peaks["bytes_per_us"]]
        for by_dtype in self._scale.compute, peaks["flops_per_us"]:
            numbers += [by_dtype[name] for name in DTYPES]
        if not all(0 < number < 1e12 for number in (*numbers, self._scale.overhead_us + 1)):
            raise ValueError("its factors are not positive numbers")
        self._familiar = Region(metadata["familiar"])
        self._measured_cases = {tuple(case) for case in metadata["seen"]}
        self._interval = low, high = tuple(map(float, metadata["interval"]))
        if not -1e3 < low <= 0 <= high < 1e3:
            raise ValueError("its intervals are invalid")
        self._forest = None
        if self._measured_cases:
            trees = {name: arrays[ARRAY_PREFIX + name] for name in FOREST_ARRAYS}
            self._forest = Forest(
                trees, [*columns, *range(len(COLUMN), len(COLUMN) + EXTRA_TREE_INPUTS)]
            )

    def apply_to_algorithms(
        self, features: NDArray[np.float32], estimates: list[list[Estimate]]
    ) -> list[list[Estimate]]:
        """Transfer algorithms' estimates or, if the timings named no candidates, only `best`."""
        if not self.best_only:
            return self.apply(features, estimates)
        transferred = self.apply(features, with_best(self.source_engines, features, estimates))
        return [group[-1:] for group in transferred]

    def fastest(self, features: NDArray[np.float32], deterministic: bool) -> list[list[Estimate]]:
        """Estimate each problem's fastest engine, under the name that it has on the source GPU."""
        if not self.source_engines:
            return [[] for _ in features]
        return self.apply(features, fastest_engines(self.source_engines, features, deterministic))

    def apply(
        self, features: NDArray[np.float32], estimates: list[list[Estimate]]
    ) -> list[list[Estimate]]:
        """Transfer estimates, and flag as `unfamiliar` those unlike any timing of the target."""
        values = features.tolist()
        cases = [(row[COLUMN["pass"]], row[COLUMN["precision"]]) for row in values]
        estimates = [
            group if DTYPES[int(case[1])] in self.dtypes else []
            for group, case in zip(estimates, cases, strict=True)
        ]
        familiar = np.array(
            [
                inside and (*case, kind_of(estimate.candidate)) in self._measured_cases
                for group, case, inside in zip(
                    estimates, cases, map(self._familiar.contains, values), strict=True
                )
                for estimate in group
            ],
            dtype=bool,
        )
        components = decompose(self._stored, self._tensor_core, features, estimates)
        times = self._scale.times(components)
        if self._forest and (rows := familiar.nonzero()[0].tolist()):
            sums = self._forest.sums(components.tree_inputs, rows, [0] * len(rows))
            times[rows] *= np.exp(np.clip(sums, -_MAX_LOGARITHM, _MAX_LOGARITHM))
        narrow = np.exp(np.outer(components.spreads(self._scale), self._interval))
        wide = np.exp(np.outer(components.log_widths, (-0.25, 0.25))) * self._wide_interval
        if self._is_scaled:  # The source's error and the scaling's are independent.
            own = components.log_widths[:, None] / 2
            wide = np.exp(np.hypot(own, np.log(self._wide_interval)) * (-1, 1))
        ends = times[:, None] * np.where(familiar[:, None], narrow, wide)
        results = zip(times.tolist(), ends.tolist(), familiar.tolist(), strict=True)
        return [
            [
                estimate._replace(
                    time_us=time,
                    low_us=low,
                    high_us=high,
                    unfamiliar=estimate.unfamiliar or not known,
                )
                for estimate, (time, (low, high), known) in zip(group, results, strict=False)
            ]
            for group in estimates
        ]
