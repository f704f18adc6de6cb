"""The variant classifier: an MLP that predicts, from a problem alone, how each variant fares.

For every variant of the problem's pass it outputs whether cuDNN supports it, how likely it is to
be among the fastest, and cuDNN's split-K factor. For every legacy algorithm it outputs which
variant cuDNN dispatches it to. Its stored arrays have the prefix `chooser`.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from seer.core.problem import PASSES
from seer.prediction.catalog import Catalog
from seer.prediction.geometry import FloatArray
from seer.prediction.nets import Weights
from seer.prediction.weights import OutputLayer, Trunk

_MAX_VARIANTS_PER_ALGORITHM, _MAX_LIKELY_VARIANTS = 12, 8
_UNSEEN_DTYPE_PENALTY = 1e3
"""Subtracted from the logit of an engine that was never seen to run the problem's dtype."""
_MIN_ODDS, _LIKELY_ODDS = 0.0002, 0.002
"""The least odds against the likeliest variant at which another is possible, and is likely."""


class OutputColumns:
    """The layout of the classifier's output. Each pass has its own output layer, all one width."""

    def __init__(self, catalog: Catalog, algo_variants: Sequence[Sequence[int]]) -> None:
        """Lay out the columns. `algo_variants` lists the variants that each algorithm can run."""
        self.supported = slice(0, catalog.width)
        """A logit for each variant of the pass: whether cuDNN supports it."""
        self.fastest = slice(catalog.width, 2 * catalog.width)
        """Softmax logits over the variants of the pass: which is the fastest."""
        splittable = catalog.by_pass(catalog.can_split).cumsum(axis=1)
        self.split_k = self.fastest.stop + splittable[catalog.passes, catalog.positions] - 1
        """For each variant with split-K, the column of the log of cuDNN's split-K factor."""
        ends = [self.fastest.stop + int(splittable.max())] * len(PASSES)
        shape = (len(algo_variants), max(map(len, algo_variants)))
        self.algo_variants = np.zeros(shape, dtype=np.intp)
        """A row of catalog indices for each algorithm."""
        self.algo_logits = np.zeros(shape, dtype=np.intp)
        """The column of each of those variants' softmax logit."""
        self.algo_mask = np.full(shape, -1e4)
        """Added to the logits, to mask the padding in the row of an algorithm with few variants."""
        for algorithm, variants in enumerate(algo_variants):
            pass_, count = catalog.passes[variants[0]], len(variants)
            self.algo_variants[algorithm, :count] = variants
            self.algo_logits[algorithm, :count] = range(ends[pass_], ends[pass_] + count)
            self.algo_mask[algorithm, :count] = 0
            ends[pass_] += count
        self.width = max(ends)


class AlgorithmVariants(NamedTuple):
    """The possible variants of some (problem, algorithm) pairs, by pair and likeliest first."""

    pairs: NDArray[np.intp]
    """The index of the pair that each variant belongs to."""
    variants: NDArray[np.intp]
    odds: FloatArray
    """The probability, as a fraction of that of the pair's first variant."""
    is_likely: NDArray[np.bool_]
    starts: NDArray[np.intp]
    """The index of each pair's first variant."""


class VariantClassifier:
    """Runs the classifier, and decodes its outputs."""

    def __init__(
        self, weights: Weights, catalog: Catalog, algo_variants: Sequence[Sequence[int]]
    ) -> None:
        self._trunk = Trunk(weights)
        self._outputs = list(map(OutputLayer, weights["output"], weights["output_bias"]))
        self._catalog = catalog
        self.columns = OutputColumns(catalog, algo_variants)
        if weights["output"].shape[::2] != (len(PASSES), self.columns.width):
            raise ValueError("its variant classifier does not fit its catalog")

    def forward(self, inputs: FloatArray, passes: NDArray[np.intp]) -> FloatArray:
        """Return a row of outputs for each encoded problem, from the output layer of its pass."""
        hidden = self._trunk(inputs)
        outputs = np.empty((len(inputs), self.columns.width))
        for pass_ in (distinct := set(passes.tolist())):
            rows = passes == pass_ if len(distinct) > 1 else slice(None)
            outputs[rows] = self._outputs[pass_](hidden[rows])
        return outputs

    def split_k(
        self, outputs: FloatArray, rows: NDArray[np.intp], variants: NDArray[np.intp]
    ) -> FloatArray:
        """Predict cuDNN's split-K factor, which is 1 for a variant without split-K."""
        low, high = np.log(self._catalog.split_k_ranges[variants].T)
        log_split_k = outputs[rows, self.columns.split_k[variants]]
        return np.exp(np.minimum(np.maximum(log_split_k, low), high)).round()  # type: ignore[no-any-return]

    def algorithm_variants(
        self,
        outputs: FloatArray,
        rows: NDArray[np.intp],
        algorithms: NDArray[np.intp],
        dtypes: NDArray[np.intp],
    ) -> AlgorithmVariants:
        """Predict which variants `algorithms[i]` may dispatch to on the problem in `rows[i]`.

        `dtypes` holds each problem's index in `DTYPES`.
        """
        columns = self.columns
        logits = outputs[rows[:, None], columns.algo_logits[algorithms]]
        logits = logits + columns.algo_mask[algorithms]
        ran_dtype = self._catalog.runs_dtype[columns.algo_variants[algorithms], dtypes[:, None]]
        logits = np.where(ran_dtype, logits, logits - _UNSEEN_DTYPE_PENALTY)
        order = np.argsort(-logits, axis=1)[:, :_MAX_VARIANTS_PER_ALGORITHM]
        top_logits = logits[np.arange(len(rows))[:, None], order]
        odds = np.exp(top_logits - top_logits[:, :1])
        variants = columns.algo_variants[algorithms[:, None], order]
        is_likely = (odds >= _LIKELY_ODDS) & (np.arange(odds.shape[1]) < _MAX_LIKELY_VARIANTS)
        # An unlikely variant matters only if it is far slower or faster, as another engine can be.
        engines = self._catalog.engine_ids[variants]
        is_new = (engines[:, :, None] == engines[:, None]).argmax(axis=2) == np.arange(
            odds.shape[1]
        )
        pairs, ranks = kept = (is_likely | is_new & (odds >= _MIN_ODDS)).nonzero()
        return AlgorithmVariants(
            pairs, variants[kept], odds[kept], is_likely[kept], (ranks == 0).nonzero()[0]
        )
