import json
import subprocess
import sys
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from seer import Conv, InputError
from seer.plans.pick_file import PickFile, PickKey, SavedPick, default_path
from tests.conftest import ROOT

PICK = SavedPick("eng62_k2=5_k13=1", 12.5, 30.0, 17.5, 1024, False)
WRITER = """
import sys
from pathlib import Path
from tests.plans.test_picks import PICK, PickFile, key
file = PickFile(Path(sys.argv[1]))
for n in range(int(sys.argv[2]), int(sys.argv[3])):
    file.add(key(n), PICK)
"""


def key(n=1):
    conv = Conv(n=n, c=8, h=9, w=9, k=8, r=3, s=3, stride=(2, 1), dtype="fp16")
    return PickKey("H100", "9.19.0", conv, False, None)


@pytest.fixture
def path(tmp_path):
    PickFile(tmp_path / "picks.jsonl").add(key(), PICK)
    return tmp_path / "picks.jsonl"


def writer(path, first, end):
    return subprocess.Popen([sys.executable, "-c", WRITER, path, str(first), str(end)], cwd=ROOT)


def test_a_reader_sees_what_others_add_and_the_later_pick_holds(path):
    reader, other = PickFile(path), SavedPick("pytorch", 3.0, 3.0, 0, None, False)
    assert (reader.get(key()), reader.get(key(2))) == (PICK, None)
    PickFile(path).add(key(2), PICK)
    PickFile(path).add(key(), other)
    assert (reader.get(key(2)), reader.get(key())) == (PICK, other)


def test_processes_share_a_file(tmp_path):
    path = tmp_path / "new" / "picks.jsonl"
    writers = [writer(path, 1 + 50 * i, 51 + 50 * i) for i in range(4)]
    assert [process.wait() for process in writers] == [0] * 4
    batches = [json.loads(line)["n"] for line in path.read_text().splitlines()]
    assert sorted(batches) == list(range(1, 201))


def test_a_killed_writer_leaves_a_sound_file_and_no_lock(path):
    process = writer(path, 2, 10**6)
    while path.stat().st_size < 20_000 and process.poll() is None:
        time.sleep(0.01)
    process.kill()
    process.wait()
    PickFile(path).add(key(10**6), PICK)
    assert all(PickFile(path).get(key(n)) == PICK for n in (1, 2, 20, 10**6))


def test_a_line_cut_anywhere_is_passed_over_and_then_replaced(path):
    line = path.read_bytes()
    for length in range(1, len(line) - 1):
        path.write_bytes(line + line[:length])
        PickFile(path).add(key(2), PICK)
        assert [json.loads(text)["n"] for text in path.read_text().splitlines()] == [1, 2]


@pytest.mark.parametrize(
    "edit",
    [
        lambda line: line.rstrip(),
        lambda line: b"\xef\xbb\xbf" + line.replace(b"\n", b"\r\n\r\n"),
        lambda line: line + line,
        lambda line: line.replace(b"}", b', "note": "mine"}'),
        lambda line: line.replace(b'"fp16"', b'"Half"').replace(b"eng62", b"ENG62"),
    ],
)
def test_a_file_that_a_person_edited_loses_nothing(path, edit):
    reader = PickFile(path)
    path.write_bytes(edited := edit(path.read_bytes()))
    reader.add(key(2), PICK)
    assert [PickFile(path).get(key(n)) for n in (1, 2)] == [PICK, PICK]
    assert path.read_bytes().startswith(edited)


def test_a_released_line_is_written_again_byte_for_byte(tmp_path):
    released = ROOT / "tests/fixtures/formats/picks-1.jsonl"
    copy = PickFile(tmp_path / "picks.jsonl")
    for stored_key, pick in PickFile(released)._entries.items():
        copy.add(stored_key, pick)
    assert copy.path.read_bytes().splitlines()[:2] == released.read_bytes().splitlines()[:2]


def test_a_deleted_file_is_begun_anew(path):
    file = PickFile(path)
    path.unlink()
    file.add(key(2), PICK)
    assert [PickFile(path).get(key(n)) for n in (1, 2)] == [None, PICK]


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ('"seer_picks": 1', '"seer_picks": 3', "format 3, and this seer reads up to 2"),
        ('"seer_picks": 1', '"seer": 1', "no format version"),
        ('"gpu": "H100", ', "", "gpu"),
        ("12.5", "NaN", "time_us"),
        ("12.5", "-1", "time_us"),
        ("1024", "true", "workspace_bytes"),
        (', "compiled": false', "", "compiled"),
        ('"groups": 1, ', "", "groups is missing"),
        ('"n": 1', '"n": 0', "n must be at least 1"),
        ("eng62", "FFT", "not an engine's name"),
        ("}", "", "one line of JSON"),
        ("H100", "H" * 70_000, "over 65536 bytes"),
    ],
)
def test_damage_is_named_and_never_written_over(path, old, new, words):
    file, line = PickFile(path), path.read_text()
    path.write_text(damaged := line + line.replace(old, new))
    for action in (lambda: PickFile(path), lambda: file.add(key(2), PICK)):
        with pytest.raises(InputError, match=f"picks.jsonl, line 2: .*{words}"):
            action()
    assert path.read_text() == damaged


@pytest.mark.parametrize("ending", [b"\r", b" ", b","])
def test_picks_without_line_feeds_are_not_taken_for_a_cut_line(path, ending):
    file = PickFile(path)
    path.write_bytes(joined := (path.read_bytes().rstrip() + ending) * 2)
    with pytest.raises(InputError, match=r"line 1: .*one line of JSON"):
        file.add(key(2), PICK)
    assert path.read_bytes() == joined


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=2), inner),
    max_leaves=3,
)


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.data(), VALUES)
def test_any_value_is_read_or_refused(tmp_path_factory, data, value):
    path = tmp_path_factory.mktemp("any") / "picks.jsonl"
    PickFile(path).add(key(), PICK)
    row = json.loads(path.read_text())
    path.write_text(json.dumps({**row, data.draw(st.sampled_from(list(row))): value}) + "\n")
    try:
        assert len(PickFile(path)._entries) == 1
    except InputError as error:
        assert "line 1" in str(error)


def test_the_default_path(monkeypatch, tmp_path):
    monkeypatch.delenv("SEER_PICKS", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert default_path() == tmp_path / "seer" / "picks.jsonl"
    monkeypatch.setenv("SEER_PICKS", "team.jsonl")
    assert default_path().name == "team.jsonl"
