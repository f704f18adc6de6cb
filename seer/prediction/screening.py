"""Check a model's raw estimates against the errata and the roofline, and sort them."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from seer.core.problem import Conv
from seer.prediction.errata import ANY_ENGINE, reason_against
from seer.prediction.estimates import Estimate, RankedEstimates, ranked
from seer.prediction.features import COLUMN, feature_matrix
from seer.prediction.model import Model

Estimator = Callable[[NDArray[np.float32]], list[list[Estimate]]]
"""Returns the raw estimates for each row of features."""

_FLOPS, _BYTES = COLUMN["flops"], COLUMN["bytes"]
_ROUNDING = 1.000001
"""Features are float32."""


def screen(model: Model, convs: Sequence[Conv], estimator: Estimator) -> list[RankedEstimates]:
    """Estimate problems as cuDNN runs them, set the barred candidates aside, and rank the rest."""
    features, errata = feature_matrix(convs, model.peak_rates), model.errata()
    results = []
    for conv, values, estimates in zip(convs, features.tolist(), estimator(features), strict=True):
        barred_names = errata.barred(values)
        allowed, barred = _raised_to_roofline(model, conv, values, estimates), {}
        if barred_names:
            barred = {e: why for e in allowed if (why := _why_barred(model, barred_names, e))}
        if barred:
            allowed, barred = [e for e in allowed if e not in barred], dict(sorted(barred.items()))
        extrapolated = model.coverage.is_outside(conv, values)
        results.append(RankedEstimates(ranked(allowed), extrapolated, barred))
    return results


def _why_barred(model: Model, barred_names: Mapping[str, str], estimate: Estimate) -> str | None:
    """Return the reason why a candidate is barred, if it is.

    An algorithm is also barred along with the engine that it most likely runs.
    """
    reason = reason_against(barred_names, estimate.candidate)
    if reason or estimate.algo is None or model.transfer:
        return reason
    # Where PyTorch avoids cuDNN altogether, no one engine is at fault.
    by_engine = {name: why for name, why in barred_names.items() if name != ANY_ENGINE}
    return reason_against(by_engine, model.variant_of(estimate).name)


def _raised_to_roofline(
    model: Model, conv: Conv, features: Sequence[float], estimates: list[Estimate]
) -> list[Estimate]:
    """Raise impossibly short times to the roofline, and flag them, since the net is unreliable."""
    if not (peaks := model.roofline):
        return estimates
    # This is quick, and no candidate's floor is higher.
    highest_us = _ROUNDING * max(
        features[_FLOPS] / peaks.flops_per_us[conv.dtype], features[_BYTES] / peaks.bytes_per_us
    )
    return [e if e.low_us >= highest_us else _raised(e, model.floor_us(conv, e)) for e in estimates]


def _raised(estimate: Estimate, floor_us: float) -> Estimate:
    if estimate.low_us >= floor_us:
        return estimate
    growth = max(1, floor_us / estimate.time_us)
    return estimate._replace(
        time_us=max(estimate.time_us, floor_us),
        low_us=floor_us,
        high_us=estimate.high_us * growth,
        unfamiliar=estimate.unfamiliar or growth > 1 or estimate.is_uncertain,
    )
