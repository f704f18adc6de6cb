"""Comparing two implementations, cards, library versions or profiles."""

import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from seer.comparison import sides as sheets
from seer.comparison.matching import Matcher, Rules
from seer.comparison.result import UNCLEAR, Comparison
from seer.comparison.sheet import BYTES, SIDE, Request, Sheet
from seer.comparison.sources import read_sheets
from seer.errors import InputError, quoted


def _pairs(files: Sequence[str], request: Request) -> Iterator[tuple[Sheet, Sheet]]:
    read = [read_sheets(file, len(files) == 1, request) for file in files]
    for name in request.where:
        if not any(sheet.find(name) for own in read for sheet in own):
            read[0][0].column(name)
    read = [[sheets.selected(sheet, request) for sheet in own] for own in read]
    if len(read) == 2:
        if files[0] == files[1]:
            read[1] = [replace(sheet, label=f"{sheet.label} again") for sheet in read[1]]
        yield from sheets.across(read[0], read[1], request)
        return
    for sheet in read[0]:
        if len(read[0]) == 1 or len(sheet.values(SIDE)) > 1:
            yield from sheets.within(sheet, request)
        elif sheet.unit != BYTES:
            request.warn(f"{sheet.label}: {quoted(sheet.title or 'a table')} has one side only")


def _note_uncertainty(found: Comparison, rules: Rules) -> None:
    bare = sum(row.low is None for row in found.rows)
    interval = " and outside its interval" * (bare < len(found.rows))
    found.notes.append(f"A clear difference is over {100 * rules.least:g}%{interval}.")
    if bare:
        which = f" for {bare} of {len(found.rows)} rows" if interval else ""
        found.notes.append(f"The uncertainty is unknown{which}: a side has no repeats or spread.")
    if any(
        row.low is None and row.verdict == UNCLEAR and rules.counts(row.speedup)
        for row in found.rows
    ):
        found.notes.append("A difference within the other side's spread is not clear either.")


def run(files: Sequence[str], request: Request, rules: Rules) -> Comparison:
    if list(files) == ["-", "-"]:
        raise InputError("standard input can be read only once")
    if request.by and len(files) == 2 and not request.sides:
        raise InputError("--by is for one file that holds both sides, or goes with --sides")
    matcher = Matcher(request, rules)
    for first, second in _pairs(files, request):
        if request.size:
            first.column(request.size)
        matcher.add(first, second)
    found = matcher.found
    for old, new in matcher.unused_pairs:
        raise InputError(
            f"--pair: the first side has no {quoted(old)}, or the second no {quoted(new)}"
        )
    if not found.rows:
        examples = {entry.reason: entry.name for entry in reversed(found.unmatched)}
        listed = [f"{quoted(name)} is {reason}" for reason, name in reversed(examples.items())]
        raise InputError(
            f"nothing matched between the sides ({'; '.join(listed[:3]) or 'neither has a time'}): "
            "pair renamed kernels with --pair FIRST=SECOND"
        )
    _note_uncertainty(found, rules)
    found.notes = list(dict.fromkeys(found.notes))
    return found


def _warn(message: str) -> None:
    warnings.warn(f"seer: {message}", stacklevel=2)


def compare(
    first: str | os.PathLike[str],
    second: str | os.PathLike[str] | None = None,
    *,
    by: str | None = None,
    sides: Sequence[str] = (),
    where: Mapping[str, object] | None = None,
    pairs: Mapping[str, str] | None = None,
    exact: bool = False,
    each: bool = False,
    time: str | None = None,
    size: str | None = None,
    noise: float | None = None,
    fail_slower: float | None = None,
) -> Comparison:
    """What `seer compare` finds in two files, or in one that holds both sides.

    The arguments are the command's options, with shares as fractions: `fail_slower=0.05`.
    """
    files = [first] if second is None else [first, second]
    if not all(isinstance(file, str | os.PathLike) for file in files):
        raise InputError("compare takes one or two paths")
    if isinstance(sides, str) or len(sides) not in (0, 2):
        raise InputError("sides takes two names")
    for name, share in ("noise", noise), ("fail_slower", fail_slower):
        if share is not None and not (isinstance(share, int | float) and 0 <= share <= 1):
            raise InputError(f"{name} must be a share from 0 to 1, not {quoted(share)}")
    chosen = {name: str(value) for name, value in (where or {}).items()}
    request = Request(_warn, by, list(map(str, sides)), chosen, time, size, each)
    rules = Rules(list((pairs or {}).items()), exact, noise, fail_slower)
    return run([os.fspath(file) for file in files], request, rules)
