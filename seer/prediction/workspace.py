"""Work out an engine's workspace from a rule, or else bound the latency net's estimate.

Many engines need only copies of some of the three tensors, in another layout or with padded
channels, and a few more bytes. Which copies they need follows from the problem's *case*: a string
of bits that describe its layout and channels. A rule holds for the cases with a given prefix.
"""

import re
from collections.abc import Mapping, Sequence
from operator import itemgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from seer.core.candidates import BUFFERS_FOR_SAMPLES
from seer.prediction.catalog import Catalog, Variant
from seer.prediction.features import COLUMN

CASE_BITS = 10
COPIES = 4
"""A rule takes each tensor in one of these ways: not at all, as it is, with its channels padded to
16 bytes, or padded to 8 bytes. The last makes no copy if the tensors are in that form already."""
MAX_EXTRA_BYTES = 2048
"""The most that a rule adds to the copies."""
SURELY_NONE = -4.0
"""Below this logit of the latency net, an engine is trusted to need no workspace."""
DEFAULT_MARGIN = (2, 0)
"""The factor and the further bytes that lead from the latency net's estimate to an upper bound."""

_LOGITS = np.array([[0], [SURELY_NONE]])
"""The first row is for the likely size, and the second for the bound."""
_ALIGNMENT = 16
_LARGEST_EXACT = 1 << 24
"""Features are float32, and so hold larger whole numbers only roughly."""
_OTHER_KNOBS = re.compile(r"_k(?!25=)[^_]*")
"""Matches every knob but `CUDNN_KNOB_TYPE_WORKSPACE`."""
_SIZES = itemgetter(*(COLUMN[k] for k in ("n", "groups", "inputs", "taps", "outputs", "precision")))
_CASE = itemgetter(*(COLUMN[k] for k in ("group_c", "group_k", "channels_last", "packs_groups")))

Rules = Mapping[str, Mapping[str, Sequence[int]]]
"""By `rule_key` and prefix: the way to take x, w and y, and the least and most extra bytes."""
Margins = Mapping[str, Sequence[float]]
"""By `margin_key`: what replaces `DEFAULT_MARGIN`."""


def margin_key(variant: Variant) -> str:
    """Name the variants that share a margin."""
    return f"{variant.pass_} {_OTHER_KNOBS.sub('', variant.name)}"


def rule_key(variant: Variant) -> str:
    """Name the variants that share rules. Those with split-K have none, and get an empty name."""
    return "" if "*" in variant.name else margin_key(variant)


def _tensor_sizes(features: Sequence[float], group_c: int, group_k: int) -> list[int]:
    """Return the aligned bytes of x, w and y, if a group had these channels."""
    n, groups, inputs, taps, outputs, precision = map(int, _SIZES(features))
    unit = groups * (2 if precision > 1 else 4)
    counts = n * group_c * inputs, group_c * group_k * taps, n * group_k * outputs
    return [-(-count * unit // _ALIGNMENT) * _ALIGNMENT for count in counts]


def case_and_copies(features: Sequence[float]) -> list[int]:
    """Return a problem's case, or -1 if no rule may serve it, and then the bytes of its copies.

    Those are of x, w and y for each of the `COPIES` in turn.
    """
    _, groups, inputs, taps, outputs, precision = _SIZES(features)
    c, k, channels_last, packs_groups = map(int, _CASE(features))
    lanes = 8 if precision > 1 else 4
    case = 0
    for bit in (
        *(channels_last, c % lanes == 0, k % lanes == 0, taps == 1, groups > 1, packs_groups),
        *(precision > 1, c == 1, k == 1, min(inputs, outputs) == 1),
    ):
        case = 2 * case + bit
    padded = _tensor_sizes(features, c + -c % lanes, k + -k % lanes)
    c_gap, k_gap = -c % (lanes // 2), -k % (lanes // 2)
    is_ready = channels_last and not c_gap and not k_gap
    half_padded = [0, 0, 0] if is_ready else _tensor_sizes(features, c + c_gap, k + k_gap)
    case = case if max(inputs, outputs) < _LARGEST_EXACT else -1
    return [case, 0, 0, 0, *_tensor_sizes(features, c, k), *padded, *half_padded]


class WorkspaceRules:
    """A model's rules, as a table by variant and case."""

    def __init__(self, stored: Rules, margins: Margins, catalog: Catalog) -> None:
        """Build the table, or raise TypeError or ValueError if its inputs are damaged."""
        rules: list[Sequence[int]] = [(0, 0, 0, 0, 0)]
        # Rule 0 stands for none. The last row and column hold nothing else.
        self._table = np.zeros((len(stored) + 1, (1 << CASE_BITS) + 1), dtype=np.int32)
        for row, by_prefix in zip(self._table, stored.values(), strict=False):
            for prefix, rule in by_prefix.items():
                first, last = (int(prefix.ljust(CASE_BITS, bit), 2) for bit in "01")
                row[first : last + 1] = len(rules)
                rules.append(rule)
        numbers = np.array(rules, dtype=np.int64)
        if not 0 <= numbers.min() <= numbers[:, :3].max() < COPIES:
            raise ValueError("its workspace rules are invalid")
        self._columns, self._extras = 3 * numbers[:, :3] + (1, 2, 3), numbers[:, 3:].T
        rows = {key: row for row, key in enumerate(stored)}
        self._rows = np.array([rows.get(rule_key(variant), -1) for variant in catalog.variants])
        self._margins = np.array(
            [margins.get(margin_key(variant), DEFAULT_MARGIN) for variant in catalog.variants],
            float,
        ).T
        # The net has seen such an engine with cuDNN's number of buffers, which can be smaller.
        self._further_filters = catalog.splits_by_samples * BUFFERS_FOR_SAMPLES
        if not ((self._margins >= [[1], [0]]) & (self._margins < [[1e3], [1e12]])).all():
            raise ValueError("its workspace margins are invalid")

    def sizes(
        self,
        features: NDArray[np.float32],
        rows: NDArray[np.intp],
        variants: NDArray[np.intp],
        net_bytes: NDArray[Any],
        net_logits: NDArray[Any],
    ) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Return the likely size, and an upper bound, for `variants[i]` on `features[rows[i]]`.

        The latency net says how much each needs if it needs any, and gives the logit that it does.
        """
        problems = np.array(list(map(case_and_copies, features.tolist())), dtype=np.int64)
        rules = self._table[self._rows[variants], problems[rows, 0]]
        copies = problems[rows[:, None], self._columns[rules]].sum(axis=1)
        least, most = copies + self._extras[:, rules]
        factor, extra = self._margins.take(variants, axis=1)
        extra = extra + self._further_filters[variants] * features[rows, COLUMN["w_bytes"]]
        by_net = np.ceil([net_bytes, factor * net_bytes + extra]).astype(np.int64)
        sizes = np.where(rules > 0, most, by_net)
        likely, bound = sizes * ((least > 0) & (rules > 0) | (net_logits > _LOGITS))
        return likely, bound
