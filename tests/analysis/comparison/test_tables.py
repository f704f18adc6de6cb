import gzip
import io

import pandas as pd
import pytest

from tests.analysis.comparison.conftest import crossings, speedups
from tests.conftest import assert_refused

FIRST = "name,size,time_ms\ngemm,64,1.5\ngemm,2048,1200\n"
SECONDS = {
    "plain": "name,size,time_ms\ngemm,64,3\ngemm,2048,300\n",
    "other unit and order": "Time (us)\tKernel\tN\n300000\tgemm\t2048\n3000\tgemm\t64\n",
    "spreadsheet": "\ufeffTuesday;;\r\n;;\r\nNAME;Size;Time [s]\r\n"
    "GEMM;64;0,003\r\ngemm;2.048;0,3\r\n",
    "thousands": 'name,size,time_us\ngemm,64,"3,000.0"\ngemm,"2,048","300,000.0"\n',
    "units in cells": "name,size,time\ngemm,64,3000 us\ngemm,2048,0.3s\n",
    "row of units": "name,size,time\n,,ms\ngemm,64,3\ngemm,2048,300\n",
    "units said twice": "name,size,time_ms\n,-,ms\ngemm,64,3\ngemm,2048,300\n",
    "aligned, with spaces in names": "Kernel name  Size  Time (ms)\ngemm  64  3\ngemm  2048  300\n",
    "column of units": "name,real_time,cpu_time,time_unit\ngemm/64,3,9,ms\ngemm/2048,0.3,9,s\n",
    "markdown": "| name | size | time (ms) |\n|---|--:|--:|\n| gemm | 64 | 3 |\n|gemm|2048|300|\n",
    "spaces": "# a comment\nname size time (ms)\ngemm 64 3\ngemm 2048 300\n",
    "printed by pandas": "   name  size  time_ms\n0  gemm    64      3.0\n1  gemm  2048    300.0\n",
    "joined": "name,size,time_ms\ngemm,64,3\nsize,name,time_ms\n2048,gemm,300\n",
    "repeats in rows": "name,size,run,time_ms\n"
    + "".join(f"gemm,64,{n},{t}\ngemm,2048,{n},{t}00\n" for n, t in enumerate([90, 3, 3, 3, 3])),
    "repeats in columns": "name,size,run1_ms,run2_ms\ngemm,64,2.99,3.01\ngemm,2048,299,301\n",
    "statistics": "name,size,min_ms,median_ms,max_ms\ngemm,64,2.9,3,3.2\ngemm,2048,299,300,302\n",
    "results beside it": "name,size,time_ms,gflops,loss\ngemm,64,3,7.5,1\ngemm,2048,300,9.5,2\n",
    "json lines": '{"name":"gemm","size":64,"time_ms":3}\n'
    '{"size":2048.0,"name":"gemm","time_ms":300}',
    "json lists": '[{"name":"gemm","size":64,"times_ms":[3,3.001,2.999]},'
    '{"name":"gemm","size":2048,"times_ms":[300]}]',
    "utf-16": FIRST.replace("1.5", "3").replace("1200", "300").encode("utf-16"),
    "gzip": gzip.compress(b"name,size,time_ms\ngemm,64,3\ngemm,2048,300\n"),
    "parquet": pd.DataFrame(
        {"name": "gemm", "size": [64, 2048], "time_s": [0.003, 0.3]}
    ).to_parquet(),
}


@pytest.mark.parametrize("form", SECONDS)
def test_a_table_reads_the_same_however_it_was_saved(found, form):
    result = found(FIRST, SECONDS[form])
    assert speedups(result) == {"gemm, size=64": 0.5, "gemm, size=2048": 4}
    assert crossings(result) == [(64, 2048, "a")]
    assert result["unmatched"] == []


@pytest.mark.parametrize(
    "text",
    [
        "size,naive_ms,tiled_us\n8,1,2000\n64,8,2000\n",
        "size,naive,tiled\n8,1,2\n64,8,2\n",
        "size,naive GFLOPS,tiled GFLOPS\n8,2,1\n64,2,8\n",
        "impl,size,time_s\nnaive,8,1\nnaive,64,8\ntiled,64,2\ntiled,8,2\n",
        "size,time_s,name\n8,1,naive\n8,2,tiled\n64,8,naive\n64,2,tiled\n",
    ],
)
def test_one_table_holds_both_sides(found, text):
    result = found(text)
    assert speedups(result) == {"size=8": 0.5, "size=64": 4}
    assert crossings(result) == [(8, 64, "naive")]


THREE = "gpu,variant,size,time_us\n" + "".join(
    f"{gpu},{variant},8,{time / speed}\n"
    for gpu, speed in (("P", 1), ("Q", 10))
    for variant, time in (("x", 80), ("y", 40), ("z", 10))
)


def test_sides_are_chosen_or_each_set_against_the_first(found):
    rows = found(THREE, flags=["--where", "gpu=Q"])["rows"]
    assert [(r["first"], r["second"], r["speedup"]) for r in rows] == [("x", "y", 2), ("x", "z", 8)]
    assert set(speedups(found(THREE, flags=["--sides", "z", "y"])).values()) == {0.25}
    assert list(speedups(found(THREE, flags=["--by", "gpu"])).values()) == [10, 10, 10]


def test_a_column_that_only_one_side_has_needs_a_choice(compare, found):
    other = "size,time_us\n8,20\n"
    assert_refused(compare(THREE, other), "'gpu'", "--where gpu=VALUE")
    flags = ["--where", "gpu=P", "--where", "variant=x"]
    assert speedups(found(THREE, other, flags=flags)) == {"size=8": 4}


def test_an_unknown_column_of_times_can_be_named(compare, found):
    texts = "size,zeit\n8,3\n", "size,zeit\n8,1\n"
    assert_refused(compare(*texts), "--time")
    assert speedups(found(*texts, flags=["--time", "zeit"])) == {"size=8": 3}


def test_two_tables_joined_end_to_end_are_two_runs(compare, found):
    first = "size,time_s\n8,1\n8,1\n64,8\n"
    result = found(first + "\nsize,time_s\n8,2\n9,1\n64,2\n")
    assert speedups(result) == {"size=8": 0.5, "size=64": 4}
    assert "two runs" in result["notes"][0]
    for unclear in 3 * first, first + "64,2\n8,2\n":
        assert_refused(compare(unclear), "one side only")


def test_sizes_at_the_end_of_names_have_crossovers(found):
    result = found("name,a_ms,b_ms\nmm_1024,8,2\nmm_64,1,2\nlayer_1,1,2\nlayer_9,2,1\n")
    assert speedups(result) == {"mm_1024": 4, "mm_64": 0.5, "layer_1": 0.5, "layer_9": 2}
    assert crossings(result) == [(64, 1024, "a")]


def test_a_baseline_beside_plain_times_is_a_side(found):
    assert speedups(found("size,baseline_ms,time_ms\n8,3,1\n")) == {"size=8": 3}


def test_files_may_differ_in_a_setting_but_not_in_size(compare, found):
    texts = "name,threads,time_s\nk,4,2\n", "name,threads,time_s\nk,8,1\n"
    result = found(*texts)
    assert (speedups(result), result["notes"][0]) == ({"k": 2}, "threads: 4 against 8.")
    assert_refused(compare(*(text.replace("threads", "size") for text in texts)), "nothing matched")


def test_what_is_merged_or_passed_over_is_said(found):
    text = "name,time_ms,cpu_time_ms\nscan,1,5\nSCAN,3,5\n"
    assert found(text, text)["notes"][:2] == [
        "The times are time_ms, not cpu_time_ms: --time chooses.",
        "Taken as one: 'scan' and 'SCAN'.",
    ]


@pytest.mark.parametrize(
    "title", ["tok_s", "gb_s", "GB/s", "img_sec", "tokens_per_s", "Throughput (it/s)", "TFLOPS"]
)
def test_a_rate_that_halves_is_a_regression(compare, found, title):
    texts = f"name,{title}\ngemm,80\n", f"name,{title}\ngemm,40\n"
    assert speedups(found(*texts)) == {"gemm": 0.5}
    assert compare(*texts, flags=["--fail-slower", "5%"]).returncode == 1


def test_a_name_that_may_be_seconds_or_a_rate_is_refused(compare, found):
    texts = "name,widget_s\ngemm,8\n", "name,widget_s\ngemm,4\n"
    assert_refused(compare(*texts), "'widget_s'", "'widget_per_s'")
    assert speedups(found(*texts, flags=["--time", "widget_s"])) == {"gemm": 2}


def test_a_filters_width_is_no_time(found):
    text = "name,S (Filter width),naive_ms,tiled_ms\nconv,3,4,2\nconv,5,9,3\n"
    assert list(speedups(found(text)).values()) == [2, 3]


def test_an_average_is_taken_before_a_total(found):
    texts = (
        f"name,calls,timeMs,averageMs\nstem,{n},{n * ms},{ms}\n" for n, ms in ((10, 4), (50, 2))
    )
    result = found(*texts)
    assert speedups(result) == {"stem": 2}
    assert "not timeMs" in result["notes"][0]


def test_a_row_of_totals_is_no_case(found):
    result = found("name,old_ms,new_ms\ngemm,4,2\nsum,2,2\nTotal,6,4\n")
    assert speedups(result) == {"gemm": 2, "sum": 1}
    assert "totals" in result["notes"][0]
    assert speedups(found("name,old_ms,new_ms\nTotal,6,3\n")) == {"Total": 2}


@pytest.mark.parametrize("missing", ["N/A", "N/A*", "n/a (first layer)", "[N/A]", "#N/A", "-"])
def test_a_missing_time_leaves_the_other_cells(found, missing):
    text = "layer,Forward (msec),Backward (msec)\nstem,{0},{1}\nhead,{0},{0}\n"
    assert (
        list(speedups(found(text.format(4, missing), text.format(2, missing))).values()) == [2] * 3
    )


def test_sizes_beside_bare_times_are_not_pooled(found):
    rows = [(w, 8 * w, k) for w in (2, 6, 10) for k in (16, 48)]
    text = "format W H C N K S R input_stride_w DIRECT FFT\n" + "".join(
        f"NCHW {w} {w} {c} 4 {k} 3 3 1 {w * k} {2 * w * k}\n" for w, c, k in rows
    )
    for flags in (), ("--sides", "DIRECT", "FFT"):
        assert list(speedups(found(text, flags=flags)).values()) == [0.5] * 6


def test_bare_numbers_that_may_be_sizes_need_the_sides_named(compare, found):
    text = "name,level,old,new\nk,1,4,2\nk,2,90,30\n"
    assert_refused(compare(text), "'level'", "--sides")
    assert list(speedups(found(text, flags=["--sides", "old", "new"])).values()) == [2, 3]


@pytest.mark.parametrize("title", ["max_warps", "filter_s", ""])
def test_columns_that_tell_rows_apart_are_kept(found, title):
    first, second = ("x", "y") if not title else (3, 5)
    text = f"{title},size,time_ms\n{first},8,1\n{second},8,9\n"
    assert len(found(text, text)["rows"]) == 2


def test_a_setting_after_the_times_keeps_rows_apart(found):
    text = "name,time_ms,threads\nk,80,1\nk,10,8\n"
    assert list(speedups(found(text, text))) == ["k, threads=1", "k, threads=8"]


def test_standard_input_is_a_side(cli, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"n,a_ms,b_ms\n1,3,1\n")))
    assert "n=1,3.0," in cli("compare", "-", "--format", "csv").stdout


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("name,size,time_ms\ngemm,64,fast\n", ["b", "time"]),
        ("name,size,time_ms\ngemm,64,1\ngemm,8,-1\n", ["line 3", "'time_ms'", "'-1'"]),
        ('name,size,time_ms\ngemm,64,"1,234"\n', ["line 2", "ambiguous"]),
        ("name,size,time_ms\ngemm,64,1\ngemm,1,024,5\n", ["line 3", "comma"]),
        ("name,size,time_ms\ngemm,64,1\ngemm,20", ["line 3", "cut off"]),
        ("name,size,time\ngemm,64,1\n", ["no unit"]),
        ("gemm,64,1\ngemm,2048,9\n", ["header"]),
        ("name,size,time_ms\ngemm,65,1\n", ["nothing matched"]),
        ("Nothing to see.\n", ["no times"]),
        ("", ["empty"]),
    ],
)
def test_bad_tables_are_refused(compare, text, words):
    assert_refused(compare(FIRST, text), *words)


GATE = ["--fail-slower", "5%"]


@pytest.mark.parametrize("first", ["transpose", "pad", "model", "kernel", "batch", "gpu", "op"])
@pytest.mark.parametrize(
    "form",
    [
        "kernel,result\n{},{} ms\nscan,200 ms\nsort,300 ms\n",
        "name,value,unit\n{},{},ms\nscan,200,ms\nsort,300,ms\n",
        "kernel  result\n{}  {} ms\nscan  200 ms\nsort  300 ms\n",
    ],
)
def test_the_first_row_is_no_header(found, form, first):
    result = found(form.format(first, 100), form.format(first, 400))
    assert speedups(result) == {first: 0.25, "scan": 1, "sort": 1}


@pytest.mark.parametrize(
    ("form", "unit"),
    [
        ("name,bandwidth\ncopy,{} GB/s\nscale,200 GB/s\n", "gb/s"),
        ("name,throughput\ncopy,{} img/s\nscale,200 img/s\n", "img/s"),
        ("name,avg_speed\ncopy,{} +- 1 ops/ms\nscale,200 +- 1 ops/ms\n", "ops/ms"),
        ("kernel,result\ncopy,{}TFLOPS\nscale,200TFLOPS\n", "tflops"),
        ("name,value,unit\ncopy,{},tok/s\nscale,200,tok/s\n", "tok/s"),
    ],
)
def test_a_rates_unit_may_be_in_its_row(found, form, unit):
    result = found(form.format(100), form.format(50))
    assert (speedups(result), result["rows"][0]["unit"]) == ({"copy": 0.5, "scale": 1}, unit)


def test_rates_in_several_units_are_refused_where_they_count(compare, found):
    text = "name,bandwidth\ncopy,900 MB/s\nscale,2 GB/s\n"
    assert_refused(compare(text, text), "'bandwidth'", "one unit")
    form = "name,bandwidth,time_ms\ncopy,900 MB/s,1\nscale,{} GB/s,{}\n"
    assert speedups(found(form.format(2, 4), form.format(4, 2))) == {"copy": 1, "scale": 2}


@pytest.mark.parametrize("title", ["avg_speed", "mean_score", "avg_token_s", "wall_tok_s"])
def test_a_title_that_is_not_understood_is_no_time(compare, title):
    done = compare(f"name,{title}\ngemm,100\n", f"name,{title}\ngemm,50\n")
    assert_refused(done, f"'{title}'", "--time")


def test_statistics_of_unknown_subjects_are_times_if_a_unit_or_the_user_says_so(compare, found):
    text = "size,ours_mean,theirs_mean\n8,4,2\n"
    assert_refused(compare(text), "'theirs_mean'")
    assert speedups(found(text, flags=["--sides", "ours", "theirs"])) == {"size=8": 2}
    text = "size,foo_ms,foo_std,bar_ms,bar_std,avg_score\n8,4,0.1,2,0.1,0.7\n"
    [row] = found(text)["rows"]
    assert row["low"] < row["speedup"] == 2


def test_a_rate_is_not_passed_over_in_silence(compare, found):
    texts = [f"name,tok_s,load_time_s\nchat,{rate},2\n" for rate in (100, 50)]
    assert_refused(compare(*texts, flags=GATE), "'tok_s'", "'load_time_s'", "--time")
    assert compare(*texts, flags=[*GATE, "--time", "tok_s"]).returncode == 1
    plain = [text.replace("load_time_s", "time_s") for text in texts]
    assert "not tok_s" in found(*plain)["notes"][0]


@pytest.mark.parametrize(
    "form",
    [
        *(f"name,{title},time_ms\n" for title in ("count", "flops", "memory_mb", "id", "calls")),
        *("name,iterations,time_ms\n", "name,time_ms,count\n", "name,time_ms,bytes\n"),
    ],
)
def test_unlike_problems_are_not_pooled(compare, found, form):
    row = "sort,{0},{1}\n" if form.endswith("ms\n") else "sort,{1},{0}\n"
    first, second = (
        form + "".join(map(row.format, (1000, 10000, 100000), (1, 10, last))) for last in (100, 300)
    )
    result = found(first, second)
    assert list(speedups(result).values()) == [1, 1, 0.33]
    assert result["rows"][0]["first_repeats"] is None
    assert compare(first, second, flags=GATE).returncode == 1
    assert compare(first, form + row.format(1000, 1), flags=GATE).returncode == 1


@pytest.mark.parametrize(
    "form",
    [
        *("name,run,iterations,time_ms\nk,{0},{0}7,5\n", "name,step,loss,time_ms\nk,{0},0.{0},5\n"),
        *("name,time_ms,memory_mb\nk,5,10{0}\n", "name,tok_s,time_ms\nk,{0},5\n"),
        *(",name,time_ms\n{0},k,5\n", "timestamp,name,time_ms\n170000000{0},k,5\n"),
    ],
)
def test_repeats_may_differ_in_their_results(found, form):
    header, row = form.splitlines(keepends=True)
    text = header + "".join(map(row.format, (1, 2, 3)))
    assert [row["first_repeats"] for row in found(text, text)["rows"]] == [3]


@pytest.mark.parametrize(
    ("label", "time"),
    [
        *((label, 35) for label in ("Sum", "Overall", "Total time", "Subtotal", "**Total**")),
        *(("Average", 11.7), ("Mean", 11.67), ("Geo. mean", 10)),
    ],
)
def test_a_row_that_sums_up_the_others_is_left_out_with_a_note(found, label, time):
    text = f"name,time_ms\ngemm,10\nsum,5\nconv,20\n{label},{time}\n"
    result = found(text, text)
    assert list(speedups(result)) == ["gemm", "sum", "conv"]
    assert "left out" in result["notes"][0]


@pytest.mark.parametrize(
    ("form", "label"),
    [
        *(("name,time_ms\nforward,10\nbackward,20\n{},{}\n", x) for x in ("Total", "Overall")),
        ("forward: 10 ms\nbackward: 20 ms\n{}: {} ms\n", "total"),
    ],
)
def test_a_total_that_is_not_the_sum_is_no_case_but_is_checked(compare, found, form, label):
    texts = form.format(label, 40), form.format(label, 80)
    result = found(*texts)
    assert speedups(result) == {"forward": 1, "backward": 1}
    assert any("40.0 ms in A, 80.0 ms in B" in note for note in result["notes"])
    done = compare(*texts, flags=GATE)
    assert done.returncode == 1 and label in done.stderr
    assert compare(texts[0], texts[0].rpartition(label)[0], flags=GATE).returncode == 0


def test_a_sum_that_is_not_the_sum_is_a_case_with_a_note(found):
    result = found("name,old_ms,new_ms\nAdd,1,1\nMul,1,1\nSum,7,14\n")
    assert speedups(result)["Sum"] == 0.5 and "so it is a case" in result["notes"][0]


def test_a_total_is_no_side(found):
    for text in (
        "name,time_ms\nold,10\nnew,5\nTotal,20\n",
        "name,impl,time_ms\na,old,10\na,new,5\nTotal,both,20\n",
    ):
        assert list(speedups(found(text)).values()) == [2]


def test_a_second_table_with_other_columns_is_refused(compare):
    text = "name,M,N,time_ms\na,1,2,3\nb,2,2,3\n\nlayer,W,fwd_ms,\nc,5,6,\n"
    assert_refused(compare(text, text), "line 5", "another table starts here")


def test_summaries_of_groups_and_of_numbered_rows(found):
    rows = "".join(
        f"{net},stem,1,2\n{net},head,3,4\n{net},Sum,4,6\n{net},Mean,2,3\n" for net in "pq"
    )
    assert len(found(f"model,layer,old_ms,new_ms\n{rows}")["rows"]) == 4
    result = found("size,old_ms,new_ms\n8,1,2\n64,8,2\nAverage,4.5,2\n")
    assert (len(result["rows"]), crossings(result)) == (2, [(8, 64, "old")])


def test_a_kernel_may_be_called_sum_or_mean(compare, found):
    for rows in "add,1\nmul,1\nsum,7\n", "add,1\nmul,1\nsum,2\nconv,9\n", "add,1\nmean,1\n":
        text = f"name,time_ms\n{rows}"
        assert len(found(text, text)["rows"]) == rows.count("\n")
    by_chance = "name,time_ms\nadd,1\nmul,1\nmean,1\n"
    for last in "mean,9\n", "":
        assert compare(by_chance, by_chance.replace("mean,1\n", last), flags=GATE).returncode == 1


@pytest.mark.parametrize("failure", ["OOM", "failed", "n/a", ""])
def test_a_first_row_that_failed_is_no_header(compare, failure):
    form = "kernel,result\ntranspose,{}\nscan,200 ms\nsort,300 ms\n"
    done = compare(form.format("100 ms"), form.format(failure), flags=GATE)
    assert done.returncode == 1
    assert "transpose" in done.stderr


def test_what_may_be_a_rate_is_not_passed_over_for_one_phase(compare):
    text = "name,avg_speed,load_time_s\nchat,100,2\n"
    assert_refused(compare(text, text), "'avg_speed'", "--time")


def test_rows_of_unlike_memory_are_not_pooled(compare):
    texts = [f"name,time_ms,memory_mb\nk,1,1\nk,10,10\nk,{last},100\n" for last in (100, 300)]
    assert_refused(compare(*texts, flags=GATE), "line 3", "--size 'memory_mb'")
    assert compare(*texts, flags=[*GATE, "--size", "memory_mb"]).returncode == 1
