"""Predict a step on several GPUs and at several batch sizes, and rank them by speed or by cost."""

import math
from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

from seer.core.errors import InputError, quoted
from seer.network.memory import Batch, at_batch
from seer.network.picking import WorkspaceLimits
from seer.network.prices import Prices
from seer.network.report import Report, predict_step
from seer.network.step_predictor import ModelFolder, StepPredictor
from seer.network.workloads import Trace
from seer.prediction import registry

ALL = "all"

_US_PER_HOUR = 3600e6
_ESTIMATED = (
    "the times on {} are estimates from specifications, so mind the likely ranges; `seer gpus` "
    "says what they rest on"
)
_FASTEST_ENGINES = (
    "on {} convolutions have their fastest engines, as with cudnn.benchmark; any other GPU has "
    "PyTorch's default engines"
)
_ASSUMED_RATES = "on {} some rates are unknown, and are taken from similar GPUs"


class Comparison(NamedTuple):
    """The reports, and their warnings without repeats."""

    reports: list[Report]
    warnings: list[str]
    left_out: list[str]
    """Those of the warnings that say why a GPU or a price is missing."""


class Contenders:
    """The GPUs to compare. They are ranked if `all` is among their names, or if there are prices.

    Without names, they are those with a price, or else this machine's GPU. Among several, one that
    is unknown is left out with a warning.
    """

    def __init__(self, gpus: Sequence[str], model: ModelFolder, prices: Prices) -> None:
        is_all = [isinstance(gpu, str) and gpu.lower() == ALL for gpu in gpus]
        if model and any(is_all):
            raise InputError("a model of your own is of one GPU, and so does not go with all")
        self.is_ranked = any(is_all) or bool(prices)
        named = [gpu for gpu, every in zip(gpus, is_all, strict=True) if not every]
        names: list[str | None] = [*registry.gpu_names() * any(is_all), *named] or [*prices]
        names = names or [None]
        self.warnings: list[str] = []
        found, errors = {}, []
        for name in dict.fromkeys(names):
            try:
                predictor = StepPredictor(name, model)
            except InputError as error:
                errors.append(error)
                self.warnings.append(f"{quoted(name)} is left out: {_without_list(error)}")
            else:
                found[predictor.gpu] = predictor
        if not found:
            raise errors[0]
        self.predictors = list(found.values())
        self.is_several = self.is_ranked or len(found) + len(errors) > 1
        self._prices: dict[str, float] = {}
        for name, price in prices.items():
            priced = [gpu for gpu, predictor in found.items() if predictor.model.is_of(name)]
            if not priced and name not in names and not registry.is_known(name):
                self.warnings.append(
                    f"the price of {quoted(name)} is of no GPU that seer knows"
                    + registry.similar_names(name)
                )
            if any(self._prices.setdefault(gpu, price) != price for gpu in priced):
                raise InputError(f"the {priced[0]} has two prices: keep one")

    def compare(
        self, trace: Trace, batches: Sequence[Batch], limits: WorkspaceLimits
    ) -> Comparison:
        """Return a report for each batch size on each GPU.

        A GPU that cannot run a step is left out with a warning. If none can, InputError is raised.
        """
        caveats = [caveat for predictor in self.predictors for caveat in predictor.caveats()]
        common = [*trace.warnings, *caveats]
        reports, warnings, errors, left_out = [], [], [], [*self.warnings]
        for predictor, batch in product(self.predictors, batches):
            label = f"{predictor.gpu}, batch {batch or trace.batch}"
            try:
                report = predict_step(at_batch(trace, batch, predictor), predictor, limits)
            except InputError as error:
                errors.append(error)
                left_out.append(f"{label} is left out: {error}")
                continue
            if price := self._prices.get(report.gpu):
                report.price_per_hour = price
                cost = price * report.step_us / _US_PER_HOUR * 1e6 / report.samples
                report.cost_per_million = float(f"{cost:.4g}")
            reports.append(report)
            if not self.is_ranked:
                warnings += [f"{label}: {text}" for text in report.warnings if text not in common]
        if not reports:
            raise errors[0]
        if not self.is_ranked:
            return Comparison(reports, [*common, *warnings, *left_out], left_out)
        reports.sort(key=_rank_key)
        for rank, report in enumerate(reports, 1):
            report.rank = None if report.fits is False else rank
        best = [f"{reports[0].gpu}: {text}" for text in reports[0].warnings if text not in common]
        ranked = {report.gpu for report in reports}
        caveats = _caveats([item for item in self.predictors if item.gpu in ranked])
        return Comparison(reports, [*trace.warnings, *caveats, *best, *left_out], left_out)


def _caveats(predictors: Sequence[StepPredictor]) -> list[str]:
    """Return the caveats of all the GPUs together, as a ranking is too long for each one's."""
    affected = {
        _ESTIMATED: [item.gpu for item in predictors if item.model.basis == "spec"],
        _FASTEST_ENGINES: [item.gpu for item in predictors if not item.knows_defaults],
        _ASSUMED_RATES: [item.gpu for item in predictors if item.spec and item.spec.assumed_rates],
    }
    return [
        text.format(f"{len(gpus)} of these GPUs" if len(gpus) > 1 else f"the {gpus[0]}")
        for text, gpus in affected.items()
        if gpus
    ]


def _without_list(error: InputError) -> str:
    return str(error).partition("; known GPUs")[0]


def _rank_key(report: Report) -> tuple[bool, float, float, float]:
    """Put first what fits, then the cheapest, then the fastest by wall time and by device time."""
    cost = report.cost_per_million or math.inf
    return report.fits is False, cost, report.step_us / report.samples, -report.samples_per_s
