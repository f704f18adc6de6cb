"""The lines of a log, without what a terminal or an editor added."""

import re
from collections.abc import Callable, Iterator
from typing import IO

from seer.errors import InputError
from seer.traces.damage import MAX_LINE

Warn = Callable[[str], None]

_ESCAPES = re.compile(r"\x1b\[[\d;]*[A-Za-z]|[\ufeff\u200b\x1a\0]")


def clean_lines(text: IO[str], name: str) -> Iterator[str]:
    """Each with its line end, if it has one."""
    for number, line in enumerate(iter(lambda: text.readline(MAX_LINE + 1), ""), 1):
        if len(line) > MAX_LINE:
            raise InputError(f"{name}, line {number}: over {MAX_LINE:,} characters long")
        yield _ESCAPES.sub("", line).replace("\xa0", " ")
