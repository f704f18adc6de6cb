"""Defines `Conv`, a problem: one pass of one convolution, validated and in one spelling."""

import hashlib
import operator
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

from seer.core.errors import InputError, quoted

DTYPES = ("fp32", "tf32", "fp16", "bf16")
LAYOUTS = ("nchw", "nhwc")
PASSES = ("fwd", "dgrad", "wgrad")
PADDING_WORDS = ("same", "valid")
COLUMNS = (
    *("n", "c", "d", "h", "w", "k", "t", "r", "s", "stride", "pad", "dilation", "groups"),
    *("transposed", "output_pad", "dtype", "layout", "pass"),
)

MAX_SIZE = 2**31 - 1
"""cuDNN's descriptors hold sizes as 32-bit integers."""
MAX_ELEMENTS = 2**38
"""A tensor this large takes half a terabyte or more, which no GPU has."""

PerAxis = int | str | Sequence[int]


def _spellings(**groups: str) -> dict[str, str]:
    return {word: name for name, words in groups.items() for word in (name, *words.split())}


_SPELLINGS = {
    "dtype": _spellings(
        fp32="f32",
        tf32="tensorfloat32 tfloat32",
        fp16="f16 float16 half",
        bf16="bfloat16",
        float32="float single",
    ),
    "layout": _spellings(
        nchw="ncw ncl ncdhw channelsfirst contiguous contiguousformat",
        nhwc="nwc nlc ndhwc channelslast channelslast3d",
    ),
    "pass": _spellings(
        fwd="forward fprop",
        dgrad="bwddata backwarddata datagradient",
        wgrad="bwdfilter backwardfilter filtergradient bwdweight backwardweight",
    ),
}
_MIRRORED_PASS = {"fwd": "dgrad", "dgrad": "fwd", "wgrad": "wgrad"}


def standard_spelling(column: str, value: object) -> str:
    """Return the standard spelling of a dtype, layout or pass: `half` gives `fp16`."""
    known = _SPELLINGS[column]
    if isinstance(value, str) and value in known:
        return known[value]
    word = re.sub(r"[\s_-]", "", str(value).lower()).removeprefix("torch.")
    if word not in known:
        choices = ", ".join(dict.fromkeys(known.values()))
        raise InputError(f"unknown {column} {quoted(value)}: use one of {choices}")
    return known[word]


def _whole(name: str, value: Any, minimum: int) -> int:
    if type(value) is int and minimum <= value <= MAX_SIZE:
        return value
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise InputError(f"{name} must be a whole number, not {quoted(value)}")
    value = operator.index(value)
    if value < minimum:
        raise InputError(f"{name} must be at least {minimum}, not {quoted(value)}")
    if value > MAX_SIZE:
        raise InputError(f"{name} is too large: {quoted(value)} is over the limit of {MAX_SIZE}")
    return int(value)


def parse_axes(name: str, text: str) -> tuple[int, ...]:
    """Read `2`, `2x1` or `(2, 1)`."""
    parts = re.split(r"\s*[xX\u00d7,]\s*", text.strip().strip("()[]").strip().removesuffix(","))
    if not all(re.fullmatch(r"[+-]?[0-9]{1,30}", part) for part in parts):
        raise InputError(f"{name} must be whole numbers, such as 2 or 2x1, not {quoted(text)}")
    return tuple(map(int, parts))


def format_axes(values: Sequence[int]) -> str:
    """Write one number where all axes agree, else one per axis."""
    return f"{values[0]}" if len(set(values)) == 1 else "x".join(map(str, values))


def _per_axis(name: str, value: Any, ndim: int, minimum: int) -> tuple[int, ...]:
    if isinstance(value, str):
        value = parse_axes(name, value)
    if not isinstance(value, (tuple, list)):
        value = (value,)
    if len(value) == 1:
        return (_whole(name, value[0], minimum),) * ndim
    if len(value) != ndim:
        raise InputError(f"{name} has {len(value)} values, but the convolution is {ndim}D")
    return tuple([_whole(name, item, minimum) for item in value])


def _padding(pad: Any, filter_size: Sequence[int], stride: Any, dilation: Any) -> tuple[int, ...]:
    """Return the padding per axis, from numbers, `same`, `valid` or ONNX's begins and ends."""
    ndim = len(filter_size)
    if isinstance(pad, str):
        word = pad.strip().lower()
        if word == "same":
            totals = [step * (size - 1) for size, step in zip(filter_size, dilation, strict=True)]
            pad = [total // 2 for total in totals]
            if set(stride) != {1} or any(total % 2 for total in totals):
                raise InputError(
                    "pad 'same' needs a stride of 1 and equal padding on both sides: give a "
                    f"number, such as {format_axes(pad)}"
                )
        else:
            pad = 0 if word == "valid" else parse_axes("pad", pad)
    if isinstance(pad, (tuple, list)) and len(pad) == 2 * ndim:
        begins, ends = tuple(pad[:ndim]), tuple(pad[ndim:])
        if begins != ends:
            raise InputError(
                f"pad {quoted(list(pad))} is asymmetric, read as ONNX's begins and then ends, and "
                "cuDNN's algorithms pad both sides alike: add the difference to the input's size"
            )
        pad = begins
    return _per_axis("pad", pad, ndim, 0)


def _output_size(size: int, taps: int, stride: int, pad: int, dilation: int, _: int) -> int:
    return (size + 2 * pad - dilation * (taps - 1) - 1) // stride + 1


def _transposed_size(size: int, taps: int, stride: int, pad: int, dilation: int, extra: int) -> int:
    return (size - 1) * stride - 2 * pad + dilation * (taps - 1) + extra + 1


@dataclass(frozen=True, init=False)
class Conv:
    """One pass (forward, data gradient or weight gradient) of one convolution.

    The sizes have cuDNN's names: batch `n`, input channels `c`, output channels `k`, input size
    `d`, `h`, `w`, and filter size `t`, `r`, `s`. A 1D problem gives `w` and `s`, a 2D one adds `h`
    and `r`, and a 3D one `d` and `t`. In a transposed layer, `c` and `k` stay the layer's own input
    and output channels.

    `stride`, `pad`, `dilation` and `output_pad` take one number or one per axis, and read back as
    tuples. `pad` also takes `"same"`, `"valid"`, and symmetric pads in ONNX's order.
    """

    n: int
    c: int
    d: int | None
    h: int | None
    w: int
    k: int
    t: int | None
    r: int | None
    s: int
    stride: tuple[int, ...]
    pad: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int
    transposed: bool
    output_pad: tuple[int, ...]
    dtype: str
    layout: str
    pass_: str

    def __init__(
        self,
        *,
        n: int,
        c: int,
        w: int,
        k: int,
        s: int,
        h: int | None = None,
        r: int | None = None,
        d: int | None = None,
        t: int | None = None,
        stride: PerAxis = 1,
        pad: PerAxis = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
        transposed: bool = False,
        output_pad: PerAxis = 0,
        dtype: str = "float32",
        layout: str = "nchw",
        pass_: str = "fwd",
    ) -> None:
        if (h is None) != (r is None):
            raise InputError("h and r go together: give both for 2D and 3D, neither for 1D")
        if (d is None) != (t is None):
            raise InputError("d and t go together: give both for 3D, else neither")
        if d is not None and h is None:
            raise InputError("a 3D convolution needs h and r beside d and t")
        if transposed not in (0, 1):
            raise InputError(f"transposed must be true or false, not {quoted(transposed)}")
        ndim = 1 + (h is not None) + (d is not None)
        fields = self.__dict__
        fields.update(
            n=_whole("n", n, 1),
            c=_whole("c", c, 1),
            d=None if d is None else _whole("d", d, 1),
            h=None if h is None else _whole("h", h, 1),
            w=_whole("w", w, 1),
            k=_whole("k", k, 1),
            t=None if t is None else _whole("t", t, 1),
            r=None if r is None else _whole("r", r, 1),
            s=_whole("s", s, 1),
            stride=_per_axis("stride", stride, ndim, 1),
            pad=(),
            dilation=_per_axis("dilation", dilation, ndim, 1),
            groups=_whole("groups", groups, 1),
            transposed=bool(transposed),
            output_pad=_per_axis("output_pad", output_pad, ndim, 0),
            dtype=standard_spelling("dtype", dtype),
            layout=standard_spelling("layout", layout),
            pass_=standard_spelling("pass", pass_),
        )
        if type(pad) is int:
            fields["pad"] = (_whole("pad", pad, 0),) * ndim
        else:
            fields["pad"] = _padding(pad, self.filter_size, self.stride, self.dilation)
        _check_geometry(self)

    @property
    def ndim(self) -> int:
        """The number of spatial axes."""
        return len(self.stride)

    @property
    def input_size(self) -> tuple[int, ...]:
        return (self.d, self.h, self.w)[3 - len(self.stride) :]  # type: ignore[return-value]

    @property
    def filter_size(self) -> tuple[int, ...]:
        return (self.t, self.r, self.s)[3 - len(self.stride) :]  # type: ignore[return-value]

    @property
    def output_size(self) -> tuple[int, ...]:
        size = _transposed_size if self.transposed else _output_size
        settings = self.stride, self.pad, self.dilation, self.output_pad
        return tuple(map(size, self.input_size, self.filter_size, *settings))

    @property
    def flops(self) -> int:
        """Floating-point operations of the direct method, two per multiply-add."""
        positions = prod(self.input_size if self.transposed else self.output_size)
        return 2 * self.n * positions * self.k * (self.c // self.groups) * prod(self.filter_size)


def _check_geometry(conv: Conv) -> None:
    if conv.c % conv.groups or conv.k % conv.groups:
        raise InputError(f"groups={conv.groups} must divide both c={conv.c} and k={conv.k}")
    if any(conv.output_pad):
        if not conv.transposed:
            raise InputError("output_pad applies only to a transposed convolution")
        if any(map(operator.ge, conv.output_pad, conv.stride)):
            raise InputError(
                f"output_pad {format_axes(conv.output_pad)} must be smaller than the stride "
                f"{format_axes(conv.stride)} for cuDNN to run the layer"
            )
    output = conv.output_size
    if min(output) < 1:
        if conv.transposed:
            raise InputError(f"pad {format_axes(conv.pad)} leaves the transposed layer no output")
        extent = (e * (f - 1) + 1 for f, e in zip(conv.filter_size, conv.dilation, strict=True))
        padded = (i + 2 * p for i, p in zip(conv.input_size, conv.pad, strict=True))
        raise InputError(
            f"the filter ({'x'.join(map(str, extent))}, dilation included) is larger than the "
            f"padded input ({'x'.join(map(str, padded))})"
        )
    if max(output) > MAX_SIZE:
        raise InputError(f"the output is too large: {max(output)} is over the limit of {MAX_SIZE}")
    if max(counts := _element_counts(conv, output)) > MAX_ELEMENTS:
        count = next(count for count in counts if count > MAX_ELEMENTS)
        raise InputError(
            f"the {('input', 'filter', 'output')[counts.index(count)]} is too large: "
            f"{count:.3g} elements, over the limit of {MAX_ELEMENTS:.3g}"
        )


def _element_counts(conv: Conv, output_size: Sequence[int]) -> tuple[int, int, int]:
    return (
        conv.n * conv.c * prod(conv.input_size),
        conv.k * (conv.c // conv.groups) * prod(conv.filter_size),
        conv.n * conv.k * prod(output_size),
    )


def element_counts(conv: Conv) -> tuple[int, int, int]:
    """Return the number of elements in the layer's input, filter and output."""
    return _element_counts(conv, conv.output_size)


def element_bytes(conv: Conv) -> int:
    return 2 if conv.dtype in ("fp16", "bf16") else 4


def tensor_bytes(conv: Conv) -> int:
    """Return the size of the input, filter and output together."""
    return sum(element_counts(conv)) * element_bytes(conv)


def from_sizes(input_size: Sequence[int], filter_size: Sequence[int], **fields: Any) -> Conv:
    """Build a problem of any number of dimensions from its spatial sizes, outermost first."""
    if not 1 <= len(input_size) <= 3 or len(filter_size) != len(input_size):
        raise InputError(
            f"the input has {len(input_size)} spatial sizes and the filter {len(filter_size)}: "
            "both need the same number, from 1 to 3"
        )
    sizes: dict[str, Any] = dict(zip("whd", reversed(input_size), strict=False))
    sizes.update(zip("srt", reversed(filter_size), strict=False))
    return Conv(**sizes, **fields)


def _replace_unchecked(conv: Conv, **fields: Any) -> Conv:
    """Return a changed copy without validating it, for changes that keep a problem valid."""
    copy = object.__new__(Conv)
    copy.__dict__.update(conv.__dict__, **fields)
    return copy


def with_resolved_dtype(conv: Conv, has_tf32: bool) -> Conv:
    """Turn `float32` into what PyTorch runs: TF32 where the GPU has it, and else fp32."""
    if conv.dtype != "float32":
        return conv
    return _replace_unchecked(conv, dtype="tf32" if has_tf32 else "fp32")


def as_cudnn_runs_it(conv: Conv) -> Conv:
    """Return the plain 2D or 3D problem that does the same work.

    A transposed layer is the data gradient of the layer that maps its output back to its input, and
    a 1D layer is a 2D one of height 1.
    """
    if conv.transposed:
        conv = _replace_unchecked(
            conv,
            **dict(zip("whd", reversed(conv.output_size), strict=False)),
            c=conv.k,
            k=conv.c,
            transposed=False,
            output_pad=(0,) * conv.ndim,
            pass_=_MIRRORED_PASS[conv.pass_],
        )
    if conv.h is None:
        conv = _replace_unchecked(
            conv,
            h=1,
            r=1,
            stride=(1, *conv.stride),
            pad=(0, *conv.pad),
            dilation=(1, *conv.dilation),
            output_pad=(0, 0),
        )
    return conv


def describe(conv: Conv) -> str:
    """Describe the problem in one line, leaving out the settings that have their defaults."""
    words = [
        "x".join(map(str, (conv.n, conv.c, *conv.input_size))),
        "filter " + "x".join(map(str, (conv.k, *conv.filter_size))),
    ]
    for name, default in (("stride", 1), ("pad", 0), ("dilation", 1), ("output_pad", 0)):
        if set(getattr(conv, name)) != {default}:
            words.append(f"{name} {format_axes(getattr(conv, name))}")
    words += [f"groups {conv.groups}"] * (conv.groups > 1) + ["transposed"] * conv.transposed
    return ", ".join([*words, f"{conv.dtype} {conv.layout} {conv.pass_}"])


def to_row(conv: Conv) -> dict[str, Any]:
    """Return the problem's cells in a table, in the order of `COLUMNS`."""
    row = dict(zip(COLUMNS, conv.__dict__.values(), strict=True))
    for name in ("stride", "pad", "dilation", "output_pad"):
        row[name] = format_axes(row[name])
    row["transposed"] = int(conv.transposed)
    return row


def from_row(row: Mapping[str, Any]) -> Conv:
    """Build the problem whose cells `to_row` gave."""
    return Conv(**{name: row[name] for name in COLUMNS[:-1]}, pass_=row["pass"])


def problem_id(conv: Conv) -> str:
    """Return a hash of the problem that is the same on every machine and in every release."""
    text = ",".join("" if cell is None else str(cell) for cell in to_row(conv).values())
    return hashlib.blake2b(text.encode(), digest_size=6).hexdigest()
