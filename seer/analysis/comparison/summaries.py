"""Tells a row such as `Sum` or `Mean`, which sums up other rows, from a kernel of that name."""

import math
import re
import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

from seer.analysis.comparison.outcomes import Case, CaseResult
from seer.core.errors import quoted
from seer.core.io.cells import is_amount, text_of
from seer.core.io.records import Record

_SUMMARY = re.compile(
    r"[\s*]*(sum|mean|average|avg|median|overall|all|total)([ _]time)?( \(.*\))?[\s*:]*", re.I
)
_TOTAL = re.compile(r"[\s*]*((grand )?totals?|overall)([ _]time)?( \(.*\))?[\s*:]*", re.I)
"""Unlike `Sum`, these are no kernel's names."""
TOTALS_NOTE = "Rows of totals are left out."
_AGGREGATES = (math.fsum, statistics.fmean, statistics.median, statistics.geometric_mean)
_ROUNDING = 0.02
"""The share by which a printed sum or mean may differ from that of the printed times."""


def may_be_summary(label: str) -> bool:
    return bool(_SUMMARY.fullmatch(label))


def is_total(cells: Iterable[object]) -> bool:
    """Return whether a row is about the whole table, as its first filled cell says."""
    label = next(filter(None, cells), None)
    return isinstance(label, str) and bool(_TOTAL.fullmatch(label))


def totals_like_rows(totals: Iterable[Record], rows: Sequence[Record]) -> Iterator[Record]:
    """Yield the totals that can be read as rows: each cell is a number or a text of its column."""
    if not rows or not (totals := [row for row in totals if is_total(row.cells[:1])]):
        return
    names = rows[-1].names
    columns = zip(*(map(text_of, row.cells) for row in rows if row.names == names), strict=False)
    labels, *others = map(set, columns)
    has_numbers = [any(map(is_amount, texts)) for texts in others]
    for row in totals if not any(map(is_amount, labels)) else ():
        cells = zip(map(text_of, row.cells[1:]), others, has_numbers, strict=False)
        if row.names == names and all(x in seen or (n and is_amount(x)) for x, seen, n in cells):
            yield row


def is_summary_of_numbered(row: Record, above: Record) -> bool:
    """Return whether such a label stands below a number, where it can be no kernel's name."""
    label = row.cells[0] if row.cells and row.names == above.names else None
    return isinstance(label, str) and may_be_summary(label) and is_amount(text_of(above.cells[0]))


def _summaries(results: Mapping[Case, CaseResult]) -> dict[Case, tuple[str, bool]]:
    """Map each such case that ends its group to its label, and whether it holds the sum or mean.

    A group is the cases that share a summary's other cells, such as its model or its size.
    """
    times = {case: r.timing.value for case, r in results.items() if r.timing and r.has_time}
    labels = {case: next(filter(may_be_summary, case), "") for case in times}
    groupings: dict[tuple[int, ...], defaultdict[Case, list[Case]]] = {}
    found: dict[Case, tuple[str, bool]] = {}
    summaries: set[Case] = set()
    for case in filter(labels.get, times):
        shared = tuple(i for i, cell in enumerate(case) if cell and cell != labels[case])
        if shared not in groupings:
            groupings[shared] = defaultdict(list)
            for other in times:
                groupings[shared][tuple(other[i] for i in shared)].append(other)
        group = groupings[shared][tuple(case[i] for i in shared)]
        position = group.index(case)
        above = [times[other] for other in group[:position] if other not in summaries]
        if len(above) > 1 and all(map(labels.get, group[position:])):
            aggregates = (aggregate(above) for aggregate in _AGGREGATES)
            if any(math.isclose(times[case], value, rel_tol=_ROUNDING) for value in aggregates):
                summaries.add(case)
            found[case] = labels[case], case in summaries
    return found


def drop_summaries(
    baseline: dict[Case, CaseResult], contender: dict[Case, CaseResult]
) -> tuple[list[str], dict[Case, tuple[CaseResult, CaseResult]]]:
    """Remove the totals, and what is a summary on both sides, since one may be chance.

    Return notes that say so, and the totals that are not the sum of the rows. Those hold time that
    no case does, so they still need to be judged.
    """
    sides = baseline, contender
    of_baseline, of_contender = map(_summaries, sides)
    notes = []
    for case in filter(of_contender.__contains__, of_baseline):
        (label, first), (_, second) = of_baseline[case], of_contender[case]
        if first and second:
            del baseline[case], contender[case]
            notes.append(f"{quoted(label)} sums up the rows above it, and is left out.")
        elif not is_total(case):
            notes.append(f"{quoted(label)} does not sum up the rows above it, so it is a case.")
    if all(map(is_total, (*baseline, *contender))):
        return notes, {}
    old, new = ({c: side.pop(c) for c in list(filter(is_total, side))} for side in sides)
    pairs = {case: (old[case], new[case]) for case in old if case in new}
    timed = {case: pair for case, pair in pairs.items() if all(x.has_time for x in pair)}
    return notes + [TOTALS_NOTE] * (len(timed) < len(old | new)), timed
