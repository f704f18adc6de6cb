"""What a step asks of the card, in the order in which it asks."""

from collections.abc import Sequence
from typing import NamedTuple

from seer.operators.pieces import Piece


class Task(NamedTuple):
    piece: Piece
    layer: str
    backward: bool
    live_bytes: int = 0
    """Of the tensors that the step has made and still holds while the piece runs."""
    calls: int = 1
    measured_us: float | None = None
    """Of one call, from a recorded trace."""
    ran: str | None = None
    """The candidate that a log or a table names."""


class Traced(NamedTuple):
    tasks: Sequence[Task]
    held_bytes: int = 0
    """Weights and inputs."""
    operators: int = 0
    """All that the host calls, views included."""
    warnings: Sequence[str] = ()
