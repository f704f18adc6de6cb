"""The result of querying cuDNN about a problem without running it."""

from typing import NamedTuple

from seer.core.problem import Conv


class HeuristicResult(NamedTuple):
    """The algorithms and engines that cuDNN supports and prefers for one problem."""

    conv: Conv
    workspaces: dict[int, int]
    """The workspace size in bytes of each supported legacy algorithm, by the algorithm's number."""
    listed: list[str]
    """The heuristic's first few engine configs, followed by the first one of each other engine."""
    runs: list[str] | None
    """The engine variants that support the problem, or None if that was not queried."""
    listed_workspaces: list[int] | None = None
    """In a survey without a GPU, the workspace size in bytes of each listed config."""
