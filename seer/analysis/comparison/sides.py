"""Splits result sets into pairs of sides: a baseline (A) and a contender (B)."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from seer.analysis.comparison.names import versions_in
from seer.analysis.comparison.outcomes import Case
from seer.analysis.comparison.result_set import ColumnRole, ReadOptions, ResultSet
from seer.analysis.comparison.sizes import size_text
from seer.analysis.comparison.summaries import is_total
from seer.analysis.comparison.words import BASELINE_WORDS, CONDITION_COLUMNS, is_side_word
from seer.core.errors import InputError, quoted
from seer.core.io.names import key_of, words_of
from seer.parsing.logs.contents import BYTES, SIDE

MAX_SIDES = 12
"""The most sides in one file. The first is the baseline of all the others."""
_VERSION, _RUN = "version in the name", "run in the file"


def _listed(values: Sequence[str]) -> str:
    return ", ".join(map(quoted, values[:8])) + (", ..." if len(values) > 8 else "")


def _find_value(results: ResultSet, column: str, wanted: str) -> str | None:
    """Return the one value of a column that the user's text means."""
    values = results.values(column)
    for fits in (
        lambda value: value in (wanted, size_text(wanted)),
        lambda value: value.lower() == wanted.lower(),
        lambda value: results.kind in ("log", "profile") and wanted.lower() in value.lower(),
    ):
        if len(matches := list(filter(fits, values))) == 1:
            return matches[0]
    return None


def _rows_with(results: ResultSet, column: str, value: str) -> ResultSet:
    i = results.index_of(column)
    return replace(
        results, samples=[sample for sample in results.samples if sample.cells[i] == value]
    )


def select_rows(results: ResultSet, options: ReadOptions) -> ResultSet:
    """Apply `--where`."""
    for name, wanted in options.where.items():
        if (column := results.find_column(name)) is None:
            continue
        if (value := _find_value(results, column, wanted)) is None:
            raise InputError(
                f"{results.label} has no row whose {column} is {quoted(wanted)}: "
                f"it has {_listed(results.values(column))}"
            )
        results = _rows_with(results, column, value)
    return results


def _side(results: ResultSet, column: str, value: str) -> ResultSet:
    """Return the samples with this value as a side of their own, labelled by it."""
    side = _rows_with(results, column, value)
    columns = side.columns | {column: ColumnRole.OTHER}
    if (
        results.columns[column] is ColumnRole.SETTING
        and results.kind == "problems"
        and "level" in columns
    ):
        columns["level"] = ColumnRole.OTHER
    return replace(side, label=value, columns=columns)


def _pairs_cases(results: ResultSet, column: str) -> bool:
    """Return whether some case has samples for several of the column's values."""
    i = results.index_of(column)
    others = [
        results.index_of(name)
        for name in results.with_role(ColumnRole.NAME, ColumnRole.SIZE)
        if name != column
    ]
    seen: dict[Case, str] = {}
    return any(
        seen.setdefault(tuple([cells[j] for j in others]), cells[i]) != cells[i]
        for cells, _, _ in results.samples
    )


def _side_column(results: ResultSet) -> str | None:
    """Return the column that most likely tells the sides of one file apart."""

    def score(column: str) -> tuple[int, ...]:
        key, values = key_of(column), results.values(column)
        named = any(is_side_word(word) for value in values for word in words_of(value))
        usual = (
            len(CONDITION_COLUMNS) - CONDITION_COLUMNS.index(key) if key in CONDITION_COLUMNS else 0
        )
        return results.columns[column] is not ColumnRole.NAME, usual, named, len(values) == 2

    keys = results.with_role(ColumnRole.NAME, ColumnRole.SIZE)
    candidates = results.with_role(ColumnRole.CONDITION, ColumnRole.NAME)
    if results.kind == "problems":
        candidates = [
            name
            for name in results.with_role(ColumnRole.CONDITION)
            if name not in ("dtype", "layout")
        ]
        candidates += [name for name in results.with_role(ColumnRole.SETTING) if name != "level"]
    elif results.kind != "table":
        candidates = results.with_role(ColumnRole.CONDITION)
    candidates = [
        column
        for column in candidates
        if 1 < len(values := results.values(column)) <= MAX_SIDES
        and (
            len(values) == 2
            or (results.columns[column] is not ColumnRole.SETTING and keys != [column])
        )
        and (results.kind == "profile" or _pairs_cases(results, column))
    ]
    return max(candidates, key=score, default=None)


def _one_side_error(results: ResultSet) -> InputError:
    hints = {"table": "--by COLUMN", "problems": "--sides FIRST SECOND or --by COLUMN"}
    hint = f", or tell its sides apart with {hints[results.kind]}" if results.kind in hints else ""
    return InputError(f"{results.label} holds one side only: give a second file{hint}")


def _split_runs(results: ResultSet) -> ResultSet:
    """Split two runs that were joined end to end, and show only by starting with the same case."""
    indices = list(
        map(
            results.index_of,
            results.with_role(ColumnRole.NAME, ColumnRole.SIZE, ColumnRole.SETTING),
        )
    )
    cases = [tuple(sample.cells[i] for i in indices) for sample in results.samples]
    starts = [i for i in range(1, len(cases)) if cases[i] == cases[0] != cases[i - 1]]
    if len(starts) != 1 or len(set(cases[: starts[0]]) & set(cases[starts[0] :])) < 2:
        raise _one_side_error(results)
    samples = [
        sample._replace(cells=(*sample.cells, f"run {1 + (i >= starts[0])}"))
        for i, sample in enumerate(results.samples)
    ]
    notes = [*results.notes, f"{results.label} lists its cases twice, which is taken for two runs."]
    columns = results.columns | {_RUN: ColumnRole.CONDITION}
    return replace(results, columns=columns, samples=samples, notes=notes)


def _column_with(results: ResultSet, options: ReadOptions, wanted: Sequence[str]) -> str:
    """Return the column that has the values which `--sides` names."""
    if options.by:
        return results.require_column(options.by)
    columns = results.with_role(ColumnRole.CONDITION, ColumnRole.SETTING, ColumnRole.NAME)
    for column in columns:
        if all(_find_value(results, column, value) is not None for value in wanted):
            return column
    partly = [c for c in columns if any(_find_value(results, c, value) for value in wanted)]
    if likely := partly[0] if partly else results.find_column("candidate") or _side_column(results):
        return likely
    raise _one_side_error(results)


def _requested_side(
    results: ResultSet, options: ReadOptions, wanted: str, all_wanted: Sequence[str]
) -> ResultSet:
    column = _column_with(results, options, all_wanted)
    if (value := _find_value(results, column, wanted)) is None:
        raise InputError(
            f"{results.label} has no one {column} {quoted(wanted)}: "
            f"it has {_listed(results.values(column))}"
        )
    return _side(results, column, value)


def _split_versions(results: ResultSet) -> ResultSet | None:
    """Find the sides in names such as `scan_naive` and `scan_tiled`, where nothing else varies."""
    named = results.with_role(ColumnRole.NAME)
    if not named or any(
        len(results.values(name)) > 1 for name in results.with_role(ColumnRole.CONDITION)
    ):
        return None
    i, names = results.index_of(named[0]), results.values(named[0])
    versions = versions_in(names)
    # A library's many kernels have a few such names by chance.
    families = Counter(family for family, _ in versions.values())
    paired = sum(count for count in families.values() if count > 1)
    if results.kind == "problems" or not paired or 5 * paired < len(names):
        return None
    if results.kind != "profile" and len(names) < 3:
        return None
    samples = [
        sample._replace(cells=(*sample.cells[:i], family, *sample.cells[i + 1 :], version))
        for sample in results.samples
        if sample.cells[i] in versions
        for family, version in [versions[sample.cells[i]]]
    ]
    if results.kind == "profile":  # Its order is that of the times.
        samples.sort(key=lambda sample: (sample.cells[-1] not in BASELINE_WORDS, sample.cells[-1]))
    unpaired = len(names) - len(versions)
    notes = [
        *results.notes,
        *[f"Names without another version, left out: {unpaired}."] * bool(unpaired),
    ]
    columns = results.columns | {_VERSION: ColumnRole.CONDITION}
    return replace(results, columns=columns, samples=samples, notes=notes)


def _pairs_within(
    results: ResultSet, options: ReadOptions
) -> Iterator[tuple[ResultSet, ResultSet]]:
    """Yield one result set's sides in order. Of more than two, each is paired with the first."""
    if not (options.by or _has_two_sides(results)):  # A total must not pass for a side.
        cases = [sample for sample in results.samples if not is_total(sample.cells[:1])]
        results = replace(results, samples=cases or results.samples)
    whole_names = options.sides and any(
        _find_value(results, column, options.sides[0]) == options.sides[0]
        for column in results.with_role(ColumnRole.NAME)
    )
    if not (options.by or whole_names) and (versioned := _split_versions(results)):
        results, options = versioned, options._replace(by=_VERSION)
    if options.sides:
        baseline, contender = (
            _requested_side(results, options, name, options.sides) for name in options.sides
        )
        yield baseline, contender
        return
    column = results.require_column(options.by) if options.by else _side_column(results)
    if column is None:
        results, column = _split_runs(results), _RUN
    values = list(filter(None, results.values(column)))
    if not 1 < len(values) <= MAX_SIDES:
        raise InputError(
            f"{results.label} has {len(values)} values of {column} ({_listed(values)}): "
            "there must be two, or name two with --sides"
        )
    for value in values[1:]:
        yield _side(results, column, values[0]), _side(results, column, value)


def _against_nothing(baseline: ResultSet, label: str) -> tuple[ResultSet, ResultSet]:
    """Pair a table that the contender lacks with an empty one, so that its rows are unmatched."""
    return baseline, replace(baseline, label=label, samples=[])


def _has_two_sides(results: ResultSet) -> bool:
    conditions = results.with_role(ColumnRole.CONDITION)
    return any(len(results.values(column)) > 1 for column in conditions)


def pairs_in_one_file(
    result_sets: Sequence[ResultSet], options: ReadOptions
) -> Iterator[tuple[ResultSet, ResultSet]]:
    """Yield each baseline and contender of a file that holds both."""
    two_sided = list(filter(_has_two_sides, result_sets)) or result_sets[:1]
    pairs = [pair for results in two_sided for pair in _pairs_within(results, options)]
    yield from pairs
    for results in result_sets:
        if results.unit == BYTES or any(results is other for other in two_sided):
            continue
        options.warn(f"{results.label}: {quoted(results.title or 'a table')} has one side only")
        for baseline, contender in dict.fromkeys((a.label, b.label) for a, b in pairs):
            if SIDE in results.columns and results.values(SIDE) == [baseline]:
                yield _against_nothing(_side(results, SIDE, baseline), contender)


def _are_partners(baseline: ResultSet, contender: ResultSet, by_unit: bool) -> bool:
    alike = baseline.title == contender.title and (baseline.unit == BYTES) == (
        contender.unit == BYTES
    )
    return alike and not (by_unit and baseline.unit != contender.unit)


def pairs_across_files(
    baselines: Sequence[ResultSet], contenders: Sequence[ResultSet], options: ReadOptions
) -> Iterator[tuple[ResultSet, ResultSet]]:
    """Pair the result sets of two files by title, and by unit where both have several."""

    def side_of(results: ResultSet, i: int) -> ResultSet:
        results = replace(results, shared_failures=frozenset())
        if options.by and not options.sides:
            column = results.require_column(options.by)
            if len(results.values(column)) > 1:
                raise InputError(
                    f"{results.label} has several values of {quoted(column)}: with two files, "
                    "--by then goes with --sides"
                )
            return replace(results, columns=results.columns | {column: ColumnRole.OTHER})
        if not options.sides:
            return results
        side = _requested_side(results, options, options.sides[i], [options.sides[i]])
        return replace(side, label=f"{side.label} in {results.label}")

    by_unit = len(baselines) > 1 < len(contenders)
    for baseline in baselines:
        partners = [
            contender for contender in contenders if _are_partners(baseline, contender, by_unit)
        ]
        for contender in partners:
            yield side_of(baseline, 0), side_of(contender, 1)
        if not partners and baseline.unit != BYTES:
            with suppress(InputError):  # The table is not of the side that was asked for.
                yield _against_nothing(side_of(baseline, 0), contenders[0].label)
