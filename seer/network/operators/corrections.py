"""The factors by which a calibration corrects the operators' times on one GPU, by kind."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from seer.network.operators.kinds import scored_kind
from seer.prediction.encoding import Arrays
from seer.prediction.geometry import FloatArray

FILE = "corrections.npz"
OTHER_KINDS = "any"
"""The key of the factors for all kinds that were not measured."""


class Corrections:
    """For each kind of operator, a factor on the launch and a factor on the rest of the time."""

    def __init__(self, metadata: Mapping[str, Any], _arrays: Arrays) -> None:
        self.base_gpu = str(metadata["base_gpu"])
        """The GPU whose operator model gave the times that are corrected."""
        self.errors = {kind: abs(float(error)) for kind, error in metadata["errors"].items()}
        self._factors = {kind: (float(a), float(b)) for kind, (a, b) in metadata["factors"].items()}
        self._others = self._factors[OTHER_KINDS]
        numbers = [*np.ravel(list(self._factors.values())), *(1 + x for x in self.errors.values())]
        if not all(1e-4 < number < 1e4 for number in numbers):
            raise ValueError("its factors are not positive numbers")

    def times_us(
        self, names: Sequence[str], times_us: FloatArray, launch_us: FloatArray
    ) -> FloatArray:
        factors = np.array([self._factors.get(scored_kind(name), self._others) for name in names])
        return factors[:, 0] * launch_us + factors[:, 1] * (times_us - launch_us)  # type: ignore[no-any-return]
