"""Handles the carried columns of a table of problems whose value may still change the problem.

A column that says what kind of work a row is, such as `type` or `channels_last`, is understood. In
any other, a cell that describes another problem than the row's is refused: a whole cell such as
`fp16` or `dgrad`, a `conv_stride` of 2, or an `out_h` that the row does not give. Names and remarks
are never looked at.
"""

import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import lru_cache
from math import prod
from typing import Any

from seer.core.errors import InputError, quoted
from seer.core.io.cells import text_of
from seer.core.io.columns import PER_AXIS, bare_key, has_other_use
from seer.core.io.names import key_of, word_set, words_of
from seer.core.io.problem_cells import TRUTH, parse_cell
from seer.core.problem import Conv, standard_spelling

_Settings = tuple[tuple[str, object], ...]
"""Fields and their values. None says that a field changes, but not how."""

_TYPE_COLUMN = re.compile(
    r"(layer|conv|module|op|pass)?(type|kind|class|mode|dir|direction)|layer|module|phase"
    r"|(op|operator|operation|class|type)(name)?"
)
_PAD_MODE_COLUMN = re.compile(r"autopad|(pad|padding|border)(mode|type)")
_SYNONYM_COLUMN = re.compile(
    r"(in|input|data|mem|tensor|compute)?(prec|precision|d?type|fmt|format|order|layout)"
)
"""These must agree with the row even where another column gives the field."""
_ONE_USE_COLUMNS = {
    "dtype": re.compile(r"prec|(in|input|tensor|compute)(prec|precision|d?type)"),
    "layout": re.compile(r"(mem|memory|data|tensor)(fmt|format|order|layout)"),
    "pass": re.compile(r"(conv|pass)(dir|direction)|pass(type|kind)"),
}
"""Names that leave no doubt about their field, so that a cell in unknown words is refused."""
_LABEL_COLUMN = re.compile(r"(layer|module|conv|block|node|model|case|test)?(name|label|title)")
_REMARK_WORDS = word_set(
    "note notes comment comments remark remarks description reason why id index idx"
)
_IF_TRUE = {
    **dict.fromkeys(("channelslast", "channellast", "nhwc"), ("layout", "nhwc")),
    **dict.fromkeys(("depthwise", "dwconv"), ("depthwise", True)),
    **dict.fromkeys(("half", "fp16", "float16"), ("dtype", "fp16")),
    **dict.fromkeys(("bf16", "bfloat16"), ("dtype", "bf16")),
    **dict.fromkeys(("samepad", "samepadding", "padsame"), ("pad", "same")),
    **dict.fromkeys(("amp", "autocast", "mixedprecision", "int8", "fp8", "fp32"), ("dtype", None)),
    **dict.fromkeys(("backward", "bwd", "dgrad", "wgrad"), ("pass", None)),
    **{"dw": ("groups", None), "padded": ("pad", None), "same": ("pad", None)},
    **{"dilated": ("dilation", None), "atrous": ("dilation", None), "grouped": ("groups", None)},
}
_FLAGS_OR_NUMBERS = ("dw", "dilated", "atrous")
"""These may also hold a dilation."""
_IF_FALSE = {"tf32": ("allow_tf32", False), "channelsfirst": ("layout", "nhwc")}
_OUTPUT_COLUMNS: dict[str, int | None] = {
    **{
        key: axis
        for axis, word in enumerate(("depth", "height", "width"), -3)
        for x in word[0]
        for key in (
            f"out{x}",
            f"output{x}",
            f"{x}out",
            f"o{x}",
            f"{x}o",
            f"out{word}",
            f"output{word}",
        )
    },
    **{
        tensor + word: None
        for tensor in ("out", "output", "y")
        for word in ("shape", "size", "dims", "hw", "")
    },
}
"""The axis of each column that gives an output size. None is all of them."""
_FIELD_WORDS = {
    word: field
    for field, words in {
        "stride": "stride strides strided str strd subsample",
        "pad": "pad pads padding",
        "dilation": "dilation dilations dilated dilate dil atrous",
        "groups": "groups group grp grps cardinality",
        "dtype": "dtype precision",
        "layout": "layout format",
        "transposed": "transposed transpose trans deconv",
    }.items()
    for word in words.split()
}
"""A name with one of these words, such as `conv_stride`, may be meant to give the field."""
_SHORT_NAMES = {
    "stride": "s[hwxyz012]|[uv]",
    "pad": "p[hwxyz012tblr]?",
    "dilation": "d[hwxyz012]",
    "output_pad": "op[dhw]",
}

_TERMS: dict[str, _Settings] = {
    r"transposed?|deconv(?:olution)?|tconv|convt(?!r)": (("transposed", True),),
    r"depthwise|dwconv": (("depthwise", True),),
    r"dgrad|(?:bwd|backward|backprop)(?:data|input)|datagradient": (("pass", "dgrad"),),
    r"wgrad|(?:bwd|backward|backprop)(?:filter|weight)s?|filtergradient": (("pass", "wgrad"),),
    r"fwd|forward|fprop": (("pass", "fwd"),),
    r"(?:bwd|backward)[dw0]?(?!ata|eight)|backprop|bprop": (("pass", None),),
    r"upconv": (("transposed", None),),
    r"dw|grouped": (("groups", None),),
    r"dilated|atrous": (("dilation", None),),
    r"strided": (("stride", None),),
    r"conv(?:olution)?|[123]d|torch|nn|aten|cudnn|miopen|native|lazy": (),
}
"""The parts of names such as `DepthwiseConv2dNativeBackpropInput`."""
_TERM = re.compile("|".join(f"({pattern})" for pattern in _TERMS))
_TELLING_TERM = re.compile(
    r"(?P<transposed>transpos|deconv)|(?P<groups>depthwise)|(?P<pass>back(ward|prop)|bwd|[dw]grad)"
)
_OTHER_LAYER = re.compile(
    r"(linear|dense|gemm|matmul|\w*pool(ing)?|\w+norm(alization)?|upsample|\w*attention|relu"
    r"|gelu|(deform(able)?|separable)conv)([123]d)?"
)
_OTHER_DTYPE = re.compile(r"(torch)?(q?u?int\d+|(fp|float)(4|8|64)\w*|double)")
_OTHER_LAYOUT = re.compile(r"nc\d*d?hw(\d+c?|vectc)|nd?hwc\d+|chwn\d*|hwcn|hwnc|hwc")
_DTYPE_OR_LAYOUT = re.compile(r"(torch)?([bt]?f(p?\d|loat)|half|tensorfloat|n[cdhlw]{2}|channels)")
"""How their spellings start, other than the everyday words `single` and `contiguous`."""
_SHAPE = re.compile(r"(torch\.Size|None|[-\d\s,x*\u00d7()\[\]?]){1,200}")


@lru_cache(maxsize=4096)
def _settings_of(text: str) -> _Settings:
    """Return what a cell says if all of it is a kind of convolution, pass, dtype or layout."""
    text = re.sub("(?i)^cudnn_(data|tensor)_", "", text)
    word = key_of(text) if len(text) < 60 else ""
    if _TERM.match(word) and not _TERM.sub("", word):
        terms = list(_TERMS.values())
        return sum((terms[(term.lastindex or 0) - 1] for term in _TERM.finditer(word)), ())
    if _OTHER_DTYPE.fullmatch(word):
        return (("dtype", word),)
    if _OTHER_LAYOUT.fullmatch(word):
        return (("layout", word),)
    for field in ("dtype", "layout") if _DTYPE_OR_LAYOUT.match(word) else ():
        with suppress(InputError):
            return ((field, standard_spelling(field, text)),)
    return ()


@lru_cache(maxsize=4096)
def _settings_of_type(key: str, text: str) -> _Settings:
    """Return what a cell says in a column of types, flags or padding modes."""
    if key in _IF_TRUE or key in _IF_FALSE:
        flags = {True: _IF_TRUE, False: _IF_FALSE, None: {}}[TRUTH.get(text.lower())]
        return (flags[key],) if key in flags else ()
    name = re.sub(r"^.*(?:\.|::)|[-_]\d+$|\(.*", "", text[:200])
    word = key_of(name)
    if key == "layer":  # This is more often a name than a type.
        return tuple(
            s for s in _settings_of(name) if s == ("transposed", True) and word != "deconv"
        )
    if re.fullmatch("same(upper|lower)?", word):
        return (("pad", "same"),)
    if _PAD_MODE_COLUMN.fullmatch(key):
        if word == "valid":
            return (("pad", word),)
        return (("pad", None),) if re.fullmatch(r"full|half|causal|0*[1-9]\d*", word) else ()
    if key == "dir" and re.fullmatch("[bdw2-7]|bw", text.lower()):  # Otherwise it is a folder.
        return (("pass", None),)
    if any(other.fullmatch(word) for other in (_OTHER_LAYER, _OTHER_DTYPE, _OTHER_LAYOUT)):
        raise InputError(
            f"seer cannot predict {quoted(text)}: a row is one pass (fwd, dgrad or wgrad) of a "
            "convolution in fp32, tf32, fp16 or bf16, so remove it"
        )
    terms = _TELLING_TERM.finditer(word if key not in ("module", "dir") else "")
    return _settings_of(name) or tuple((str(term.lastgroup), None) for term in terms)


def _contradicts_output(conv: Conv, name: str, axis: int | None, text: str) -> bool:
    """A shape may have its channels first or last, and one number may count elements or bytes."""
    output = conv.output_size
    if size := re.fullmatch(r"(\d{1,10})([.,]0{1,2})?", text):
        if bare_key(name) in ("p", "q"):  # DeepBench has them the other way round than cuDNN.
            return conv.ndim > 1 - (axis == -1) and int(size[1]) not in output[-2:]
        if axis:
            return -axis <= conv.ndim and int(size[1]) != output[axis]
        is_other = int(size[1]) in (*output, conv.k) or int(size[1]) % prod(output) == 0
        return not is_other and key_of(name) not in ("out", "output", "y")
    sizes = tuple(map(int, re.findall(r"\d+", text))) if _SHAPE.fullmatch(text) else ()
    runs = [sizes[i : i + conv.ndim] for i in range(len(sizes) - conv.ndim + 1)]
    return not axis and len(sizes) > 1 and bool(runs) and output not in runs[-2:]


def _suspected_field(name: str, given: Collection[str]) -> str | None:
    """Return a field that the name suggests, and that no other column gives."""
    key = bare_key(name)
    if "d" in given:  # Otherwise `sd` is a deviation.
        key = re.sub("^([spd])d$", r"\1z", key)
    fields = [field for field, pattern in _SHORT_NAMES.items() if re.fullmatch(pattern, key)]
    fields += [_FIELD_WORDS[word] for word in words_of(name[:200]) if word in _FIELD_WORDS]
    return next((field for field in fields if field not in given), None)


def _rename_hint(field: str) -> str:
    axes = f", or '{field}_h' and '{field}_w'" * (field in PER_AXIS)
    return f"did you mean '{field}'{axes}? If the column is only a remark, end its name in _note"


class SideColumns:
    """Those columns of one header that are carried through, but must be looked at in each row."""

    def __init__(
        self, names: Sequence[str], fields: Sequence[str | None], check_cells: bool = True
    ) -> None:
        self._names = names
        self._given = {re.sub("_[dhw]$", "", field) for field in fields if field}
        keys = {i: bare_key(name) for i, name in enumerate(names) if not fields[i]}
        self._setters: dict[int, str] = {}
        self._output_axes: dict[int, int | None] = {}
        self._suspects: dict[int, str] = {}
        self._others: dict[int, bool] = {}
        """The columns whose whole cells are checked, and whether each is a field's synonym."""
        self._one_use = {
            i: field
            for i, key in keys.items()
            for field, pattern in _ONE_USE_COLUMNS.items()
            if check_cells and field not in self._given and pattern.fullmatch(key)
        }
        output_columns = _OUTPUT_COLUMNS
        if {"p", "q"} <= set(keys.values()):  # cuDNN's names
            output_columns = output_columns | {"p": -2, "q": -1}
        is_complete = self._given >= {"dtype", "layout", "pass", "transposed", "groups"}
        for i, key in keys.items():
            flag = re.sub("^(cudnn)?(is|use|allow|enable)", "", key)
            if _TYPE_COLUMN.fullmatch(key) or _PAD_MODE_COLUMN.fullmatch(key):
                self._setters[i] = key
            elif (flag in _IF_TRUE or flag in _IF_FALSE) and flag not in _FLAGS_OR_NUMBERS:
                self._setters[i] = flag
            elif key in output_columns:
                self._output_axes[i] = output_columns[key]
            elif _REMARK_WORDS.isdisjoint(words_of(names[i][:200])):
                if flag in _FLAGS_OR_NUMBERS:
                    self._setters[i] = flag
                if field := _suspected_field(names[i], self._given):
                    self._suspects[i] = field
                is_synonym = bool(_SYNONYM_COLUMN.fullmatch(key))
                if check_cells and (
                    is_synonym or not (is_complete or _LABEL_COLUMN.fullmatch(key))
                ):
                    self._others[i] = is_synonym

    @property
    def has_suspects(self) -> bool:
        """Whether a column's name suggests a field that no other column gives."""
        return bool(self._suspects)

    def __bool__(self) -> bool:
        return any((self._setters, self._output_axes, self._suspects, self._others, self._one_use))

    def update(self, values: dict[str, Any], cells: Sequence[object]) -> None:
        """Add what these columns say to the values of a row's fields."""
        unsettled = []
        for i, key in self._setters.items():
            text = text_of(cells[i])
            try:
                for field, value in _settings_of_type(key, text):
                    if value is None:
                        unsettled.append((i, field))
                    elif field == "pad":
                        # Explicit pads beside the mode are those that it led to.
                        values["pad"] = values["pad"] if any(values.get("pad", ())) else value
                    elif field == "allow_tf32" and values.get("dtype") == "tf32":
                        raise InputError(f"{quoted(text)} contradicts dtype=tf32")
                    elif values.setdefault(field, value) != value:
                        raise InputError(f"{quoted(text)} contradicts {field}={values[field]}")
            except InputError as error:
                raise SideColumnError(self._names[i], str(error)) from None
        if not values.pop("allow_tf32", True) and values.get("dtype", "float32") == "float32":
            values["dtype"] = "fp32"
        for i, field in unsettled:
            # A flag `backward` may be about the layer, but such a type is about the row.
            is_flag = self._setters[i] in _IF_TRUE
            is_wrong = (field, values.get(field)) == ("pass", "fwd") and not is_flag
            if is_wrong or not (field in values or field in self._given - {"pass"}):
                raise SideColumnError(
                    self._names[i],
                    f"this changes the {field}: say how in a column '{field}'",
                )

    def check(
        self, conv: Conv, given: Collection[str], cells: Sequence[object], thousands_mark: str
    ) -> None:
        """Refuse a row in which one of these columns describes another problem than `conv`."""
        for i, axis in self._output_axes.items():
            if _contradicts_output(conv, self._names[i], axis, text := text_of(cells[i])):
                raise SideColumnError(
                    self._names[i],
                    f"the other columns give an output of {'x'.join(map(str, conv.output_size))}, "
                    f"which {quoted(text)} contradicts: is a stride, pad or `transposed` missing?",
                )
        for i, field in self._suspects.items():
            text = text_of(cells[i])
            try:
                value = parse_cell(field, text, thousands_mark)
            except InputError:
                may_be_mistyped = text and has_other_use(self._names[i], text) is False
                value = text if may_be_mistyped else None
            default = getattr(conv, field)
            if isinstance(value, tuple):
                value, default = set(value), set(default)
            if "dilate" in words_of(self._names[i][:200]):  # In oneDNN, a 1 is a dilation of 2.
                default = None
            if value not in (None, default, 0, {0}):
                raise SideColumnError(self._names[i], _rename_hint(field))
        for i, field in self._one_use.items():
            text = text_of(cells[i])
            if text and field not in dict(_settings_of(text)):
                is_score = field == "dtype" and has_other_use("precision", text)
                if not is_score:
                    raise SideColumnError(self._names[i], _rename_hint(field))
        for i, is_synonym in self._others.items():
            if type(cell := cells[i]) is str and not cell[:1].isdigit():
                for field, value in _settings_of(cell):
                    if field == "depthwise":
                        field, value = "groups", conv.c
                    # The row's own field outranks the cell, which may be a baseline's. cuDNN's
                    # compute type is fp32 for tensors of any dtype.
                    if field in given and (not is_synonym or value in (None, "fp32", "float32")):
                        continue
                    if value != getattr(conv, "pass_" if field == "pass" else field):
                        raise SideColumnError(self._names[i], _rename_hint(field))


class SideColumnError(InputError):
    """A fault in the carried column `column`."""

    def __init__(self, column: str, message: str) -> None:
        super().__init__(message)
        self.column = column
