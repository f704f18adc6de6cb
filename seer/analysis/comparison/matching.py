"""Matches baseline and contender case by case, and judges each pair of times."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from seer.analysis.comparison import gate, names
from seer.analysis.comparison.crossovers import crossovers_of, size_series
from seer.analysis.comparison.keys import (
    KeyColumn,
    case_name,
    common_levels,
    key_columns,
    problem_labels,
)
from seer.analysis.comparison.outcomes import Case, CaseResult, case_results, skipped_settings
from seer.analysis.comparison.printing import format_value
from seer.analysis.comparison.result import (
    FIRST,
    SECOND,
    UNCLEAR,
    Comparison,
    ComparisonRow,
    MemoryUse,
    Regression,
    RowKey,
    Unmatched,
)
from seer.analysis.comparison.result_set import ColumnRole, ReadOptions, ResultSet, is_rate
from seer.analysis.comparison.sizes import as_number, magnitude
from seer.analysis.comparison.summaries import drop_summaries
from seer.analysis.comparison.timing import Timing, log_ratio_margin
from seer.analysis.comparison.words import is_baseline
from seer.core.errors import InputError, quoted
from seer.parsing.logs.contents import BYTES, TIME_US

NOISE = 0.05
"""The default of `--noise`. Two runs differ by more than the repeats of one do: see
benchmarks/comparing.py."""


class Criteria(NamedTuple):
    """The options of `seer compare` that say how names are paired and times are judged."""

    pairs: Sequence[tuple[str, str]]
    exact: bool
    noise: float | None
    fail_slower: float | None
    allow_missing: Sequence[str] = ()

    @property
    def min_difference(self) -> float:
        """The relative difference that a clear win must exceed."""
        if self.noise is not None:
            return self.noise
        return NOISE if self.fail_slower is None else min(NOISE, self.fail_slower)

    def exceeds_noise(self, speedup: float) -> bool:
        return max(speedup, 1 / speedup) > 1 + self.min_difference + 1e-9

    def is_gain(self, speedup: float) -> bool:
        return speedup > 1 and self.exceeds_noise(speedup)


class Speedup(NamedTuple):
    """The baseline's time over the contender's, with its 95% interval if that is known."""

    speedup: float
    low: float | None
    high: float | None
    verdict: str


def judge(baseline: Timing, contender: Timing, rate: bool, criteria: Criteria) -> Speedup:
    speedup = contender.value / baseline.value if rate else baseline.value / contender.value
    margin = math.exp(min(log_ratio_margin(baseline, contender), 50))
    known = baseline.relative_error is not None and contender.relative_error is not None
    verdict = SECOND if speedup > 1 else FIRST
    if max(speedup, 1 / speedup) <= margin or not criteria.exceeds_noise(speedup):
        verdict = UNCLEAR
    low, high = (speedup / margin, speedup * margin) if known else (None, None)
    return Speedup(speedup, low, high, verdict)


def _rounded(value: float) -> float:
    return float(f"{value:.6g}")


def _unit_key(unit: str) -> str:
    """Give `images/sec` and `images_per_s` one spelling."""
    return re.sub(r"/s\w*$", "/s", re.sub(r" ?/ ?|[ _]per[ _]", "/", unit))


class Matcher:
    """Builds a `Comparison` from one pair of baseline and contender after another."""

    def __init__(
        self,
        options: ReadOptions,
        criteria: Criteria,
        if_cut: Sequence[Mapping[RowKey, float]] = (),
    ) -> None:
        """`if_cut` has the speed-ups that would hold if a file were cut off in its last cell."""
        self.comparison = Comparison()
        self.unused_pairs = list(criteria.pairs)
        self._options, self._criteria, self._if_cut = options, criteria, if_cut

    @staticmethod
    def _calls(side: Mapping[Case, CaseResult], i: int, profile: bool) -> names.CallCounts:
        return {
            case[i]: result.timing.repeats if profile and result.timing else None
            for case, result in side.items()
        }

    def _renamed(
        self, baseline_names: names.CallCounts, contender_names: names.CallCounts, sized: bool
    ) -> dict[str, str]:
        """Map the contender's names to the baseline's."""
        requested = {
            pair: matched
            for pair in self._criteria.pairs
            if (matched := names.requested_pair(*pair, baseline_names, contender_names))
        }
        self.unused_pairs = [pair for pair in self.unused_pairs if pair not in requested]
        pairs, guessed = names.pair_names(
            baseline_names, contender_names, requested.values(), self._criteria.exact
        )
        if (
            not pairs
            and sized
            and len(baseline_names) == len(contender_names) == 1
            and not self._criteria.exact
        ):
            pairs, guessed = (
                dict(zip(baseline_names, contender_names, strict=True)),
                list(baseline_names),
            )
        for old in guessed:
            both = " = ".join(map(names.without_arguments, (old, pairs[old])))
            self.comparison.notes.append(f"Paired by a guess: {both}")
        return {new: old for old, new in pairs.items()}

    def _align(
        self,
        keys: Sequence[KeyColumn],
        baseline_cases: Mapping[Case, CaseResult],
        contender_cases: Mapping[Case, CaseResult],
        profile: bool,
    ) -> tuple[dict[Case, Case], dict[str, str]]:
        """Map the baseline's cases to the contender's, and return short names for the output."""
        i = next((i for i, key in enumerate(keys) if key.role is ColumnRole.NAME), None)
        if i is None:
            return {case: case for case in contender_cases if case in baseline_cases}, {}
        old, new = self._calls(baseline_cases, i, profile), self._calls(contender_cases, i, profile)
        renamed = self._renamed(old, new, any(key.role is ColumnRole.SIZE for key in keys))
        cases = {
            baseline_case: case
            for case in contender_cases
            if case[i] in renamed
            and (baseline_case := (*case[:i], renamed[case[i]], *case[i + 1 :])) in baseline_cases
        }
        short = names.short_names(list(new)) | names.short_names(list(old)) if profile else {}
        return cases, short

    def add(self, baseline: ResultSet, contender: ResultSet) -> None:
        timed = all(any(row.timing for row in side.samples) for side in (baseline, contender))
        if timed and _unit_key(baseline.unit) != _unit_key(contender.unit):
            units = [side.unit or "no unit" for side in (baseline, contender)]
            raise InputError(
                f"{baseline.label} gives {units[0]} and {contender.label} {units[1]}: "
                "both need times with a unit, as in time_ms, or the same kind of number"
            )
        comparison, kind = self.comparison, baseline.kind
        comparison.notes += baseline.notes + contender.notes
        baseline, contender = common_levels(baseline, contender, comparison.notes)
        keys = key_columns(baseline, contender, self._options, comparison.notes)
        baseline_keys, contender_keys = (
            [key.baseline for key in keys],
            [key.contender for key in keys],
        )
        if self._criteria.fail_slower is not None:
            by = baseline.find_column(self._options.by or "")
            gate.refuse_unclear_checks(baseline, contender, [*baseline_keys, by])
        baseline_cases = case_results(
            baseline, baseline_keys, skipped_settings(contender, contender_keys)
        )
        contender_cases = case_results(
            contender, contender_keys, skipped_settings(baseline, baseline_keys)
        )
        if kind in ("table", "log"):
            notes, totals = drop_summaries(baseline_cases, contender_cases)
            comparison.notes += notes
            for case, results in totals.items():
                name = case_name(keys, case, kind)
                total = self._judge_case((baseline, contender), (name, name), results, keys, case)
                values = (
                    format_value(x, total.unit) for x in (total.first_value, total.second_value)
                )
                comparison.notes.append(
                    f"{quoted(name)} is no case, and is not the sum of the cases: "
                    f"{' in A, '.join(values)} in B, a speed-up of {total.speedup:.2f}."
                )
        if kind == "problems":
            cases, short = (
                {case: case for case in contender_cases if case in baseline_cases},
                dict[str, str](),
            )
        else:
            cases, short = self._align(
                keys, baseline_cases, contender_cases, kind == contender.kind == "profile"
            )

        labels = problem_labels(contender, contender_keys) | problem_labels(baseline, baseline_keys)

        def name_of(case: Case) -> str:
            name = case_name(keys, [short.get(cell, cell) for cell in case], kind) or "time"
            return f"{labels[case]}: {name}" if labels.get(case) else name

        rows: dict[Case, ComparisonRow] = {}
        for case, baseline_result in baseline_cases.items():
            contender_result = contender_cases[cases[case]] if case in cases else None
            if baseline.unit == BYTES:
                if contender_result and baseline_result.timing and contender_result.timing:
                    sizes = (
                        round(baseline_result.timing.value),
                        round(contender_result.timing.value),
                    )
                    memory = MemoryUse(
                        name_of(case), baseline.label, contender.label, *sizes, baseline.title
                    )
                    comparison.memory.append(memory)
            elif contender_result and baseline_result.has_time and contender_result.has_time:
                both = name_of(case), name_of(cases[case])
                rows[case] = self._judge_case(
                    (baseline, contender), both, (baseline_result, contender_result), keys, case
                )
            else:
                self._add_unmatched(
                    (baseline, contender), name_of(case), baseline_result, contender_result
                )
        paired = set(cases.values())
        for case, contender_result in contender_cases.items() if baseline.unit != BYTES else ():
            if case not in paired:
                self._add_unmatched((baseline, contender), name_of(case), None, contender_result)
        all_series = size_series(keys, rows, self._options.size, kind)
        comparison.rows += rows.values()
        comparison.size_series += all_series
        comparison.crossovers += [
            crossover for series in all_series for crossover in crossovers_of(series)
        ]
        self._add_notes(baseline, contender, list(rows.values()))

    def _add_notes(
        self, baseline: ResultSet, contender: ResultSet, rows: Sequence[ComparisonRow]
    ) -> None:
        notes = self.comparison.notes
        if any(row.first_setting or row.second_setting for row in rows):
            what = "candidate" if baseline.kind == "problems" else "launch setting"
            notes.append(f"Each side counts with its fastest {what} that neither skipped.")
        if self._criteria.fail_slower is not None and is_baseline(contender.label, baseline.label):
            self._options.warn(
                f"--fail-slower checks B, {contender.label}, which sounds like the baseline: "
                "if it is, name it first"
            )
        if not baseline.unit:
            notes.append("The numbers have no unit, and are taken for times: less is faster.")
        if baseline.kind == contender.kind == "profile" and not (
            baseline.pooled or contender.pooled
        ):
            totals = [
                format_value(
                    sum(t.value * (t.repeats or 1) for _, t, _ in side.samples if t), TIME_US
                )
                for side in (baseline, contender)
            ]
            notes.append(f"All launches together: {totals[0]} in A, {totals[1]} in B.")
            if differing := sum(row.first_repeats != row.second_repeats for row in rows):
                notes.append(f"The number of calls differs for {differing} of {len(rows)} kernels.")

    def _add_regression(
        self, sides: tuple[ResultSet, ResultSet], name: str, reason: str | None
    ) -> None:
        if reason and self._criteria.fail_slower is not None:
            failure = Regression(name, reason, sides[0].title, sides[0].label, sides[1].label)
            if not gate.is_allowed(reason, (name, failure.titled), self._criteria.allow_missing):
                self.comparison.failures.append(failure)

    def _judge_case(
        self,
        sides: tuple[ResultSet, ResultSet],
        case_names: tuple[str, str],
        results: tuple[CaseResult, CaseResult],
        keys: Sequence[KeyColumn],
        case: Case,
    ) -> ComparisonRow:
        baseline_time, contender_time = results[0].timing, results[1].timing
        assert baseline_time and contender_time
        criteria, rate = self._criteria, is_rate(sides[0].unit)
        speedup, low, high, verdict = judge(baseline_time, contender_time, rate, criteria)
        if criteria.fail_slower is not None:
            clear, limit = verdict == FIRST, criteria.fail_slower
            slow = criteria.exceeds_noise(speedup) and gate.too_slow(
                baseline_time, contender_time, rate, clear, limit
            )
            reason = f"{1 / speedup:.3g} times as slow" if slow else None
            self._add_regression(
                sides,
                case_names[0],
                gate.failure_reason(*results, sides[1].shared_failures) or reason,
            )
        key = sides[0].title, sides[0].label, sides[1].label, case_names[0]
        if_cut = [speedups[key] for speedups in self._if_cut if key in speedups]
        if verdict == SECOND and not all(map(criteria.is_gain, if_cut)):
            verdict = UNCLEAR
        sizes = {
            column.baseline: as_number(cell)
            for column, cell in zip(keys, case, strict=True)
            if column.role is ColumnRole.SIZE and cell
        }
        ordered = {size for size in sizes.values() if magnitude(str(size)) is not None}
        return ComparisonRow(
            name=case_names[0],
            speedup=_rounded(speedup),
            low=low and _rounded(low),
            high=high and _rounded(high),
            verdict=verdict,
            first=sides[0].label,
            second=sides[1].label,
            first_value=_rounded(baseline_time.value),
            second_value=_rounded(contender_time.value),
            unit=sides[0].unit,
            first_repeats=baseline_time.repeats,
            second_repeats=contender_time.repeats,
            first_setting=results[0].setting,
            second_setting=results[1].setting,
            second_name=case_names[1] if case_names[1] != case_names[0] else None,
            table=sides[0].title,
            size=ordered.pop() if len(ordered) == 1 else None,
            sizes=sizes,
        )

    def _add_unmatched(
        self,
        sides: tuple[ResultSet, ResultSet],
        name: str,
        baseline_result: CaseResult | None,
        contender_result: CaseResult | None,
    ) -> None:
        baseline, contender = (side.label for side in sides)
        self._add_regression(
            sides,
            name,
            gate.failure_reason(baseline_result, contender_result, sides[1].shared_failures),
        )
        timed = [
            bool(side_result and side_result.has_time)
            for side_result in (baseline_result, contender_result)
        ]
        if not any(timed):
            if (
                baseline_result
                and contender_result
                and baseline_result.timing
                and contender_result.timing
            ):
                entry = Unmatched(
                    name, None, "zero on both sides", sides[0].title, baseline, contender
                )
                self.comparison.unmatched.append(entry)
            return
        side, lacking, result = (
            (baseline, contender, contender_result)
            if timed[0]
            else (contender, baseline, baseline_result)
        )
        reason = f"only in {side}" if result is None else f"{result.failure or 'zero'} in {lacking}"
        self.comparison.unmatched.append(
            Unmatched(name, side, reason, sides[0].title, baseline, contender)
        )
