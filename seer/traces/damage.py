"""The limits on a trace, and how readers say that a part of one is lost."""

from seer.errors import InputError

MAX_LINE = 1 << 22
"""The most characters in a line or a JSON event. A row of all of ncu's metrics is well below."""
MAX_DEPTH = 100
"""The most levels of JSON arrays and objects in an event."""


class Damaged(InputError):
    """The file is cut off or damaged. It is raised after the last whole row or event.

    The message names the file and the place, so it can serve as a warning.
    """
