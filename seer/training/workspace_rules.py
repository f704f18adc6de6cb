"""Find the rules and the margins that bound engines' workspaces, from the sizes cuDNN reported."""

from collections.abc import Iterator
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from seer.prediction.catalog import Catalog
from seer.prediction.kernel_model import KernelModel
from seer.prediction.workspace import (
    CASE_BITS,
    COPIES,
    MAX_EXTRA_BYTES,
    Margins,
    Rules,
    case_and_copies,
    margin_key,
    rule_key,
)

MIN_PROBLEMS = 15
"""A rule must hold for this many problems, and fail for none."""
_MIN_PROBLEMS_OF_SEVERAL_CASES = 150
"""A rule for a short prefix also speaks for cases that were never seen, so it needs more."""
MIN_ROWS_FOR_MARGIN = 100
_COVERAGE = 0.997
_FACTORS = np.array([2, 3, 4, 6, 8])

_FORMULAS = np.array(list(product(range(COPIES), repeat=3)))


def _rules(
    prefix: str, problems: NDArray[Any], cases: NDArray[Any], extras: NDArray[Any]
) -> Iterator[tuple[str, list[int]]]:
    """Yield a rule that is exact for all these rows, or else divide them by their next bit.

    `extras` holds the bytes that each formula leaves unexplained. Within one case they may vary.
    """
    count, remaining = len(np.unique(problems)), CASE_BITS - len(prefix)
    if count < MIN_PROBLEMS:
        return
    least, most = extras.min(axis=0), extras.max(axis=0)
    holds = (least >= 0) & (most <= MAX_EXTRA_BYTES)
    if remaining:
        holds &= (least == most) & (count >= _MIN_PROBLEMS_OF_SEVERAL_CASES)
    if holds.any():
        best = np.where(holds, most - least, np.inf).argmin()
        yield prefix, [*_FORMULAS[best].tolist(), int(least[best]), int(most[best])]
    elif remaining:
        for bit in (0, 1):
            part = (cases >> (remaining - 1)) % 2 == bit
            yield from _rules(f"{prefix}{bit}", problems[part], cases[part], extras[part])


def fit_workspace_rules(
    rows: pd.DataFrame, features: NDArray[np.float32], catalog: Catalog
) -> Rules:
    """Return the rules for the training rows, which have the column `variant_index`."""
    rows = rows[(rows["level"] == "engine") & (rows["variant_index"] >= 0) & rows["supported"]]
    rows = rows[rows["workspace_bytes"].notna()]
    measured, problems = np.unique(rows["problem"].to_numpy(), return_inverse=True)
    described = np.array([case_and_copies(values.tolist()) for values in features[measured]])
    keys = np.array(list(map(rule_key, catalog.variants)))[rows["variant_index"].to_numpy(int)]
    sizes, rules = rows["workspace_bytes"].to_numpy(np.int64), {}
    for key in sorted(set(keys.tolist()) - {""}):
        chosen = (keys == key) & (described[problems, 0] >= 0)
        part = described[problems[chosen]]
        extras = sizes[chosen, None] - part[:, 3 * _FORMULAS + (1, 2, 3)].sum(axis=2)
        if found := dict(_rules("", problems[chosen], part[:, 0], extras)):
            rules[key] = found
    return rules


def fit_workspace_margins(
    kernel_model: KernelModel, rows: pd.DataFrame, features: NDArray[np.float32]
) -> Margins:
    """Return each engine's tightest margin that covers nearly all of the validation rows.

    Only those count whose bound rests on the latency net's estimate.
    """
    rows = rows[(rows["level"] == "engine") & (rows["variant_index"] >= 0) & rows["timed"]]
    rows = rows[rows["workspace_bytes"].notna()]
    if len(rows) < MIN_ROWS_FOR_MARGIN:
        return {}
    problems, problem_of_row = np.unique(rows["problem"].to_numpy(), return_inverse=True)
    encoded, variants = kernel_model.encode(features[problems]), rows["variant_index"].to_numpy(int)
    latency = kernel_model.latency(
        encoded, problem_of_row, variants, rows["split_k"].to_numpy(float)
    )
    estimates, logits = latency.workspaces()
    likely, bounds = kernel_model.workspace_rules.sizes(
        encoded.features, problem_of_row, variants, estimates, logits
    )
    by_net = bounds > np.maximum(likely, estimates + 1)
    keys = np.array(list(map(margin_key, kernel_model.catalog.variants)))[variants]
    sizes, margins = rows["workspace_bytes"].to_numpy(float), {}
    for key in sorted(set(keys.tolist())):
        if (chosen := by_net & (keys == key)).sum() >= MIN_ROWS_FOR_MARGIN:
            scaled = np.outer(_FACTORS, estimates[chosen])
            extras = np.quantile(sizes[chosen] - scaled, _COVERAGE, axis=1, method="higher").clip(0)
            best = np.log(scaled + extras[:, None]).mean(axis=1).argmin()
            margins[key] = [float(_FACTORS[best]), int(extras[best]) + bool(extras[best])]
    return margins
