"""Warm-start a model for another GPU or cuDNN version from a trained one, the *base*."""

from collections.abc import Mapping, Sequence
from itertools import compress
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from seer.core.candidates import LEVELS, engine_of, level_of
from seer.core.errors import InputError
from seer.core.kernel_names import family_of, plain_name
from seer.core.problem import DTYPES, PASSES
from seer.prediction.algorithms import AlgorithmTrees
from seer.prediction.catalog import Catalog, Variant
from seer.prediction.features import NAMES
from seer.prediction.forest import FOREST_ARRAYS
from seer.prediction.model import Model, StoredModel
from seer.prediction.variant_classifier import OutputColumns
from seer.prediction.weights import arrays_of
from seer.training import optimizer
from seer.training.classifier_targets import PassAlgorithm
from seer.training.regions import around_wrong, joined_ranges, new_wrong_results

_SAME_KERNELS = optimizer.OptimizerConfig(learning_rate=0.0007, weight_decay=0)
_OTHER_KERNELS = optimizer.OptimizerConfig(learning_rate=0.005, weight_decay=0)
"""Fine-tuning takes a low learning rate where the kernels are the base's, and else a higher one."""
_SAME_KERNELS_CLASSIFIER = optimizer.OptimizerConfig(learning_rate=0.00005, weight_decay=0)
"""With the same kernels, a few minutes' rows teach the classifier less than they make it forget."""
_MIN_KNOWN_SHARE = 0.8
"""Another cuDNN counts as having the base's kernels if this fraction of its calls launch them.

The base's own version gives 0.92.
"""


def _similarity(new: Variant, old: Variant) -> tuple[object, ...]:
    """Return a sort key for how much a base's variant resembles a new one.

    Engines are renumbered in each cuDNN version, so the kernel says more than the name.
    """
    return (
        new.pass_ == old.pass_,
        bool(new.kernel) and new.kernel == old.kernel,
        new.tensor_core == old.tensor_core,
        family_of(new.kernel) == family_of(old.kernel),
        tuple(new.tile) == tuple(old.tile),
        level_of(new.name) == level_of(old.name),
        engine_of(new.name) == engine_of(old.name),
        -len(set(new.name.split("_")) ^ set(old.name.split("_"))),
        old.measurements,
    )


class BaseModel:
    """A trained model, and what a new model for another GPU or cuDNN can take from it."""

    def __init__(
        self, stored: StoredModel, target: Mapping[str, Any], launched: pd.DataFrame | None = None
    ) -> None:
        """Compare the base with the `target`, the provenance of the new measurements.

        `launched` has the new rows with `variant` and `kernel`, which show whether another cuDNN
        version has kept the base's engines.
        """
        self.metadata, self.arrays = stored
        self.model = model = Model(*stored)
        if "transfer" in self.metadata or tuple(self.metadata["features"]) != NAMES:
            raise InputError("that model cannot be a base: take one that `seer train` has made")
        self._kernel_model = model.kernel_model
        self._sm_count = int(target["sm_count"])
        self._same_cudnn = self.metadata["cudnn_version"] == target["cudnn_version"]
        self.same_kernels: bool = self.metadata["capability"] == target["capability"] and (
            self._same_cudnn
            or (launched is not None and self._known_share(launched) >= _MIN_KNOWN_SHARE)
        )
        """Whether the engines' names, support and workspaces on the new GPU are the base's."""
        self.algorithms: list[PassAlgorithm] = [
            (algorithm["pass_"], algorithm["candidate"])
            for algorithm in self.metadata["algorithms"]["heads"]
        ]
        self._config = _SAME_KERNELS if self.same_kernels else _OTHER_KERNELS

    def _known_share(self, rows: pd.DataFrame) -> float:
        """Return the fraction of engine calls that ran a kernel of the family the base expects."""
        calls = rows[(rows["level"] == "engine") & rows["kernel"].notna()]
        counts = calls.groupby(["cudnn_pass", "variant", "kernel"]).size()
        known = {
            (v.pass_, v.name, family_of(v.kernel)) for v in self._kernel_model.catalog.variants
        }
        hits = [
            (pass_, name, family_of(plain_name(kernel))) in known
            for pass_, name, kernel in counts.index
        ]
        return float(counts[hits].sum() / max(counts.sum(), 1))

    @property
    def inherited_variants(self) -> list[Variant]:
        """The base's variants that the new GPU has too, whether or not they were measured on it."""
        return self._kernel_model.catalog.variants if self.same_kernels else []

    def variants(self, measured: Sequence[Variant]) -> list[Variant]:
        """Merge the newly measured variants with the inherited ones, into the new catalog."""
        merged = {(variant.pass_, variant.name): variant for variant in measured}
        for old in self.inherited_variants:
            new = merged.get((old.pass_, old.name), old._replace(measurements=0))
            merged[old.pass_, old.name] = old._replace(
                slots=max(1, round(old.slots * self._sm_count / self.model.peak_rates.sm_count)),
                splits=(min(old.splits[0], new.splits[0]), max(old.splits[1], new.splits[1])),
                measurements=old.measurements + new.measurements,
            )
        return sorted(
            merged.values(), key=lambda variant: (PASSES.index(variant.pass_), variant.name)
        )

    def algo_variants(self, catalog: Catalog) -> dict[PassAlgorithm, set[int]]:
        """Return the inherited variants of each algorithm, as indices into the new catalog."""
        indices = [
            catalog.index[variant.pass_, variant.name] for variant in self.inherited_variants
        ]
        stored = zip(self.algorithms, self.metadata["kernels"]["routes"], strict=True)
        return {
            algorithm: {indices[i] for i in variants}
            for algorithm, variants in stored
            if self.inherited_variants
        }

    def dtypes(self, measured: Mapping[str, list[str]]) -> dict[str, list[str]]:
        """Return the dtypes that each engine ran on the new GPU or, if inherited, on the base's."""
        merged = {name: set(dtypes) for name, dtypes in measured.items()}
        for variant, runs in zip(
            self.inherited_variants, self._kernel_model.catalog.runs_dtype, strict=False
        ):
            name = f"{variant.pass_} {engine_of(variant.name)}"
            merged.setdefault(name, set()).update(compress(DTYPES, runs))
        return {name: sorted(dtypes) for name, dtypes in merged.items()}

    @property
    def encoding(self) -> dict[str, NDArray[Any]]:
        return {name: array for name, array in self.arrays.items() if name.startswith("net_")}

    def algorithm_trees(
        self, rows: pd.DataFrame, features: NDArray[np.float32]
    ) -> tuple[list[AlgorithmTrees], dict[str, NDArray[Any]]]:
        """Return the base's algorithms and trees, barred around the new GPU's wrong results too."""
        wrong, entries = new_wrong_results(rows, features), []
        for stored in self.metadata["algorithms"]["heads"]:
            algorithm = AlgorithmTrees(**stored)
            failures = wrong[
                (wrong["cudnn_pass"] == algorithm.pass_)
                & (wrong["candidate"] == algorithm.candidate)
            ]
            boxes = around_wrong(features[failures["problem"].to_numpy()])
            entries.append(algorithm._replace(wrong=[*algorithm.wrong, *boxes]))
        return entries, {name: self.arrays[name] for name in FOREST_ARRAYS}

    def merged_metadata(self, metadata: dict[str, Any]) -> dict[str, Any]:
        """Add to a new model's metadata what the base has seen of the same kernels."""
        metadata["trained_on"]["base"] = {
            key: self.metadata[key] for key in ("gpu", "cudnn_version")
        }
        if self.same_kernels:
            new, old = metadata["algorithms"], self.metadata["algorithms"]
            new["ranges"] = joined_ranges(new["ranges"], old["ranges"])
            new["seen"] = sorted({*map(tuple, new["seen"]), *map(tuple, old["seen"])})
            new, old = metadata["kernels"], self.metadata["kernels"]
            new["intervals"] = {
                level: ends for level, ends in old["intervals"].items() if level in LEVELS
            } | new["intervals"]
            if self._same_cudnn:  # The base's rest on far more problems.
                for key in ("workspaces", "workspace_margins"):
                    new[key] = new[key] | old.get(key, {})
            for name, boxes in old["wrong"].items():
                new["wrong"][name] = [*boxes, *new["wrong"].get(name, ())]
        return metadata

    def _nearest_variants(self, catalog: Catalog) -> NDArray[np.intp]:
        """Return, for each variant of the new catalog, the index of the base's most similar one."""
        old = self._kernel_model.catalog

        def nearest(new: Variant) -> int:
            if self.same_kernels and (new.pass_, new.name) in old.index:
                return old.index[new.pass_, new.name]
            return max(range(len(old)), key=lambda i: _similarity(new, old.variants[i]))

        return np.array(list(map(nearest, catalog.variants)))

    def latency_net(self, catalog: Catalog) -> optimizer.PretrainedNet:
        """Return the base's latency net, with each variant embedded as its nearest in the base."""
        weights = arrays_of("timer", self.arrays)
        weights["variants"] = weights["variants"][:, self._nearest_variants(catalog)]
        return optimizer.PretrainedNet(weights, self._config)

    def variant_classifier(
        self, catalog: Catalog, algo_variants: Mapping[PassAlgorithm, Sequence[int]]
    ) -> optimizer.PretrainedNet:
        """Return the base's classifier, with each output initialized from its nearest variant's.

        An output without a counterpart in the base starts at zero.
        """
        weights, nearest = arrays_of("chooser", self.arrays), self._nearest_variants(catalog)
        old, old_columns = self._kernel_model.catalog, self._kernel_model.classifier.columns
        columns = OutputColumns(catalog, list(algo_variants.values()))
        # For each new output column, the base's column that initializes it.
        sources = np.full((len(PASSES), columns.width), -1)
        for i, base_index in enumerate(nearest):
            pass_sources = sources[catalog.passes[i]]
            if old.passes[base_index] != catalog.passes[i]:
                continue
            pass_sources[columns.supported][catalog.positions[i]] = (
                old_columns.supported.start + old.positions[base_index]
            )
            pass_sources[columns.fastest][catalog.positions[i]] = (
                old_columns.fastest.start + old.positions[base_index]
            )
            if catalog.can_split[i] and old.can_split[base_index]:
                pass_sources[columns.split_k[i]] = old_columns.split_k[base_index]
        for index, (algorithm, variants) in enumerate(algo_variants.items()):
            if algorithm in self.algorithms:
                base_algorithm = self.algorithms.index(algorithm)
                base_variants = self.metadata["kernels"]["routes"][base_algorithm]
                base_columns = old_columns.algo_logits[base_algorithm]
                known = dict(zip(base_variants, base_columns, strict=False))
                sources[PASSES.index(algorithm[0]), columns.algo_logits[index, : len(variants)]] = [
                    known.get(nearest[i], -1) for i in variants
                ]
        inherited, source_columns = sources >= 0, sources.clip(0)
        weights["output_bias"] = (
            np.take_along_axis(weights["output_bias"], source_columns, 1) * inherited
        )
        weights["output"] = (
            np.take_along_axis(weights["output"], source_columns[:, None], 2) * inherited[:, None]
        )
        unchanged = self.same_kernels and self._same_cudnn
        return optimizer.PretrainedNet(
            weights, _SAME_KERNELS_CLASSIFIER if unchanged else self._config
        )
