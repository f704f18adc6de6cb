"""The machine code that is kept on disk."""

import subprocess
import sys

import pytest

from seer.cuda import nvrtc


@pytest.fixture
def compiled(monkeypatch, tmp_path):
    """The sources that have been compiled."""
    sources = []
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(nvrtc, "_version", lambda major: (major, 0))
    monkeypatch.setattr(nvrtc, "compile_cubin", lambda text, *_: sources.append(text) or b"code")
    return sources


def test_a_source_is_compiled_once_for_each_architecture_and_nvrtc(compiled):
    keys = [("a", (9, 0), 13), ("b", (9, 0), 13), ("a", (8, 0), 13), ("a", (9, 0), 12)]
    assert {nvrtc.cached_cubin(*key) for key in keys * 2} == {b"code"}
    assert compiled == ["a", "b", "a", "a"]


def test_a_damaged_file_is_replaced_and_an_unusable_folder_is_done_without(
    compiled, tmp_path, monkeypatch
):
    nvrtc.cached_cubin("a", (9, 0), 13)
    (path,) = (tmp_path / "seer/kernels").iterdir()
    path.write_bytes(path.read_bytes()[:-1])
    assert [nvrtc.cached_cubin("a", (9, 0), 13) for _ in range(2)] == [b"code"] * 2
    assert len(compiled) == 2
    monkeypatch.setenv("XDG_CACHE_HOME", str(path))
    assert nvrtc.cached_cubin("a", (9, 0), 13) == b"code"


def test_a_thread_that_outlives_the_main_one_gets_its_kernels():
    code = """
import threading
from seer.cuda import nvrtc

def train():
    threading.main_thread().join()
    print(nvrtc.load("code", 0, (9, 0), 13))

nvrtc.cached_cubin, nvrtc.Module = lambda source, *_: source, str
threading.Thread(target=train).start()
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=60)
    assert (done.stdout, done.stderr) == ("code\n", "")
