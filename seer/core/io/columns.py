"""Says what the column names in a table of problems mean.

A column that could change the problem is understood or refused. Any other is carried through to
the output. Some carried columns matter only for certain values, such as a `type` of
`ConvTranspose2d`: `side_columns` checks those row by row.
"""

import re
from collections.abc import Collection, Sequence
from functools import lru_cache

from seer.core.errors import InputError, quoted
from seer.core.io.names import key_of
from seer.core.io.records import TableKind

PER_AXIS = ("stride", "pad", "dilation", "output_pad")
REQUIRED = ("n", "c", "w", "k", "s")

ALIASES = {
    "n": "batch batch_size bs minibatch",
    "c": "in_channels input_channels channels_in in_ch c_in in_c ic",
    "k": "out_channels output_channels channels_out out_ch c_out out_c oc num_filters",
    "d": "depth in_depth input_depth in_d input_d d_in",
    "h": "height in_height input_height in_h input_h h_in ih",
    "w": "width in_width input_width in_w input_w w_in iw",
    "t": "kernel_depth filter_depth kernel_d filter_d kd",
    "r": "kernel_height filter_height kernel_h filter_h kh",
    "s": "kernel_width filter_width kernel_w filter_w kw",
    "kernel_size": "filter_size kernel_shape ksize",
    "stride": "strides",
    "pad": "padding pads",
    "dilation": "dilations dilation_rate dil",
    "groups": "group group_count num_groups n_groups g",
    "transposed": "transpose is_transposed deconv",
    "output_pad": "output_padding out_pad out_padding",
    "dtype": "data_type",
    "layout": "memory_format data_format",
    "pass": "",
    "candidate": "",
}
"""The other names of each field."""
WEAK_ALIASES = {
    "c": "channels",
    "k": "filters number_of_filters of_filters",
    "w": "length",
    "r": "f_h",
    "s": "f_w",
    "kernel_size": "kernel filter",
    "input_shape": "input_shape in_shape x_shape input_dims",
    "weight_shape": "weight_shape weights_shape w_shape filter_shape weight_dims",
    "dtype": "precision",
    "layout": "format",
    "pass": "direction",
}
"""Names that count only where no other column gives the field, since they have other uses too."""
_SHORT_NAMES = {
    "stride": ("sd", "sh", "sw"),
    "pad": ("pd", "ph", "pw"),
    "dilation": ("dd", "dh", "dw"),
    "output_pad": ("opd", "oph", "opw"),
}
"""These count only as a whole set, since `sd` alone may be a deviation and `dw` depthwise."""
DILATE = re.compile(r"dilates?([dhw]?)")
"""oneDNN's word for the dilation, which counts from 0 there, and from 1 in MXNet."""

_OTHER_USES = {
    "group": re.compile(
        r"(?!(one|two|three|four|eight|sixteen|all|full|yes|true|false|c?in|c?out)$"
        r"|.*(depth|wise|chan|group))[^\W\d_]{3}[\w ./-]*"
    ),
    "format": re.compile(
        r"onnx|pth?|pb|h5|ckpt|torchscript|saved.?model|tflite|tensorrt|trt|safetensors|gguf"
        r"|caffe|coreml|openvino|[ct]sv|jsonl?|yaml|xlsx|parquet|np[yz]|png|jpe?g"
    ),
    "precision": re.compile(r"(?!(8|16|32|64)[.,]0+$)(\d*[.,]\d+|[01]|\d+(?= ?%))( ?%)?"),
}
"""Cells that cannot be a mistyped value of the field: a label, a file's format, and a score."""

_PARTS = {
    "kernel_size": tuple("srt"),
    "input_shape": tuple("ncwhd"),
    "weight_shape": tuple("ksrt"),
    **{field: tuple(f"{field}_{axis}" for axis in "dhw") for field in PER_AXIS},
}
"""The fields that a column gives at once."""
_SIZES = frozenset("nckdhwtrs")
_AXES = {"d": "d depth z", "h": "h height y vertical", "w": "w width x horizontal"}
_ORDINARY = re.compile(
    r"weights?|type|[a-ce-z]type|duration|pending|packing|pid|paid|past|kernels|[mp]atch|strike"
    r"|pad(ding)?mode|transposes|outputpath"
)
"""Words that lie a letter or two from a known name without being a misspelling of it."""
_ONE_SIDED_PAD = re.compile(
    r"(?=.*pad)(pad(s|ding)?|[dhwxyz]|(top|bottom|left|right|front|back|begin|end|before|after))+"
)


def _known_names() -> dict[str, str]:
    known = {}
    for field, words in ALIASES.items():
        for word in map(key_of, (field, *words.split())):
            known[word] = field
            for axis, labels in _AXES.items() if field in PER_AXIS else ():
                for label in labels.split():
                    known[word + label] = known[label + word] = f"{field}_{axis}"
    return known


_KNOWN = _known_names()
_WEAK = {key_of(word): field for field, words in WEAK_ALIASES.items() for word in words.split()}
_SPELLED_OUT = {
    key_of(word): field
    for field, words in ALIASES.items()
    for word in (field, *words.split())
    if (len(key_of(word)) >= 5 and word[-2] != "_") or word in ("pad", "pass")
}
"""The names that are long enough for a misspelling to be recognised."""


def bare_key(name: str) -> str:
    """Return the name without case, punctuation and a closing remark such as `(px)`."""
    whole = key_of(name)
    if whole in _KNOWN:
        return whole
    return re.sub(r"(?<=.)[(\[][^()\[\]]*[)\]]\s*$|[\W_]", "", name.lower())


def field_of(name: str) -> str | None:
    """Return the field that a name stands for, whatever the other columns are."""
    if len(name) > 200 or name.strip().lower() in ("padd", "strided"):  # not pad_d, stride_d
        return None
    return _KNOWN.get(bare_key(name))


def has_other_use(name: str, text: str) -> bool | None:
    """Return whether a cell shows that its column is no field. None if the name has one use."""
    pattern = _OTHER_USES.get(bare_key(name[:200]))
    return pattern and bool(pattern.fullmatch(text[:200].lower()))


def _header_field(name: str) -> str | None:
    return field_of(name) or _WEAK.get(bare_key(name[:200]))


def _is_about_convolutions(names: Sequence[str]) -> bool:
    """A table of matrix products has an `n` and a `k` too."""
    fields = set(map(_header_field, names)) - {None}
    return len(fields) >= 4 or not fields.isdisjoint(("input_shape", "weight_shape", "c", "s"))


PROBLEMS = TableKind(_header_field, 2, "n,c,h,w,k,r,s", is_own=_is_about_convolutions)


def may_count_from_zero(name: str, names: Sequence[str]) -> bool:
    """Return whether oneDNN has this name for a dilation. `dw` alone may mean depthwise."""
    key = bare_key(name)
    is_short = key in _SHORT_NAMES["dilation"] and "dh" in map(bare_key, names)
    return is_short or bool(DILATE.fullmatch(key))


def _within_edits(edits: int, a: str, b: str) -> bool:
    """Return whether so many insertions, deletions, changes or swaps turn `a` into `b`."""
    if abs(len(a) - len(b)) > edits:
        return False
    while a and b and a[0] == b[0]:
        a, b = a[1:], b[1:]
    if not a or not b or not edits:
        return max(len(a), len(b)) <= edits
    rests = [(a[1:], b), (a, b[1:]), (a[1:], b[1:])]
    if a[:2] == b[1::-1]:
        rests.append((a[2:], b[2:]))
    return any(_within_edits(edits - 1, *rest) for rest in rests)


def _misspelled_field(name: str, given: Collection[str]) -> str | None:
    """Return the field that an unknown name was probably meant to give."""
    key = bare_key(name)
    if not key or _ORDINARY.fullmatch(key):
        return None
    for word, field in _SPELLED_OUT.items():
        if (field in _SIZES and field in given) or (field == "kernel_size" and "s" in given):
            continue
        edits = 2 if len(word) > 6 and key[0] == word[0] else 1
        if (len(word) > 4 or key[0] == word[0]) and _within_edits(edits, key, word):
            return field
    return "pad" if len(key) < 40 and _ONE_SIDED_PAD.fullmatch(key) else None


def _parts(field: str) -> tuple[str, ...]:
    return _PARTS.get(field, (field,))


def _add_short_names(names: Sequence[str], fields: list[str | None]) -> None:
    """Recognise `sh` with `sw` and their like, and cuDNN's strides `u` and `v`."""
    keys = [bare_key(name) for name in names]
    axes = "dhw" if "d" in fields else "hw"
    if not {"h", "input_shape"}.intersection(fields):
        axes = "w"
    elif "input_shape" in fields and {"sd", "pd", "dd"} <= set(keys):
        axes = "dhw"
    for field, short_names in (*_SHORT_NAMES.items(), ("stride", ("", "u", "v"))):
        if any(str(other).startswith(field) for other in fields):
            continue
        needed = dict(zip(short_names[-len(axes) :], axes, strict=True))
        needed.pop("", None)
        if set(needed) <= set(keys):
            for key, axis in needed.items():
                fields[keys.index(key)] = f"{field}_{axis}"


@lru_cache(maxsize=32)
def fields_of(names: tuple[str, ...], carried: tuple[str, ...] = ()) -> Sequence[str | None]:
    """Return the field that each column gives, or None for one that is only carried through.

    The columns in `carried` give no field, whatever their names.
    """
    names = tuple("" if name in carried else name for name in names)
    fields = [field_of(name) for name in names]
    for i, name in enumerate(names):
        if weak := _WEAK.get(bare_key(name)):
            given = {part for field in fields if field for part in _parts(field)}
            if given.isdisjoint("nw" if weak == "input_shape" else _parts(weak)[:3]):
                fields[i] = weak
    if not any(str(field).startswith("dilation") for field in fields):
        for i, name in enumerate(names):
            if (dilate := DILATE.fullmatch(bare_key(name))) and "dilated" not in name.lower():
                fields[i] = f"dilation_{dilate[1]}".rstrip("_")
    _add_short_names(names, fields)

    givers: dict[str, str] = {}
    for name, field in zip(names, fields, strict=True):
        for part in _parts(field) if field else ():
            if (field, part) == ("input_shape", "c") and "c" in fields:
                continue  # That column tells where the shape has its channels.
            if part in givers:
                raise InputError(
                    f"columns {quoted(givers[part])} and {quoted(name)} both give "
                    f"{field if field in PER_AXIS else part}: remove or rename one"
                )
            givers[part] = name

    for name, field in zip(names, fields, strict=True):
        if field is None and (meant := _misspelled_field(name, givers)):
            raise InputError(
                f"unknown column {quoted(name)}: did you mean '{meant}'? If not, give it a name "
                "less like that one"
            )
    if missing := [field for field in REQUIRED if field not in givers]:
        raise InputError(
            f"no column for {', '.join(missing)}: a 2D problem needs n, c, h, w, k, r and s, "
            "or input_shape and weight_shape"
        )
    return fields
