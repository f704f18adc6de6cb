"""Running a line of shell in this process, among stand-ins for the files that it reads."""

import argparse
import importlib
import io
import os
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import ExitStack, redirect_stderr, redirect_stdout
from pathlib import Path
from unittest import mock

import pytest

from seer.cli import main
from seer.cuda.gpus import GpuInfo
from tests.conftest import ROOT
from tests.docs.stand_ins import PRINTED, STAND_INS


def named_inputs(line):
    return set(re.findall(r"[\w./-]+", re.sub(r"(--out |--plot |results=|> )\S+", "", line)))


def make_inputs(line):
    for name in sorted(named_inputs(line) & set(STAND_INS)):
        if not Path(name).exists():
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            STAND_INS[name](Path(name))


def _without_redirection(line):
    return re.split(" >>? ", line)[0]


def _call(words):
    if words[0] == "seer":
        return main(words[1:])
    assert words[0] == "python", f"nothing here runs {words[0]}: add the command to WAYS"
    with mock.patch.object(sys, "argv", words[1:]):
        return importlib.import_module(Path(words[1]).stem).main() or 0


def _step(command, given):
    out, err = io.TextIOWrapper(io.BytesIO(), "utf-8"), io.StringIO()
    stdin = mock.patch.object(sys, "stdin", io.TextIOWrapper(io.BytesIO(given), "utf-8"))
    with stdin, redirect_stdout(out), redirect_stderr(err):
        try:
            status = _call(shlex.split(command))
        except SystemExit as end:
            status = end.code or 0
    out.flush()
    return subprocess.CompletedProcess(command, status, out.buffer.getvalue(), err.getvalue())


def run(line):
    """The outcome of a pipe's last command, or of the first that fails."""
    make_inputs(line)
    printed = b""
    for command in _without_redirection(line).split(" | "):
        if command in PRINTED:
            printed = PRINTED[command].read_bytes()
            continue
        done = _step(command, printed)
        if done.returncode:
            break
        printed = done.stdout
    return done


def parse(line):
    """Stop the command once it has accepted its arguments."""

    class Parsed(BaseException):
        pass

    def parse_args(*arguments, real=argparse.ArgumentParser.parse_args):
        real(*arguments)
        raise Parsed

    with mock.patch("argparse.ArgumentParser.parse_args", parse_args), pytest.raises(Parsed):
        pytest.fail(_step(_without_redirection(line), b"").stderr)


def plan_jobs(line):
    """A dry run of Snakemake in a checkout, on a machine with a card."""
    from snakemake.cli import args_to_api, parse_args

    def dry_run(words):
        parser, arguments = parse_args([*words, "--dry-run"])
        return 0 if args_to_api(arguments, parser) else 1

    make_inputs(line)
    for name in ("Snakefile", "workflow", "profiles", "notebooks"):
        (shutil.copy if name == "Snakefile" else shutil.copytree)(ROOT / name, name)
    card = GpuInfo(0, "NVIDIA H100", "", (9, 0), 1, 1, 1, {})
    with ExitStack() as stack:
        stack.enter_context(mock.patch.dict(os.environ, XDG_CACHE_HOME=str(Path.cwd())))
        stack.enter_context(mock.patch.object(sys, "path", list(sys.path)))
        stack.enter_context(mock.patch("seer.training.workflow_plan.visible_gpus", lambda: [card]))
        stack.enter_context(
            mock.patch("seer.analysis.monitoring.child.run", lambda words, _: dry_run(words[3:]))
        )
        program, *words = shlex.split(line)
        assert (main if program == "seer" else dry_run)(words) == 0
