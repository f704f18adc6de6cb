"""Tell the variant classifier where cuDNN's first-layer engine runs.

The classifier is unsure of that, since the engine serves so few problems, and since the usual RGB
stems all belong to held-out networks. The ranges here are those in which cuDNN most often lists it
first, and `benchmarks/rare_engines.py` checks them. The latency net says whether it is the fastest.
"""

from math import inf

import numpy as np
from numpy.typing import NDArray

from seer.prediction.catalog import Catalog
from seer.prediction.features import COLUMN
from seer.prediction.geometry import FloatArray
from seer.prediction.regions import Ranges, Region
from seer.prediction.variant_classifier import OutputColumns

_KERNEL = "_image_first_layer_"
_MAX_CHANNELS, _SURE_LOGIT = 4, 10


def _stem(side: int, k: int, c: int, positions: int) -> Ranges:
    """Return the box of fp16 stems with a square filter, from `c` channels and `positions` up."""
    equal = {"precision": 2, "axes": 2, "groups": 1, "dilation": 1, "stride_h": 2, "stride_w": 2}
    equal |= {"square_filter": side, "k": k}
    ranges = {"c": (c, _MAX_CHANNELS), "positions": (positions, inf)}
    return {name: (value, value) for name, value in equal.items()} | ranges


_STEMS = {
    "fwd": Region(
        [_stem(7, k, 3, 1 << 16) for k in (32, 64)]
        + [{**_stem(7, k, 1, 1 << 18), "channels_last": (1, 1)} for k in (32, 64)]
    ),
    "wgrad": Region([_stem(3, 64, 2, 1 << 12), _stem(7, 64, 2, 1 << 18), _stem(7, 64, 4, 1 << 16)]),
}


class FirstLayerEngines:
    """A model's variants of that engine, if it has measured any."""

    def __init__(self, catalog: Catalog, columns: OutputColumns) -> None:
        self._columns = columns
        self._variants = [
            (catalog.passes[i], catalog.positions[i], _STEMS[variant.pass_])
            for i, variant in enumerate(catalog.variants)
            if _KERNEL in variant.kernel and catalog.is_engine[i] and variant.pass_ in _STEMS
        ]

    def shortlist(self, features: NDArray[np.float32], outputs: FloatArray) -> None:
        """Mark them in the classifier's outputs as supported and promising, on the stems."""
        for row in np.flatnonzero(features[:, COLUMN["c"]] <= _MAX_CHANNELS).tolist():
            values = features[row].tolist()
            for pass_, position, stems in self._variants:
                if values[COLUMN["pass"]] == pass_ and stems.contains(values):
                    promise = outputs[row, self._columns.fastest]
                    promise[position] = promise.max()
                    outputs[row, self._columns.supported][position] = _SURE_LOGIT
