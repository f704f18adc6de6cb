"""Estimate the engines of an architecture that was surveyed, but on which nothing was timed.

The names are those of `engine_lists`, in cuDNN's order. The first gets the time of the measured
GPU's fastest engine. One that this GPU runs too, and runs clearly slower, is moved back by that.

Without a device cuDNN hides some engines on every architecture, the depthwise ones among them.
Those that the measured GPU picks join the list.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from seer.core.candidates import parse_engine
from seer.core.problem import PASSES
from seer.prediction.engine_lists import LIST_LENGTH, EngineLists, ListedEngine
from seer.prediction.engines import SHORTLIST_SIZE, EngineModel
from seer.prediction.estimates import Estimate, TimeTransfer
from seer.prediction.features import COLUMN
from seer.prediction.transfer import fastest_engines

_RANK_POWER = 0.1
"""A time grows by this power of the engine's place in cuDNN's list."""
_OLDER_TENSOR_CORES = 1.6
"""The H100 reaches about 60% of its peak with the instructions of earlier GPUs."""
_FURTHER_ENGINES = 3
"""This many of the measured GPU's picks join the list."""
_SLOW_ENGINE = 1.5
"""A factor on the interval's upper end, since the fastest engine may not be in the list."""
_WORKSPACE_MARGIN, _WORKSPACE_SLACK = 2, 1 << 20


class ListedEngines(EngineModel):
    """The `engine` level of a surveyed architecture. It shares only the public methods."""

    def __init__(
        self,
        lists: EngineLists,
        measured: EngineModel,
        tensor_core: NDArray[np.bool_],
        transfer: TimeTransfer,
        measured_lists: EngineLists | None,
        will_be_timed: bool = False,
    ) -> None:
        """`measured_lists` are those of the measured GPU, and show which engines a survey hides.

        For a GPU that will time the engines beside the head of its own list, the picks lead.
        """
        self._lists, self._measured, self._tensor_core = lists, measured, tensor_core
        self._transfer, self._measured_lists = transfer, measured_lists
        self._will_be_timed = will_be_timed

    def _may_be_hidden(self, pass_: str, pick: Estimate) -> bool:
        """Return whether a pick may exist here, since a survey hides it even on the measured GPU.

        Kernels for tensor cores are made for one architecture, so such a pick has to be timed.
        """
        if not self._measured_lists or self._measured_lists.has_engine(pass_, pick.candidate):
            return False
        return self._will_be_timed or not self._tensor_core[pick.variant_index]

    def propose(
        self,
        features: NDArray[np.float32],
        top_k: int = SHORTLIST_SIZE,
        deterministic: bool = False,
    ) -> list[list[Estimate]]:
        """Estimate the head of cuDNN's list, and the measured GPU's picks that exist here too."""
        lists = self._lists.predict(features)
        places, count = [], _FURTHER_ENGINES if top_k <= SHORTLIST_SIZE else top_k
        picks = self._measured.propose(features, top_k, deterministic)
        for row, listed, picked in zip(features, lists, picks, strict=True):
            pass_ = PASSES[int(row[COLUMN["pass"]])]
            further = [
                pick.candidate
                for pick in sorted(picked)
                if self._lists.is_likely_supported(row, pick.candidate)
                or self._may_be_hidden(pass_, pick)
            ]
            names, further = [engine.name for engine in listed], further[:count]
            order = dict.fromkeys(further + names if self._will_be_timed else names + further)
            places.append({name: place for place, name in enumerate(order, 1)})
        return self._estimate(features, lists, places)

    def named(
        self, features: NDArray[np.float32], names: Sequence[Sequence[str]]
    ) -> list[list[Estimate]]:
        """Estimate those of each problem's named engines that the architecture has."""
        results = self.propose(features)
        places = [
            {
                name: LIST_LENGTH + 1
                for name in wanted
                if self._lists.has_engine(PASSES[int(row[COLUMN["pass"]])], name)
                and all(name != estimate.candidate for estimate in proposed)
            }
            for row, wanted, proposed in zip(features, names, results, strict=True)
        ]
        others = self._estimate(features, self._lists.predict(features), places)
        return [
            [estimate for estimate in (*proposed, *rest) if estimate.candidate in wanted]
            for proposed, rest, wanted in zip(results, others, names, strict=True)
        ]

    def _estimate(
        self,
        features: NDArray[np.float32],
        lists: Sequence[Sequence[ListedEngine]],
        places: Sequence[dict[str, int]],
    ) -> list[list[Estimate]]:
        """Estimate each problem's engines, which `places` gives with their places in the list."""
        timed = self._measured.named(features, list(map(list, places)))
        estimates = []
        for row, listed, names, best, same in zip(
            features, lists, places, fastest_engines(self._measured, features), timed, strict=True
        ):
            by_name = {estimate.candidate: estimate for estimate in same}
            estimates.append(
                [
                    self._on_measured_gpu(row, name, listed, fastest, by_name.get(name))
                    for fastest in best
                    for name in names
                ]
            )
        return [
            [_slower(estimate, names[estimate.candidate] ** _RANK_POWER) for estimate in group]
            for group, names in zip(self._transfer(features, estimates), places, strict=True)
        ]

    def _on_measured_gpu(
        self,
        features: NDArray[np.float32],
        name: str,
        listed: Sequence[ListedEngine],
        fastest: Estimate,
        timed: Estimate | None,
    ) -> Estimate:
        """Return an engine's estimate, with the time that it would have on the measured GPU."""
        like = timed or fastest
        allowance = _OLDER_TENSOR_CORES if self._tensor_core[like.variant_index] else 1
        estimate = _slower(like, max(fastest.time_us / like.time_us, 1 / allowance))
        estimate = estimate._replace(
            high_us=estimate.high_us * _SLOW_ENGINE,
            candidate=name,
            split_k=parse_engine(name).split_k,
            unfamiliar=True,
            untimed=True,
        )
        pass_ = PASSES[int(features[COLUMN["pass"]])]
        if self._lists.has_engine(pass_, name):
            notes = self._lists.notes(pass_, name)
            estimate = estimate._replace(
                deterministic="nondeterministic" not in notes,
                compiled="runtime_compilation" in notes,
            )
        if timed:
            return estimate
        _, likely, most = next((engine for engine in listed if engine.name == name), listed[0])
        margin = _WORKSPACE_MARGIN * most + _WORKSPACE_SLACK * (most > 0) - likely
        return estimate._replace(workspace_bytes=likely, workspace_margin=margin)


def _slower(estimate: Estimate, factor: float) -> Estimate:
    time_us, low_us, high_us = (time * factor for time in estimate[:3])
    return estimate._replace(time_us=time_us, low_us=low_us, high_us=high_us)
