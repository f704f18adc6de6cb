"""Finding the convolutions in a network, a trace or a log."""

from seer.sources.finding import shapes

__all__ = ["shapes"]
