import csv
import gzip
import io
import json
import random
import re
import subprocess
import sys
import tracemalloc
from unittest import mock

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from seer.core.errors import InputError
from seer.core.io.output import write_rows
from seer.core.io.problems import open_problems
from seer.core.problem import COLUMNS, Conv, to_row
from tests.core.test_problem import BASE, convs

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=60)
HEADER, ROW = "n,c,h,w,k,r,s", "32,64,56,56,128,3,3"
CLEAN = f"{HEADER}\n{ROW}\n"
OBJECT = json.dumps(BASE)


def read(data):
    stdin = io.TextIOWrapper(io.BytesIO(data.encode() if isinstance(data, str) else data))
    with mock.patch("sys.stdin", stdin), open_problems("-") as table:
        return table.extra_columns, list(table)


def problems(data):
    return [row.conv for row in read(data)[1]]


def refusal(data):
    with pytest.raises(InputError) as caught:
        read(data)
    [line] = str(caught.value).splitlines()
    assert line.startswith("standard input")
    return line


def with_cells(separator=",", **cells):
    out = io.StringIO()
    row = {name: cell for name, cell in (BASE | cells).items() if cell is not None}
    csv.writer(out, delimiter=separator).writerows([row, row.values()])
    return out.getvalue()


def parquet(rows, metadata=None):
    out = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(rows, metadata=metadata), out)
    return out.getvalue()


def test_a_row_has_its_problem_candidate_extras_and_place(tmp_path):
    path = tmp_path / "problems.parquet"
    path.write_text(f'Layers\n\nid,{HEADER},candidate,id\n007,{ROW},4,"a\n b"\n#8,{ROW},,NA\n')
    with open_problems(path) as table:
        assert table.extra_columns == ("id", "id")
        assert list(table) == [
            (Conv(**BASE), "FFT", ("007", "a\n b"), f"{path}, line 4"),
            (Conv(**BASE), None, ("#8", "NA"), f"{path}, line 6"),
        ]


def test_a_transposed_layer_names_the_algorithms_of_the_pass_that_runs():
    [row] = read(with_cells(transposed="yes", candidate="1.0"))[1]
    assert row.candidate == "ALGO_1"


@seeded
@given(
    st.lists(convs(), min_size=1, max_size=3),
    st.permutations(COLUMNS),
    st.sampled_from(",;\t|"),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.sampled_from(["utf-8", "utf-8-sig", "cp1252", "utf-16", "utf-16-be", "utf-32"]),
    st.sampled_from(["", 'My "layers\n', "# n,c,h,w,k,r,s\n\n", "n c h w k r s are sizes\n"]),
    st.sampled_from([str, str.upper, " {} ".format]),
    st.sampled_from(["{}", "{}.0", "{},0", " {} "]),
    st.sampled_from(["", "NA", "#N/A", "null", "-"]),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_a_saved_table_reads_like_a_clean_one(
    expected, columns, separator, newline, encoding, title, style, number, empty, quoting
):
    def cell(value):
        return empty if value is None else number.format(value) if type(value) is int else value

    out = io.StringIO()
    writer = csv.writer(out, delimiter=separator, lineterminator="\n", quoting=quoting)
    for conv in expected:
        writer.writerow([*map(style, columns), "note", ""])
        writer.writerow([*(cell(to_row(conv)[name]) for name in columns), "caf\u00e9 \u20ac", ""])
        writer.writerow(["", "", ""])
    _, rows = read((title + out.getvalue()).replace("\n", newline).encode(encoding))
    assert [(row.conv, row.extras) for row in rows] == [
        (conv, ("caf\u00e9 \u20ac",)) for conv in expected
    ]


@seeded
@given(st.lists(convs(), min_size=1, max_size=3))
def test_every_format_gives_the_same_problems(expected):
    rows = [to_row(conv) for conv in expected]
    sparse = [{name: cell for name, cell in row.items() if cell is not None} for row in rows]
    files = [parquet(rows), json.dumps(rows, indent=1).encode()]
    files.append("\n".join(map(json.dumps, sparse)).encode())
    for format in ("csv", "json"):
        out = io.StringIO()
        write_rows(COLUMNS, (list(row.values()) for row in rows), format, out)
        files.append(out.getvalue().encode())
    for data in files:
        assert problems(data) == problems(gzip.compress(data)) == expected


@pytest.mark.parametrize(
    "text",
    [
        "sep=:\n" + CLEAN.replace(",", ":"),
        "# " + CLEAN.replace(",", "  "),
        CLEAN.replace(",", ", ").replace("128", '"128"'),
        f"[draft]\n{HEADER}\n# a note, with commas\n#{ROW}\n{ROW}",
        f",{HEADER}\n0,{ROW}\n",
        f"#,{HEADER}\n1,{ROW}\n",
        f"{HEADER}\n{ROW},\n",
        f"{HEADER},stride\n{ROW}\n",
        f"```\n|{HEADER}|\n|---|:-:|\n|{ROW}|\n```\n".replace(",", " | "),
        f"```json\n// layers\n{OBJECT}\n```\n",
        "Batch Size,inChannels,Height (px),WIDTH,out-channels,kernel_size\n32,64,56,56,128,3\n",
    ],
)
def test_typed_tables(text):
    assert problems(text) == [Conv(**BASE)]


def test_joined_tables_may_order_their_columns_differently():
    text = CLEAN + "\ufeffc,n,h,w,k,r,s,pad\n64,32,56,56,128,3,3,1\n"
    assert problems(text) == [Conv(**BASE), Conv(**BASE, pad=1)]


@pytest.mark.parametrize("text", [HEADER, "[]"])
def test_a_table_may_have_no_rows(text):
    assert problems(text) == []


@pytest.mark.parametrize(
    ("cells", "fields"),
    [
        ({"c": "1,024"}, {"c": 1024}),
        ({"c": "1.024", "separator": ";"}, {"c": 1024}),
        ({"c": "1,000.00"}, {"c": 1000}),
        ({"c": "2\u202f000"}, {"c": 2000}),
        ({"c": "1.024000e+03"}, {"c": 1024}),
        ({"c": '="16"'}, {"c": 16}),
        ({"strides": "2,0", "padding": "0,0"}, {"stride": 2}),
        ({"stride": "2,1", "pad": "(1, 0)"}, {"stride": (2, 1), "pad": (1, 0)}),
        ({"stride (h)": "2", "pad_w": "1"}, {"stride": (2, 1), "pad": (0, 1)}),
        ({"padding": "same", "dilation": "2x1"}, {"pad": (2, 1), "dilation": (2, 1)}),
        ({"padding": "valid", "pass_": "Wgrad"}, {"pass_": "wgrad"}),
        ({"r": None, "s": None, "kernel_size": "1x7"}, {"r": 1, "s": 7}),
        ({"r": None, "s": None, "kernel": "3", "depth": 8}, {"d": 8, "t": 3}),
        ({"r": None, "s": None, "kernel_size": "3", "h": ""}, {"h": None, "r": None}),
        (
            {"sh": 2, "sw": 1, "ph": 1, "pw": 0, "dh": 1, "dw": 2, "sd": "0.5"},
            {"stride": (2, 1), "pad": (1, 0), "dilation": (1, 2)},
        ),
        ({"s": 5, "P": 52, "Q": 54}, {"s": 5}),
        ({"dilated": "False", "grouped": 0}, {}),
        ({"u": 2, "v": 1}, {"stride": (2, 1)}),
        ({"Horizontal stride": 2, "Vertical Stride": 1}, {"stride": (1, 2)}),
        ({"r": None, "s": None, "f_h": 1, "f_w": 5}, {"r": 1, "s": 5}),
        ({"s": None, "S (Filter width)": 5, "P": 54, "Q": 52}, {"s": 5}),
        ({"pads": "[1, 2, 1, 2]"}, {"pad": (1, 2)}),
        ({"pads": "[0, 0, 0, 0]", "auto_pad": "SAME_UPPER"}, {"pad": 1}),
        ({"type": "ConvTranspose2d", "out_h": 58}, {"transposed": True}),
        ({"Layer (type)": "ConvTranspose2d-7"}, {"transposed": True}),
        ({"op": "torch.nn.Conv2d", "layer": "deconv"}, {}),
        ({"type": "DepthwiseConv2D"}, {"groups": 64}),
        *(
            ({name: "ConvTranspose2d"}, {"transposed": True})
            for name in ("op_name", "module_type", "class_name", "layer_kind", "conv_kind")
        ),
        ({"type": "ConvT"}, {"transposed": True}),
        ({"type": "DepthwiseConv2dNative"}, {"groups": 64}),
        ({"op": "aten::cudnn_convolution_transpose"}, {"transposed": True}),
        ({"op": "ConvBwdData"}, {"pass_": "dgrad"}),
        ({"op": "Conv2DBackpropInput"}, {"pass_": "dgrad"}),
        *(({name: "wgrad"}, {"pass_": "wgrad"}) for name in ("dir", "pass_type", "conv_direction")),
        ({"border_mode": "same"}, {"pad": 1}),
        ({"same_padding": "True"}, {"pad": 1}),
        ({"allow_tf32": "False"}, {"dtype": "fp32"}),
        ({"conv_kind": "grouped", "groups": 4}, {"groups": 4}),
        ({"dtype": "fp16", "compute_type": "float32", "prec": "half"}, {"dtype": "fp16"}),
        ({"Ho": 54, "Wo": 54, "sx": 1, "px": 0, "fmt": "NCHW", "dir": "runs/a", "order": 2}, {}),
        ({"group": "backbone", "format": "onnx", "precision": "0.93", "dw": 0}, {}),
        ({"mode": "backward_data", "channels_last": "True"}, {"pass_": "dgrad", "layout": "nhwc"}),
        ({"type": "fp16", "amp": "false", "conv_stride": 1}, {"dtype": "fp16"}),
        ({"dtype_note": "fp16", "layout_checked_by": "Ana", "fp16": "0.25"}, {}),
        ({"input_shape": "(1, 2, 3, 4)", "stride": "N/A*"}, {}),
        ({"transposed": "TRUE", "precision": "half"}, {"transposed": True, "dtype": "fp16"}),
    ],
)
def test_cells_and_other_names(cells, fields):
    assert problems(with_cells(**cells)) == [Conv(**BASE | fields)]


@pytest.mark.parametrize(
    ("cells", "fields"),
    [
        ({"weight_shape": "(128, 64, 3, 3)"}, {}),
        ({"weight_shape": "torch.Size([128, 16, 3, 3])"}, {"groups": 4}),
        (
            {"weight_shape": "64x64x3x3", "transposed": 1, "groups": 2},
            {"transposed": True, "groups": 2},
        ),
        ({"out_channels": 128, "kernel_size": 3}, {}),
    ],
)
def test_whole_shapes(cells, fields):
    text = with_cells(**dict.fromkeys(BASE), input_shape="[32, 64, 56, 56]", **cells)
    assert problems(text) == [Conv(**BASE | fields)]


def with_shapes(shape, **cells):
    return with_cells(**dict.fromkeys(BASE) | cells, input_shape=shape)


@pytest.mark.parametrize(
    "cells",
    [
        {"weight_shape": "32x64x3x5"},
        {"weight_shape": "32x3x5x64"},
        {"weight_shape": "32x16x3x5", "groups": 4},
        {"in_channels": 64, "k": 32, "kernel_size": "3x5"},
    ],
)
def test_other_columns_show_where_a_shape_has_its_channels(cells):
    conv = {"n": 8, "c": 64, "h": 28, "w": 20, "k": 32, "r": 3, "s": 5}
    conv["groups"] = cells.get("groups", 1)
    assert problems(with_shapes("8x28x20x64", **cells)) == [Conv(**conv, layout="nhwc")]
    if cells.get("weight_shape") != "32x3x5x64":
        assert problems(with_shapes("8x64x28x20", **cells)) == [Conv(**conv)]


@pytest.mark.parametrize(
    ("shape", "cells"),
    [
        ("8x112x112x64", {"weight_shape": "3x3x64x64"}),  # TensorFlow's order
        ("8x224x224x3", {"weight_shape": "3x3x3x64"}),
        ("8x32x32x64", {"weight_shape": "64x1x3x3"}),  # 32 groups, or 64
        ("8x28x20x64", {"weight_shape": "32x64x3x3", "layout": "nchw"}),
        ("8x28x20x64", {"c": 20, "k": 8, "kernel_size": 3}),
    ],
)
def test_shapes_that_fit_no_one_order_are_refused(shape, cells):
    assert "channels second" in refusal(with_shapes(shape, **cells))


@pytest.mark.parametrize(
    "shape",
    [
        *("8x3x480x640", "8x1x80x3008", "8x64x120x160", "8x256x50x76", "8x18x64x48"),
        *("8x36x32x24", "8x24x48x64", "8x72x60x80", "8x64x32x128", "8x32x81x350"),
        *("2x1x96x160x128", "2x32x40x56x48", "8x80x3000", "8x512x64", "8x257x400"),
    ],
)
def test_ordinary_shapes_are_in_pytorchs_order(shape):
    [conv] = problems(with_shapes(shape, k=8, kernel_size=1))
    assert (conv.n, conv.c, *conv.input_size) == tuple(map(int, shape.split("x")))


@pytest.mark.parametrize(
    ("names", "rows", "dilations"),
    [
        ("dilate_h,dilate_w", ["1,1", "0,0", "3,0"], [(2, 2), (1, 1), (4, 1)]),
        ("dh,dw", ["1,1", "0,0"], [(2, 2), (1, 1)]),
        ("dh,dw", ["1,1", "2,2"], [(1, 1), (2, 2)]),
        ("dilates", ['"(1, 0)"'], [(2, 1)]),
        ("dilate,out_h", ["1,52", "2,50"], [(2, 2), (3, 3)]),
        ("dilate,out_h", ["1,54", "2,52"], [(1, 1), (2, 2)]),
        ("dilation,dilate_h", ["2,1"], [(2, 2)]),
    ],
)
def test_a_dilation_that_may_count_from_zero(names, rows, dilations):
    text = f"{HEADER},{names}\n" + "".join(f"{ROW},{row}\n" for row in rows)
    assert [conv.dilation for conv in problems(text)] == dilations


@pytest.mark.parametrize(
    ("shape", "layout"),
    [
        *((shape, None) for shape in ("8x56x56x64", "8x224x160x3", "8x28x20x64", "8x120x160x64")),
        *((shape, None) for shape in ("8x64x48x256", "2x8x28x20x64", "8x500x64", "8x16000x1")),
        *(("8x28x20x64", "nhwc"), ("8x500x64", "nhwc")),
    ],
)
def test_an_input_that_may_have_its_channels_last_is_refused(shape, layout):
    text = with_cells(**dict.fromkeys("nchw"), input_shape=shape, layout=layout)
    assert f"input_shape {shape} is ambiguous" in refusal(text)


def test_pytorchs_shape_of_a_channels_last_tensor():
    text = with_cells(**dict.fromkeys("nchw"), input_shape="32x64x56x56", layout="channels_last")
    assert problems(text) == [Conv(**BASE, layout="nhwc")]


@pytest.mark.parametrize(
    "column",
    [
        *("sx=2", "py=1", "s0=2", "p1=1", "dilate_h=2", "feature_group_count=4", "cardinality=32"),
        *("dilate_h=1", "dilates=1", "conv_dilate=1", "dilated=1", "atrous=True", "grouped=yes"),
        *("dir=bwd", "dir=B", "conv_direction=2", "conv_kind=grouped", "conv_kind=dilated"),
        *("op=aten::convolution_backward", "border_mode=full", "border_mode=1", "Ho=28"),
        *("output_size=28x28", "prec=fp16", "prec=16", "input_type=CUDNN_DATA_HALF"),
        *("compute_type=fp16", "fmt=NHWC", "fmt=NC/32HW32", "order=NHWC", "mem_fmt=blocked"),
    ],
)
def test_a_column_that_describes_another_problem_is_refused(column):
    name, cell = column.split("=")
    assert f"line 2, column '{name}'" in refusal(with_cells(**{name: cell}))


def test_ordinary_names_are_carried_through():
    words = "id name source calls level rank algo gpu time_us split notes layer path class weight"
    words += " type duration kernel pid patch padding_mode out_h output_w p q stream input_rank"
    words += " input_id kernel_id kernel_us group_id output_path"
    cells = dict.fromkeys(words.split(), "x")
    assert read(with_cells(**cells))[0] == tuple(cells)


@pytest.mark.parametrize(
    "name", ["dialation", "stirde", "padd", "paddng", "grups", "dtpye", "layuot", "pas", "pad_top"]
)
def test_a_near_miss_is_refused(name):
    assert f"line 1: unknown column '{name}': did you mean" in refusal(with_cells(**{name: 1}))


FAULTS = {
    "the file is empty": b"\xef\xbb\xbf\r\n",
    "binary data": random.Random(0).randbytes(9000),
    "save the sheet as CSV": b"PK\x03\x04",
    "gzip data is cut off": gzip.compress(CLEAN.encode())[:-9],
    "no header up to line 1": f"{ROW}\n{CLEAN}",
    "line 1: no column for k, s": "n,c,w\n1,2,3\n",
    "'n' and 'batch' both give n": with_cells(batch=1),
    "'s' and 'kernel_size' both give s": with_cells(kernel_size=3),
    "'pad' and 'pad_h' both give": with_cells(pad=1, pad_h=1),
    "'heigth': did you mean 'h'": with_cells(h=None, heigth=56),
    "line 2, column 'batch': n must be at least 1": with_cells(n=None, batch=0),
    "line 2, column 'n': '#REF!' is not a whole": with_cells(n="#REF!"),
    "column 'c': c is empty": with_cells(c="NA"),
    "column 'c': '1.5' is not a whole": with_cells(c="1.5"),
    "column 'c': '1,000' is ambiguous": with_cells(c="1,000"),
    "column 'c': '112.500' is ambiguous": with_cells(c="112.500"),
    "column 'c': '1.02E+03' may have been rounded": with_cells(c="1.02E+03"),
    "column 'pad': '1,0' is ambiguous": with_cells(pad="1,0"),
    "column 'pad': pad 'same' needs a stride of 1": with_cells(pad="same", stride=2),
    "column 'groups': groups=3 must divide": with_cells(groups=3),
    "column 'dtype': unknown dtype": with_cells(dtype="int4"),
    "column 'transposed': '2' is neither": with_cells(transposed=2),
    "column 'candidate': unknown candidate": with_cells(candidate="fastest"),
    "kernel_size has 3 values": with_cells(r=None, s=None, kernel_size="3x3x3"),
    "stride_d is given, but d is empty": with_cells(stride_d=2),
    "column 'pads': pad [0, 0, 1, 1] is asymmetric": with_cells(pads="[0, 0, 1, 1]"),
    "column 'dw': this changes the groups": with_cells(dw=1),
    "column 'dw': did you mean 'dilation'": with_cells(dw=2),
    "column 'type': seer cannot predict 'MaxPool2d'": with_cells(type="MaxPool2d"),
    "column 'phase': this changes the pass": with_cells(phase="backward"),
    "column 'op': 'ConvTranspose' contradicts": with_cells(op="ConvTranspose", transposed=0),
    "column 'out_w': the other columns give an output of 54x54": with_cells(step=2, out_w=27),
    "column 'output_shape': the other columns give": with_cells(output_shape="(32, 128, 56, 56)"),
    "column 'grp': did you mean 'groups'": with_cells(grp=4),
    "column 'conv_stride': did you mean 'stride'": with_cells(conv_stride=2),
    "column 'weight_dtype': did you mean 'dtype'": with_cells(weight_dtype="int8"),
    "column 'p': did you mean 'pad'": with_cells(p=1),
    "column 'autocast': this changes the dtype": with_cells(autocast="True"),
    "line 3, column 8: '2' has no name": f"{CLEAN}1,1,9,9,1,1,1,2\n",
    "line 3: 9 cells under a header of 8": f"{HEADER},id\n{ROW},a\n1,1,280,9,9,1,1,1,\n",
    "line 2: 7 cells under a header of 8": f"{HEADER},stride\n{ROW}",
    "line 2: a quotation mark is not closed": f'{HEADER},id\n{ROW},"a\n{ROW},b\n',
    "line 3: a row of totals": f"id,{HEADER}\na,{ROW}\nTotal,{ROW}\n",
    "line 3: over 1,048,576 characters": CLEAN + "1" * 2**21,
    "line 2: a cell is over 131072": with_cells(id="x" * 2**18),
    "line 2: not valid JSON": f"{OBJECT}\n{OBJECT[:-5]}",
    "line 2: the array has no closing": f"[\n{OBJECT},",
    "line 2: expected an object": f"{OBJECT}\n7",
    "the key 'n' appears twice": '{"n": 1, "n": 2}',
    "nested over 32 levels": '{"a":' * 100_000,
    "a number is too long": '{"n": ' + "1" * 9000 + "}",
    "an object or a gap is over": '{"id": "' + "x" * 2**22,
    "column 'n': 'True' is not a whole": json.dumps(BASE | {"n": True}),
    "line 1001: column 'id' is new": f"{OBJECT}\n" * 1000 + json.dumps(BASE | {"id": 1}),
    "row 2, column 'n': 1.024 is not a whole": parquet([BASE, BASE | {"n": 1.024}]),
    "Parquet data is cut off": parquet([BASE])[:-20],
    "has table format 2": parquet([BASE], {"seer": '{"format": 2}'}),
    "format version is damaged": parquet([BASE], {"seer": "[]"}),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_fault_is_named_with_its_place(message):
    assert message in refusal(FAULTS[message])


def test_a_missing_file_or_a_directory(tmp_path):
    for path, message in (tmp_path / "none.csv", "No such file"), (tmp_path, "a directory"):
        with pytest.raises(InputError, match=re.escape(f"{path}: {message}")), open_problems(path):
            pass


def test_typed_cells_keep_their_types():
    rows = [BASE | {"stride": [2, 1], "pad": float("nan"), "transposed": False, "tags": [1.5]}]
    for data in json.dumps(rows), parquet(rows, {"seer": '{"format": 1}'}):
        [row] = read(data)[1]
        assert (row.conv, row.extras) == (Conv(**BASE, stride=(2, 1)), ([1.5],))


def test_a_json_array_on_one_line_may_be_of_any_length():
    rows = [BASE | {"n": n, "id": "x" * 50_000} for n in range(1, 201)]
    assert [conv.n for conv in problems(json.dumps(rows))] == list(range(1, 201))


SAMPLES = [
    with_cells(id='a "b"', stride="2x1", candidate="FFT").encode() * 2,
    CLEAN.encode("utf-16"),
    gzip.compress(CLEAN.encode(), mtime=0),
    json.dumps([BASE | {"pad": [1, 2], "id": {"a": 1.5}}] * 2).encode(),
    parquet([BASE | {"id": "a"}] * 2),
]


@pytest.mark.parametrize("sample", SAMPLES, ids=["csv", "utf-16", "gzip", "json", "parquet"])
def test_damage_gives_rows_or_one_line(sample):
    rng = random.Random(0)
    for _ in range(300):
        data = bytearray(sample)
        for _ in range(rng.randint(1, 3)):
            i = rng.randrange(len(data))
            byte = rng.choice([rng.randrange(256), *b'",;\n\r #[]{}.-0'])
            data[i : i + rng.choice([0, 1, 1, 9])] = [byte]
        try:
            read(bytes(data))
        except InputError as error:
            assert len(str(error).splitlines()) == 1


def test_memory_does_not_grow_with_the_table(tmp_path):
    path = tmp_path / "long.csv"
    path.write_text(f"id,{HEADER}\n" + f"{'x' * 1000},{ROW}\n" * 4000)
    tracemalloc.start()
    try:
        with open_problems(path) as table:
            assert sum(1 for _ in table) == 4000
        assert tracemalloc.get_traced_memory()[1] < 500_000
    finally:
        tracemalloc.stop()


def test_importing_loads_no_heavy_library():
    code = "import sys, seer.core.io.problems, seer.core.io.output; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"pyarrow", "pandas"} & set(loaded)
