"""Run a model's two MLPs: which kernel variant cuDNN launches, and how long that takes.

The latency net's stored arrays have the prefix `timer`, and the variant classifier's `chooser`.
"""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from seer.core.errors import InputError
from seer.prediction import nets
from seer.prediction.catalog import Catalog
from seer.prediction.encoding import Arrays, Encoding
from seer.prediction.features import COLUMN
from seer.prediction.first_layers import FirstLayerEngines
from seer.prediction.geometry import FloatArray, LaunchGeometry, launch_geometry, normalized
from seer.prediction.variant_classifier import VariantClassifier
from seer.prediction.weights import Float32Array, PairLayers, Trunk, weights_of
from seer.prediction.workspace import SURELY_NONE, WorkspaceRules

_MIN_DISAGREEMENT = 0.01
_MAX_LOG_TIME, _MAX_LOG_BYTES = 60, 40
_FAR_OFF = math.log(4)
_MAX_RISK = 0.007
"""An algorithm is flagged above this expected squared log error from variants that are far off."""
_SPARSE_WAVES = 0.7
_LARGE_SPLIT_K, _SPLIT_K_RISK = 20, 0.2
"""Where so large a factor fills no wave, cuDNN takes a far smaller one about one time in ten."""
_MIN_SHARE_FOR_WORKSPACE = 0.02
"""The probability from which a variant's workspace counts towards an algorithm's upper bound."""


class SpreadSettings(NamedTuple):
    """How an algorithm's spreads follow from its variants. The fields are keys in `model.json`.

    The defaults serve a model that records none.
    """

    down_by_slower: float = 1
    """The share of a slower variant's distance from the mean that widens the interval downwards."""
    up_by_faster: float = 1
    split_k: float = 0
    """The log error that guessing a split-K factor adds."""
    sparse_split_k: float = 0
    """The same where the blocks fill no wave, so that the time depends on the factor."""


class EncodedProblems(NamedTuple):
    """Some problems, with the part of both nets' work that does not depend on the variant."""

    features: NDArray[np.float32]
    passes: NDArray[np.intp]
    classifier_outputs: FloatArray
    latency_trunk: Float32Array


class LatencyOutputs(NamedTuple):
    """The latency net's predictions for some (problem, variant) pairs."""

    log_time: FloatArray
    """The log of the time over the roofline time, averaged over the ensemble."""
    spread: FloatArray
    """The expected absolute error of `log_time`."""
    disagreement: FloatArray
    """The log of the mean absolute deviation between the ensemble's members."""
    outputs: FloatArray
    """Each member's raw outputs, in the columns that `nets` names."""
    geometry: LaunchGeometry

    def workspaces(self) -> tuple[FloatArray, FloatArray]:
        """Return the bytes of workspace if any are needed, and the logit that some are."""
        log_sizes = np.sort(nets.log_workspace(self.outputs, self.geometry.terms, np), axis=0)
        sizes = np.exp(np.minimum(log_sizes[len(log_sizes) // 2], _MAX_LOG_BYTES))
        return sizes, self.outputs[..., nets.NEEDS_WORKSPACE].sum(axis=0) / len(log_sizes)


class Mixture(NamedTuple):
    """The times of some (problem, algorithm) pairs, averaged over the variants they may run."""

    log_time: FloatArray
    spreads: FloatArray
    """The expected absolute error downwards, in the first row, and upwards, in the second."""
    variants: NDArray[np.intp]
    """Each pair's likeliest variant, to which `split_k` belongs too."""
    split_k: FloatArray
    may_be_far_off: NDArray[np.bool_]
    """Whether the pair may well run a variant that is several times slower or faster."""
    workspace_bytes: FloatArray
    """The most that any of the pair's probable engines needs."""


class RelativeTime(NamedTuple):
    """An algorithm's time as a factor on the roofline time, and its interval as factors on that."""

    ratio: float
    low: float
    high: float
    variant_index: int
    split_k: int
    may_be_far_off: bool
    workspace_bytes: float


def out_of_range() -> InputError:
    return InputError("the model is damaged: it predicts a number far out of range")


class KernelModel:
    """A GPU's catalog of variants, with the variant classifier and the latency net."""

    def __init__(
        self, metadata: Mapping[str, Any], arrays: Arrays, columns: Sequence[int], sm_count: int
    ) -> None:
        """Build the model from the `kernels` entry of `model.json`.

        Raises KeyError, IndexError, TypeError or ValueError if it is damaged.
        """
        self.catalog = Catalog(metadata["variants"], sm_count, metadata.get("dtypes", {}))
        self.classifier = VariantClassifier(
            weights_of("chooser", arrays), self.catalog, metadata["routes"]
        )
        self._first_layers = FirstLayerEngines(self.catalog, self.classifier.columns)
        self.intervals = {
            level: (float(low), float(high)) for level, (low, high) in metadata["intervals"].items()
        }
        """The ends of each level's 90% interval, as multiples of the spread. A key such as
        `algo 3D` has those for one number of dimensions."""
        self.workspace_rules = WorkspaceRules(
            metadata.get("workspaces", {}), metadata.get("workspace_margins", {}), self.catalog
        )
        self._doubt = float(metadata.get("workspace_doubt", 0.5))
        """The least chance that the trees mistake whether an algorithm needs a workspace.

        At a half they have no say in its time, as for a model whose intervals were fitted so.
        """
        if not 0 < self._doubt <= 0.5:
            raise ValueError("its workspace_doubt is invalid")
        self._settings = settings = SpreadSettings(**metadata.get("spreads", {}))
        if not all(0 <= value <= 1 for value in settings):
            raise ValueError("its spreads are invalid")
        self._if_slower = np.array([[settings.down_by_slower], [1]])
        self._if_faster = -np.array([[1], [settings.up_by_faster]])
        self._encoding = Encoding(arrays, columns)
        weights = weights_of("timer", arrays)
        self._trunk, self._pair_layers = Trunk(weights), PairLayers(weights)
        self._geometry_scales = weights["geometry_scales"].astype(float)
        self._disagreement_weight = weights["disagreement"].item()
        if weights["output"].shape[2] != nets.LATENCY_OUTPUTS:
            raise ValueError("its latency net has the wrong outputs")
        if weights["variants"].shape[1] != len(self.catalog):
            raise ValueError("its latency net does not fit its catalog")
        if not all(-1e3 < low <= 0 <= high < 1e3 for low, high in self.intervals.values()):
            raise ValueError("its intervals are invalid")

    @functools.cached_property
    def _algorithm_intervals(self) -> FloatArray:
        """The ends for algorithms in 1D, 2D and 3D, as columns."""
        overall = self.intervals["algo"]
        return np.array([self.intervals.get(f"algo {axes}D", overall) for axes in (1, 2, 3)]).T

    def encode(self, features: NDArray[np.float32]) -> EncodedProblems:
        """Run the variant classifier and the latency net's trunk, once per problem."""
        inputs = self._encoding.inputs(features)
        passes = features[:, COLUMN["pass"]].astype(np.intp)
        outputs = self.classifier.forward(inputs, passes)
        self._first_layers.shortlist(features, outputs)
        return EncodedProblems(features, passes, outputs, self._trunk(inputs))

    def latency(
        self,
        problems: EncodedProblems,
        rows: NDArray[np.intp],
        variants: NDArray[np.intp],
        split_k: FloatArray,
    ) -> LatencyOutputs:
        """Predict the time of `variants[i]` with `split_k[i]` on the problem in `rows[i]`."""
        geometry = launch_geometry(problems.features.take(rows, 0), self.catalog, variants, split_k)
        inputs = normalized(geometry, self._geometry_scales)
        outputs = self._pair_layers(problems.latency_trunk, rows, variants, inputs)
        log_times = nets.log_time(outputs, geometry.terms, np)
        if not np.abs(log_times).max(initial=0) < _MAX_LOG_TIME:
            raise out_of_range()
        per_member = 1 / len(outputs)
        log_time = log_times.sum(axis=0) * per_member
        deviation = np.abs(log_times - log_time).sum(axis=0) * per_member
        disagreement = np.log(deviation + _MIN_DISAGREEMENT)
        log_spread = outputs[..., nets.SPREAD].sum(axis=0) * per_member
        spread = np.exp(np.minimum(log_spread + self._disagreement_weight * disagreement, 0))
        return LatencyOutputs(log_time, spread, disagreement, outputs, geometry)

    def hidden_states(
        self,
        problems: EncodedProblems,
        rows: NDArray[np.intp],
        variants: NDArray[np.intp],
        geometry: LaunchGeometry,
    ) -> FloatArray:
        """Return each member's last hidden state for the pairs of a call of `latency`."""
        inputs = normalized(geometry, self._geometry_scales)
        return self._pair_layers(problems.latency_trunk, rows, variants, inputs, hidden_states=True)

    def mixture(
        self,
        problems: EncodedProblems,
        rows: NDArray[np.intp],
        algorithms: NDArray[np.intp],
        needs_workspace: FloatArray,
    ) -> Mixture:
        """Predict the time of `algorithms[i]` on the problem in `rows[i]`, over its variants.

        `needs_workspace[i]` is the trees' probability that it needs a workspace. The engines that
        agree with that are the more probable ones.
        """
        outputs = problems.classifier_outputs
        dtypes = problems.features[rows, COLUMN["precision"]].astype(np.intp)
        pairs, variants, odds, is_likely, starts = self.classifier.algorithm_variants(
            outputs, rows, algorithms, dtypes
        )
        split_k = self.classifier.split_k(outputs, rows[pairs], variants)
        latency = self.latency(problems, rows[pairs], variants, split_k)
        (log_times, spreads), (sizes, logits) = latency[:2], latency.workspaces()

        def averaged(values: FloatArray, weights: FloatArray) -> FloatArray:
            return np.add.reduceat(weights * values, starts, -1) / np.add.reduceat(weights, starts)

        needs = np.minimum(np.maximum(needs_workspace, self._doubt), 1 - self._doubt)
        is_engine = self.catalog.is_engine[variants]
        odds = odds * (1 + is_engine * (2 * needs[pairs] - 1) * np.tanh(logits / 2))
        # Missing a fast variant causes the larger relative error, so fast ones weigh more.
        mean = averaged(log_times, odds * is_likely * np.exp(-log_times))
        errors = log_times - mean[pairs]
        is_sparse, settings = latency.geometry.waves < _SPARSE_WAVES, self._settings
        by_split_k = np.where(is_sparse, settings.sparse_split_k, settings.split_k)
        by_split_k = by_split_k * self.catalog.can_split[variants]
        by_side = np.maximum(errors * self._if_slower, errors * self._if_faster)
        spreads = averaged(np.hypot(np.hypot(spreads, by_split_k), by_side), odds * is_likely)
        risks = errors * errors * (np.abs(errors) > _FAR_OFF)
        risk = averaged(risks + _SPLIT_K_RISK * (is_sparse & (split_k > _LARGE_SPLIT_K)), odds)
        is_probable = odds > _MIN_SHARE_FOR_WORKSPACE * np.add.reduceat(odds, starts)[pairs]
        sizes = sizes * (is_probable & is_engine & (logits > SURELY_NONE))
        likeliest = np.lexsort((-odds, pairs))[starts]
        return Mixture(
            *(mean, np.minimum(spreads, 1), variants[likeliest], split_k[likeliest]),
            *(risk > _MAX_RISK, np.maximum.reduceat(sizes, starts)),
        )

    def algorithm_times(
        self,
        features: NDArray[np.float32],
        rows: Sequence[int],
        algorithms: Sequence[int],
        needs_workspace: Sequence[float],
    ) -> list[RelativeTime]:
        """Return the time and 90% interval of `algorithms[i]` on `features[rows[i]]`."""
        indices = np.array(rows)
        mixture = self.mixture(
            self.encode(features), indices, np.array(algorithms), np.array(needs_workspace)
        )
        axes = features[indices, COLUMN["axes"]].astype(np.intp)
        ends = np.exp(self._algorithm_intervals[:, axes - 1] * mixture.spreads)
        columns = (np.exp(mixture.log_time), *ends, mixture.variants, mixture.split_k.astype(int))
        return list(map(RelativeTime, *(column.tolist() for column in (*columns, *mixture[4:]))))
