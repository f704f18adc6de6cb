"""The whole of `seer operators measure`."""

import multiprocessing
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from seer.errors import require
from seer.gpu import cards
from seer.measure.locks import card_lock_path, locked
from seer.operators.cases import Case
from seer.operators.crew import SUFFIX, Crew, preload
from seer.version import __version__


def _card() -> cards.Card:
    return cards.find_card(0)


def measure_cases(
    cases: Sequence[Case], folder: Path, processes: int, budget_s: float, say: Callable[[str], None]
) -> None:
    """Each case gets a file in the folder. One that has a file there already is not run again."""
    deadline = time.monotonic() + budget_s
    waiting = [case for case in cases if not (folder / f"{case.name}{SUFFIX}").exists()]
    # A process that has opened the driver cannot fork workers.
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        found = pool.submit(_card)
        require("torch", "torch")
        preload(waiting)
        card = found.result()
    folder.mkdir(parents=True, exist_ok=True)
    about = {**cards.described(card), "profiler": "pytorch", "seer_version": __version__}
    crew = Crew(folder, about, processes, say)
    with locked(card_lock_path(card), lambda: say("waiting for another seer to leave the card")):
        crew.run([case for case in waiting if card.has(case.dtype)], deadline)
    done = sum((folder / f"{case.name}{SUFFIX}").exists() for case in cases)
    say(
        f"{folder}: {done} of {len(cases)} cases; the card warmed up for "
        f"{crew.seconds['together']:.0f} s and timed for {crew.seconds['alone']:.0f} s"
    )
