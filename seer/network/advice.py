"""What to change, by the time that it is predicted to save. Each change is tried alone."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from seer.candidates import level_of
from seer.errors import InputError
from seer.model.gains import DOUBT, doubt_us
from seer.network import picking
from seer.network.card import Card
from seer.network.subjects import Calls, Change, Trace, with_layers
from seer.network.tasks import Task
from seer.operators.defaults import runs_as
from seer.operators.pieces import Piece
from seer.problem import Conv
from seer.selection import Demands, forecasts
from seer.sources.operands import MULTIPLE, Sizes, changed, padded

Subject = Trace | Calls

_GROUP_WIDTHS = (8, 16, 32, 64)
_NEAR_BATCH, _NEAR_SIZE = 0.25, 0.15
_DEVIATIONS = 1.64
_COMMON_ERROR = 0.03
"""Of the time that a change touches: an error that its pieces may all have alike."""
_LEAST_SHARE = 0.02
"""Two measurements of a step differ by about half of this."""


@dataclass(frozen=True)
class Advice:
    kind: str
    """`engine`, `layout`, `precision`, `input_channels`, `channels`, `group_width`, `batch` or
    `size`."""
    value: str
    saving_us: float
    """For another batch or a smaller size: in the time that as many samples or pixels take."""
    share: float
    noise_us: float
    changes: str
    """`nothing` but the order of sums, the `numerics`, or the `architecture`."""
    message: str


class _Idea(NamedTuple):
    kind: str
    value: str
    changes: str
    message: str
    tasks: Sequence[Task]
    work: float = 1
    """Over the present step's."""
    growth: dict[Piece, float] | None = None
    """Factors on the times of pieces that are not timed anew."""


def _convs(tasks: Sequence[Task]) -> list[Conv]:
    return list(dict.fromkeys(task.piece.conv for task in tasks if task.piece.conv))


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def _retraced(subject: Subject, change: Change, *words: str, work: float = 1) -> Iterator[_Idea]:
    with suppress(InputError):  # The network cannot run so.
        kind, value, changes, message = words
        yield _Idea(kind, value, changes, message, subject.changed(change).tasks, work)


def _settings(subject: Subject, card: Card) -> Iterator[_Idea]:
    convs = _convs(subject.tasks)
    layouts = {conv.layout for conv in convs if conv.ndim > 1}
    if "nchw" in layouts:
        form = "channels_last_3d" if max(conv.ndim for conv in convs) == 3 else "channels_last"
        message = f"put the network and its input in channels-last: memory_format=torch.{form}"
        yield from _retraced(subject, Change(layout="nhwc"), "layout", "nhwc", "nothing", message)
    if "nhwc" in layouts:
        message = "leave channels-last: memory_format=torch.contiguous_format"
        yield from _retraced(subject, Change(layout="nchw"), "layout", "nchw", "nothing", message)
    tensors = [tensor for task in subject.tasks for tensor in task.piece.call.inputs[:1]]
    single = sum(tensor.bytes for tensor in tensors if tensor.dtype == "float32")
    if 2 * single > sum(tensor.bytes for tensor in tensors):
        message = "run in fp16, weights included: .half()"
        yield from _retraced(subject, Change("fp16"), "precision", "fp16", "numerics", message)
    if card.model.has_tf32 and any(conv.dtype == "fp32" for conv in convs):
        message = "allow TF32 in convolutions: torch.backends.cudnn.allow_tf32 = True"
        yield from _retraced(subject, Change("tf32"), "precision", "tf32", "numerics", message)


def _padding(tasks: Sequence[Task], kind: str, counts: set[int]) -> Iterator[_Idea]:
    if not (counts := {count for count in counts if count % MULTIPLE}):
        return

    def pad(conv: Conv) -> Conv:
        wide: Any = {
            name: padded(count) for name in "ck" if (count := getattr(conv, name)) in counts
        }
        return changed(conv, wide) if conv.groups == 1 else conv

    growth = {
        piece: padded(first.sizes[1]) / first.sizes[1]
        for piece in {task.piece for task in tasks if not task.piece.conv}
        for first in piece.call.inputs[:1]
        if len(first.sizes) > 2 and first.sizes[1] in counts
    }
    value = " ".join(map(str, sorted(counts)))
    steps = ", ".join(f"{count} to {padded(count)}" for count in sorted(counts))
    what = "the input's channels" if kind == "input_channels" else "the layers' channels"
    message = f"pad {what} to a multiple of {MULTIPLE}: {steps}"
    yield _Idea(kind, value, "architecture", message, with_layers(tasks, pad), 1, growth)


def _bound_widths(tasks: Sequence[Task]) -> Iterator[int]:
    """Those that a group norm or a pixel shuffle could not take if they were padded."""
    widths: dict[int, int] = {}
    for task in tasks:
        call = task.piece.call
        if conv := task.piece.conv:
            widths[conv.n * conv.k * math.prod(conv.output_size)] = conv.k
        elif call.name == "native_group_norm":
            # An ONNX graph makes the groups an axis before it norms them.
            x, groups = call.args[0], call.args[6]
            width = widths.get(x.count, groups) if x.sizes[1] == groups else x.sizes[1]
            if width != groups and padded(width) % groups:
                yield width
        elif call.name in ("pixel_shuffle", "pixel_unshuffle"):
            yield from (item.sizes[-3] for item in (call.args[0], *call.results))


def _channels(subject: Subject) -> Iterator[_Idea]:
    convs = _convs(subject.tasks)
    made, taken = ({getattr(c, name) for c in convs if c.groups == 1} for name in "kc")
    fixed = {count for conv in convs if conv.groups > 1 for count in (conv.c, conv.k)}
    if isinstance(subject, Trace):
        fixed.update(_bound_widths(subject.tasks))
        given = set(subject.step.inputs[0].sizes[1:2]) - made - fixed
        yield from _padding(subject.tasks, "input_channels", given & taken)
        yield from _padding(subject.tasks, "channels", (made & taken) - fixed)
    else:
        for counts in ((made | taken) - fixed, made - fixed, taken - fixed):
            yield from _padding(subject.tasks, "channels", counts)


def _groups(subject: Subject) -> Iterator[_Idea]:
    grouped = [c for c in _convs(subject.tasks) if 1 < c.groups < c.c == c.k and not c.transposed]
    for width in _GROUP_WIDTHS:
        cells: dict[Conv, Any] = {
            conv: {"groups": conv.c // width}
            for conv in grouped
            if conv.c % width == 0 and conv.c // width != conv.groups
        }
        if new := {conv: changed(conv, own) for conv, own in cells.items()}:
            counts = ", ".join(map(str, sorted({conv.c for conv in new})))
            message = f"use groups of {width} channels in the grouped layers of {counts} channels"
            tasks = with_layers(subject.tasks, lambda conv, new=new: new.get(conv, conv))  # type: ignore[misc]
            yield _Idea("group_width", str(width), "architecture", message, tasks)


def _near(value: int, steps: Sequence[int], within: float) -> list[int]:
    """The next multiples of each step, below and above."""
    found = {(value + way) // step * step for step in steps for way in (-1, step)}
    return sorted(other for other in found if 0 < abs(other - value) <= within * value)


def _total_us(card: Card, tasks: Sequence[Task]) -> float:
    timed = card.time(task.piece for task in tasks)
    return sum(task.calls * item.time_us for task, item in zip(tasks, timed, strict=True))


def _batches(subject: Subject, card: Card) -> Iterator[_Idea]:
    """Tracing is slow, so the convolutions alone say which batch is worth it."""
    old = subject.batch
    own = [task for task in subject.tasks if task.piece.conv and task.piece.conv.n == old]
    if not own or not (batches := _near(old, (1, 4, 8), _NEAR_BATCH)):
        return
    times = {
        n: _total_us(card, Calls(own).changed(Change(batch=n)).tasks) * old / n for n in batches
    }
    best = min(batches, key=times.__getitem__)
    if _total_us(card, own) - times[best] > _LEAST_SHARE * _total_us(card, subject.tasks):
        learns = any(task.backward for task in subject.tasks)
        words = (
            str(best),
            "numerics" if learns else "nothing",
            f"use a batch of {best}, not {old}",
        )
        yield from _retraced(subject, Change(batch=best), "batch", *words, work=best / old)


def _sizes(subject: Subject) -> Iterator[_Idea]:
    old = subject.size
    if not old or not _convs(subject.tasks):
        return
    # A network that halves its input five times has nothing to gain at a multiple of 32.
    steps = (1, 8) if isinstance(subject, Calls) else (32,) * any(size % 32 for size in old[-2:])
    found: dict[Sizes, None] = {}
    for step in steps:
        for rounded in (math.floor, math.ceil):
            way = (step == 1) * (1 if rounded is math.ceil else -1)
            found[*old[:-2], *(rounded(size / step) * step + way for size in old[-2:])] = None
    for new in found:
        if new != old and all(abs(a - b) <= _NEAR_SIZE * b for a, b in zip(new, old, strict=True)):
            value, before = ("x".join(map(str, sizes)) for sizes in (new, old))
            words = (value, "numerics", f"use inputs of {value}, not {before}")
            # Fewer pixels must save more than their share, and more pixels must take less time.
            work = min(1, math.prod(new) / math.prod(old))
            yield from _retraced(subject, Change(size=new), "size", *words, work=work)


def _as_they_ran(card: Card, tasks: Sequence[Task]) -> list[Task]:
    """A candidate that is named has its own time, in place of that of cuDNN's likely pick."""
    model, tasks = card.model, list(tasks)
    named = {
        at: (runs_as(conv, model), task.ran)
        for at, task in enumerate(tasks)
        if (conv := task.piece.conv) and task.ran and task.measured_us is None
        if model.engines or level_of(task.ran) == "algo"
    }
    convs, names = [conv for conv, _ in named.values()], [[name] for _, name in named.values()]
    card.time(tasks[at].piece for at in named)  # All at once, which is quicker.
    for at, found in zip(
        named, forecasts(model, Demands(), convs, names) if named else (), strict=True
    ):
        if own := [item for item in found.estimates if item.candidate == tasks[at].ran]:
            (timed,) = card.time([tasks[at].piece])
            tasks[at] = tasks[at]._replace(measured_us=own[0].time_us * timed.in_step)
    return tasks


def _amounts(card: Card, idea: _Idea, factors: Sequence[float]) -> dict[Piece, tuple[float, float]]:
    """The time and the error of all calls of each piece."""
    times: dict[Piece, float] = defaultdict(float)
    timed = card.time(task.piece for task in idea.tasks)
    growth = idea.growth or {}
    for at, (task, item) in enumerate(zip(idea.tasks, timed, strict=True)):
        factor = factors[at] if factors else 1
        times[task.piece] += task.calls * item.time_us * factor * growth.get(task.piece, 1)
    errors = {task.piece: item.error for task, item in zip(idea.tasks, timed, strict=True)}
    return {piece: (time_us / idea.work, errors[piece]) for piece, time_us in times.items()}


def _weighed(
    before: dict[Piece, tuple[float, float]], after: dict[Piece, tuple[float, float]]
) -> tuple[float, float]:
    """The saving, and how far it may be off. What both have alike cancels."""
    gone, come, variance = 0.0, 0.0, 0.0
    for piece in before | after:
        (old, error), (new, other) = before.get(piece, (0, 0)), after.get(piece, (0, 0))
        gone, come = gone + max(0, old - new), come + max(0, new - old)
        variance += (max(error, other) * (old - new)) ** 2
    return gone - come, _DEVIATIONS * math.sqrt(variance) + _COMMON_ERROR * max(gone, come)


def _engines(
    card: Card, tasks: Sequence[Task], in_torch: bool
) -> tuple[_Idea, float, float] | None:
    timed = card.time(task.piece for task in tasks)
    if not (picks := picking.gaining(card, tasks, timed, in_torch)):
        return None
    saving_us = 0.0
    doubts: dict[Conv | None, float] = defaultdict(float)
    for at, pick in picks.items():
        task = tasks[at]
        default, factor = picking.default_of(task, timed[at]), task.calls * timed[at].in_step
        saving_us += factor * (default.time_us - pick.time_us)
        doubts[task.piece.conv] += factor * doubt_us(default, pick)
    names = {pick.candidate for pick in picks.values()}
    value = names.pop() if len(doubts) == len(names) == 1 else "picks"
    how = "seer.torch.optimize(model)" if in_torch else "`seer predict --level engine` names them"
    message = f"run {_count(len(doubts), 'problem')} on other engines: {how}"
    message = message if value == "picks" or in_torch else f"run it on the engine {value}"
    noise_us = math.hypot(*doubts.values()) / DOUBT
    return _Idea("engine", value, "nothing", message, tasks), saving_us, noise_us


def measured_over_predicted(subject: Subject, card: Card) -> float:
    """For the calls of a trace that have a time."""
    own = [task for task in subject.tasks if task.measured_us is not None]
    measured_us = sum(task.calls * (task.measured_us or 0) for task in own)
    return measured_us / _total_us(card, own) if own else 1


def advise(subject: Subject, card: Card) -> list[Advice]:
    """The best of each kind, where its saving is beyond the noise."""
    tasks = _as_they_ran(card, subject.tasks)
    timed = card.time(task.piece for task in tasks)
    # A change is taken to alter a measured time by the same factor as the predicted one.
    factors = [
        1.0 if task.measured_us is None else task.measured_us / item.time_us
        for task, item in zip(tasks, timed, strict=True)
    ]
    factors = factors if isinstance(subject, Calls) else []
    before = _amounts(card, _Idea("", "", "", "", tasks), factors)
    whole_us = sum(time_us for time_us, _ in before.values())
    found = [engines] if (engines := _engines(card, tasks, isinstance(subject, Trace))) else []
    for ideas in (
        *(_settings(subject, card), _channels(subject), _groups(subject)),
        *(_batches(subject, card), _sizes(subject)),
    ):
        with suppress(InputError):  # A layer would be larger than any can be.
            for idea in ideas:
                with suppress(InputError):  # The card cannot run it.
                    found.append((idea, *_weighed(before, _amounts(card, idea, factors))))
    best: dict[str, Advice] = {}
    for idea, saving_us, noise_us in sorted(found, key=lambda item: -item[1]):
        if saving_us > (noise_us := max(noise_us, _LEAST_SHARE * whole_us)):
            numbers = round(saving_us, 2), round(saving_us / whole_us, 4), round(noise_us, 2)
            name = f"{idea.kind} {idea.value}" if idea.kind == "precision" else idea.kind
            best.setdefault(name, Advice(*idea[:2], *numbers, idea.changes, idea.message))
    return list(best.values())
