"""The options that describe a network's step: its inputs, dtype and layout, and `--train`."""

import re
import sys
from collections.abc import Callable, Mapping, Sequence
from math import prod
from types import SimpleNamespace
from typing import Any, NamedTuple

from seer.core.errors import InputError, quoted
from seer.core.problem import MAX_ELEMENTS, MAX_SIZE, parse_axes, standard_spelling

INPUT_TYPES = ("int64", "int32", "uint8", "bool")
AUTOCAST_TYPES = ("bf16", "fp16")
OPTIMIZERS = ("adamw", "adam", "sgd")
LOSSES = ("cross_entropy", "mse", "none")
MAX_ACCUMULATION = 1 << 16


class InputSpec(NamedTuple):
    """One `--input`: the sizes of a tensor or of a named ONNX axis, or a scalar's value."""

    name: str | None
    sizes: tuple[int, ...]
    type: str | None = None
    """One of `INPUT_TYPES`, or None for the network's dtype."""

    value: float | None = None
    """The number in `NAME=NUMBER`. It is in `sizes` too if it could be a size."""
    example: Any = None
    """The `Example`, if the input was given as a tensor."""

    def __str__(self) -> str:
        return "x".join(map(str, self.sizes))


class StepOptions(NamedTuple):
    """The parsed options. A dtype or layout of None keeps the source's own."""

    inputs: tuple[InputSpec, ...]
    dtype: str | None
    layout: str | None
    train: bool
    autocast: str | None = None
    optimizer: str | None = None
    loss: str | Callable[..., Any] | None = None
    """One of `LOSSES`, or a function from the network's output to the loss."""
    accumulate: int = 1
    checkpoint: tuple[str, ...] = ()
    """Patterns of the names or classes of the submodules that are checkpointed."""
    compile: bool = False
    function: str | Callable[..., Any] | None = None
    """The user's own step, which is called with the module and then the inputs."""
    nesting: Any = None
    """For example tensors, the call's arguments with an `Example` in place of each tensor."""


def _scalar(text: str) -> float | None:
    """Parse a number, `true` or `false`, or return None for any other text."""
    text = text.strip().lower()
    if text in ("true", "false"):
        return text == "true"
    if re.fullmatch(r"[+-]?[0-9]{1,30}", text):
        return int(text)
    is_decimal = re.fullmatch(r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)(e[+-]?[0-9]+)?", text)
    return float(text) if is_decimal else None


def _input(value: Any) -> InputSpec:
    if not isinstance(value, str):
        value = "x".join(map(str, value)) if isinstance(value, Sequence) else quoted(value)
    name, _, rest = value.rpartition("=")
    text, _, kind = rest.partition(":")
    if kind and kind not in INPUT_TYPES:
        raise InputError(f"an input's type is one of {', '.join(INPUT_TYPES)}, not {quoted(kind)}")
    scalar = _scalar(text) if name.strip() else None
    if scalar is not None and not (type(scalar) is int and 1 <= scalar <= MAX_SIZE):
        return InputSpec(name.strip(), (), kind or None, scalar)
    sizes = parse_axes("--input", re.sub(r"\*", "x", text))
    if not all(1 <= size <= MAX_SIZE for size in sizes) or prod(sizes) > MAX_ELEMENTS:
        raise InputError(
            f"--input {quoted(value)}: sizes go from 1 to {MAX_SIZE}, and their product to "
            f"{MAX_ELEMENTS:.3g}"
        )
    return InputSpec(name.strip() or None, sizes, kind or None, scalar)


def refuse_scalar_values(inputs: Sequence[InputSpec]) -> None:
    """Raise InputError if an input can only be a scalar's value, which a module cannot take."""
    for given in inputs:
        if given.value is not None and not given.sizes:
            raise InputError(
                f"--input {given.name}={given.value}: sizes are whole numbers from 1 to "
                f"{MAX_SIZE}, and only a scalar input of an ONNX file takes a value"
            )


def _holds_tensors(value: Any) -> bool:
    if isinstance(value, Mapping | SimpleNamespace) or hasattr(value, "__dataclass_fields__"):
        return True
    if isinstance(value, list | tuple):
        return any(map(_holds_tensors, value))
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def checked_step(input: Any, dtype: object, layout: object, train: bool) -> StepOptions:
    """Validate and parse the options of a step.

    `input` is example tensors, or else one input or a list of them. Each is a sequence of sizes, a
    text like `[NAME=]8x3x32x32[:TYPE]`, or `NAME=VALUE` for a scalar.
    """
    nesting = None
    if _holds_tensors(input):
        from seer.parsing.shapes.module_inputs import described

        inputs, nesting = described(input)
    else:
        input = [] if input is None else input
        several = isinstance(input, list | tuple) and all(isinstance(x, Sequence) for x in input)
        inputs = tuple(map(_input, input if several else [input]))
    names = [item.name for item in inputs if item.name]
    if len(set(names)) < len(names):
        raise InputError("--input gives the same name twice")
    return StepOptions(
        inputs,
        None if dtype is None else standard_spelling("dtype", dtype),
        None if layout is None else standard_spelling("layout", layout),
        train,
        nesting=nesting,
    )


def _one_of(option: str, value: object, choices: Sequence[str]) -> str | None:
    if value is None or value is False:
        return None
    name = str(value).lower().removeprefix("torch.")
    name = {"bfloat16": "bf16", "float16": "fp16"}.get(name, name)
    if name not in choices:
        raise InputError(f"--{option} is one of {', '.join(choices)}, not {quoted(value)}")
    return name


def with_recipe(
    options: StepOptions,
    autocast: object = None,
    optimizer: object = None,
    loss: Any = None,
    accumulate: Any = None,
    checkpoint: Any = None,
    compile: object = False,
    step: Any = None,
) -> StepOptions:
    """Validate the options that say how a network is run, and add them to a step."""
    training = {"optimizer": optimizer, "loss": loss, "checkpoint": checkpoint}
    for name, value in (training | {"accumulate": accumulate not in (None, 1)}).items():
        if value and not options.train:
            raise InputError(f"--{name} is for training: add --train")
    accumulate = 1 if accumulate is None else accumulate
    if type(accumulate) is not int or not 1 <= accumulate <= MAX_ACCUMULATION:
        raise InputError(
            f"--accumulate is a whole number from 1 to {MAX_ACCUMULATION}, not {quoted(accumulate)}"
        )
    if isinstance(checkpoint, str) or checkpoint is True:
        checkpoint = ["auto" if checkpoint is True else checkpoint]
    patterns = checkpoint or ()
    if not isinstance(patterns, list | tuple) or not all(type(x) is str for x in patterns):
        raise InputError(f"--checkpoint takes names of submodules, not {quoted(checkpoint)}")
    if not (step is None or callable(step) or (isinstance(step, str) and ":" in step)):
        raise InputError(f"--step names a function, as file.py:name, not {quoted(step)}")
    return options._replace(
        autocast=_one_of("autocast", autocast, AUTOCAST_TYPES),
        optimizer=_one_of("optimizer", optimizer, OPTIMIZERS),
        loss=loss if callable(loss) else _one_of("loss", loss, LOSSES),
        accumulate=accumulate,
        checkpoint=tuple(patterns),
        compile=bool(compile),
        function=step,
    )
