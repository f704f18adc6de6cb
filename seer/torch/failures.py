"""Turn an exception in seer's own part of a forward or backward pass into a warning.

The caller falls back to PyTorch after its `except` block has ended. If the input was at fault,
PyTorch then raises its own error, with nothing of seer's chained to it.
"""

import signal
import traceback
import warnings


class SeerWarning(UserWarning):
    """A warning from `seer.torch`. It is raised only if the user has made warnings errors."""


def warn(message: str) -> None:
    warnings.warn(f"seer: {message}", SeerWarning, stacklevel=1)


class Warner:
    """A function that warns only of the first message on each topic."""

    def __init__(self) -> None:
        self._topics: set[str] = set()

    def __call__(self, topic: str, message: str) -> None:
        if topic not in self._topics:
            self._topics.add(topic)
            warn(message)


def _is_from_a_signal_handler(error: Exception) -> bool:
    """Return whether a signal handler raised the error, as that of a time limit can in any code."""
    handlers = [signal.getsignal(number) for number in signal.valid_signals()]
    functions = [getattr(handler, "func", handler) for handler in handlers if callable(handler)]
    codes = {getattr(item, "__code__", None) for item in functions}
    codes |= {getattr(type(item).__call__, "__code__", None) for item in functions}
    return any(frame.f_code in codes for frame, _ in traceback.walk_tb(error.__traceback__))


def report(error: Exception) -> str:
    """Warn of a failure, and return a reason for the summary. Re-raise an error of the user's."""
    if isinstance(error, SeerWarning) or _is_from_a_signal_handler(error):
        raise error
    cause = traceback.format_exception_only(error)[0].strip().partition("\n")[0]
    warn(f"PyTorch runs the calls on which seer failed with {cause}")
    return f"seer failed with {cause}"
