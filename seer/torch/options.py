"""Check the arguments of `optimize`, and hold them in a form that a saved model can carry."""

import os
from pathlib import Path
from typing import NamedTuple

from seer.core.errors import InputError, quoted
from seer.prediction.ranking import workspace_limit

PathOption = str | os.PathLike[str] | bool | None
"""A path, False for no file, or None or True for the default one."""

MAX_MEASURE = 100
_NO_LIMIT = 1 << 60


class OptimizeOptions(NamedTuple):
    """The checked arguments of `optimize` and `enable`.

    Models saved with `torch.save` store these by name, so never rename or remove a field, and give
    a new one a default.
    """

    measure: int | None = None
    dynamic: bool = False
    workspace: int | None = None
    picks: str | bool = True
    predictor: str | bool = True
    replay: bool = True
    layouts: bool = True
    rewrites: bool = True


def _checked_path(name: str, path: PathOption) -> str | bool:
    if path is None or isinstance(path, bool):
        return path is not False
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise InputError(f"{name} must be a path, None or False, not {quoted(path)}")
    return str(Path(path).expanduser().absolute())


def checked_options(
    measure: int | None,
    dynamic: bool,
    workspace: int | str | None,
    picks: PathOption,
    predictor: PathOption,
    replay: bool = True,
    layouts: bool = True,
    rewrites: bool = True,
) -> OptimizeOptions:
    """Return the options, or raise InputError for the first argument that is wrong."""
    if isinstance(measure, bool) or measure not in (None, *range(MAX_MEASURE + 1)):
        raise InputError(
            f"measure must be None or a number of engines from 0 to {MAX_MEASURE}, such as 3, "
            f"not {quoted(measure)}"
        )
    switches = {"dynamic": dynamic, "replay": replay, "layouts": layouts, "rewrites": rewrites}
    for name, value in switches.items():
        if value not in (0, 1):
            raise InputError(f"{name} must be True or False, not {quoted(value)}")
    limit = workspace_limit(workspace)
    return OptimizeOptions(
        None if measure is None else int(measure),
        bool(dynamic),
        None if limit is None or limit >= _NO_LIMIT else int(limit),
        _checked_path("picks", picks),
        _checked_path("predictor", predictor),
        bool(replay),
        bool(layouts),
        bool(rewrites),
    )
