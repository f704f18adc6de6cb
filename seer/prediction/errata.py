"""The candidates that seer never picks, because they compute wrongly, lose precision or crash.

Every ranking and every plan is checked here, so all of seer's commands agree on what is barred.
An engine that PyTorch blocks goes in `_PYTORCH_RULES`. For a rule of seer's own, yield an `Erratum`
as `_imprecise_winograd` does, and collect it in `_errata`.
"""

import functools
import json
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from seer.core.candidates import WINOGRAD_ENGINES, engine_of, level_of, parse_engine
from seer.core.errors import InputError
from seer.core.problem import PASSES
from seer.prediction import registry, user_models
from seer.prediction.features import COLUMN
from seer.prediction.regions import Ranges, Region

ANY_ENGINE = "any engine"
WRONG_RESULT = "it computed wrongly on similar problems"

_PYTORCH = "PyTorch blocks it"
_ERRATA_FILE = "CUDNN_ERRATA_JSON_FILE blocks it"
_IMPRECISE = "Winograd on a filter over 3x3 loses three of fp32's digits"
_OVERRUN = "it writes past the end of its result"

_FP32, _FP16_AND_BF16 = (0, 0), (2, 3)
"""Ranges of the feature `precision`, which is the dtype's index in `DTYPES`."""
_3D: Ranges = {"axes": (3, 3)}
_HALF_3D: Ranges = {**_3D, "precision": _FP16_AND_BF16, "longest_filter": (2, math.inf)}
_HUGE_GROUPED: Ranges = {
    "channels_last": (1, 1),
    "elements": (2**31, math.inf),
    "groups": (2, math.inf),
}
_LARGE_FP32_FILTER: Ranges = {"precision": _FP32, "longest_filter": (4, math.inf)}
_ODD_GROUPS_OF_FOUR: Ranges = {
    "narrowest": (4, 4),
    "widest": (4, 4),
    "all_groups_alignment": (4, 4),
}
_OPERATIONS = {"ConvFwd": "fwd", "ConvBwdData": "dgrad", "ConvBwdFilter": "wgrad"}


class Erratum(NamedTuple):
    """A rule that bars a candidate of one pass on the problems in a region."""

    pass_: str
    name: str
    """An algorithm, an engine without knobs, a variant, a numerical note, or `ANY_ENGINE`."""
    region: Region
    reason: str


class BlockRule(NamedTuple):
    """An erratum that holds only for some versions of cuDNN, or for one architecture."""

    pass_: str
    name: str
    box: Ranges
    since: float = 0
    before: float = math.inf
    """Versions are numbers, as `cudnnGetVersion` returns them."""
    capability: tuple[int, int] | None = None


_PYTORCH_RULES = (
    BlockRule("fwd", "eng23", _3D, 90800, 91500),
    BlockRule("dgrad", "eng23", _3D),
    BlockRule("fwd", "eng5", {}, 92301, 92400),
    BlockRule("fwd", "eng58", {}, 92300, capability=(12, 0)),
    BlockRule("dgrad", "eng63", {}, 92300, capability=(12, 0)),
    BlockRule("wgrad", "eng63", {}, 92300, capability=(12, 0)),
    # On these problems PyTorch trusts no engine, and runs kernels of its own.
    *(
        BlockRule(p, ANY_ENGINE, {**_HALF_3D, "channels_last": (0, 0)}, 90800, 91500)
        for p in PASSES
    ),
    *(BlockRule(p, ANY_ENGINE, {**_HUGE_GROUPED, "narrowest": (1, 1)}) for p in PASSES),
)
"""The engines that PyTorch 2.11 and 2.14 block."""


def _rules_in_file(path: Path) -> Iterator[BlockRule]:
    """Parse cuDNN's errata file, which PyTorch reads too.

    A rule that names some knobs blocks its whole engine here.
    """
    try:
        for rule in json.loads(path.read_bytes())["rules"]:
            if pass_ := _OPERATIONS.get(rule["operation"]):
                since, before = (int(rule.get(f"cudnn_version_{e}", -1)) for e in ("start", "end"))
                name = f"eng{int(rule['engine'])}"
                yield BlockRule(pass_, name, {}, since, math.inf if before < 0 else before)
    except (OSError, ValueError, KeyError, TypeError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise InputError(f"CUDNN_ERRATA_JSON_FILE {path} cannot be used: {cause}") from error


def _imprecise_winograd() -> Iterator[Erratum]:
    """Bar fp32 Winograd on large filters: for 5x5 it errs by up to 1e-3, as TF32 does."""
    for pass_, engine in WINOGRAD_ENGINES.items():
        for name in (engine, "winograd", "WINOGRAD", "WINOGRAD_NONFUSED"):
            yield Erratum(pass_, name, Region([_LARGE_FP32_FILTER]), _IMPRECISE)


def overruns() -> Iterator[Erratum]:
    """Bar the engines that pad an odd number of groups of four, and write the extra gradient."""
    region = Region([{**_ODD_GROUPS_OF_FOUR, "groups": (2, math.inf)}])
    for engine in ("eng9", "eng10", "eng23", "eng30"):  # The last two run their kernel in TF32.
        yield Erratum("wgrad", engine, region, _OVERRUN)


def wrong_results(metadata: Mapping[str, Any], with_engines: bool = True) -> Iterator[Erratum]:
    """Yield the wrong results that were recorded in the measurements behind a model."""
    for algorithm in metadata["algorithms"]["heads"]:
        if algorithm["wrong"]:
            yield Erratum(
                algorithm["pass_"], algorithm["candidate"], Region(algorithm["wrong"]), WRONG_RESULT
            )
    for key, boxes in metadata["kernels"]["wrong"].items() if with_engines else ():
        pass_, name = key.split()
        yield Erratum(pass_, name, Region(boxes), WRONG_RESULT)


def _wrong_results_of_architecture(major: int, cudnn_version: str) -> Iterator[Erratum]:
    """Yield the wrong results behind every known model of one major compute capability.

    Such GPUs run the same kernels, so one's wrong results hold for all. An algorithm's hold for
    every version of cuDNN. An engine's hold for their own version, and for any that has no model.
    """
    found: list[tuple[str | None, list[Erratum], list[Erratum]]] = []
    for folder in (*registry.shipped_folders(), *(entry.model for entry in user_models.entries())):
        # A model that is damaged or gone is reported when its own GPU is asked for.
        with suppress(KeyError, TypeError, ValueError):
            if folder and (metadata := registry.read_metadata(folder))["capability"][0] == major:
                version = metadata["cudnn_version"] if registry.has_engines(metadata) else None
                of_algorithms = list(wrong_results(metadata, with_engines=False))
                found.append((version, of_algorithms, list(wrong_results(metadata))))
    is_measured = any(version == cudnn_version for version, *_ in found)
    for version, of_algorithms, of_all in found:
        engines_hold = version == cudnn_version or (version and not is_measured)
        yield from of_all if engines_hold else of_algorithms


def version_number(version: str) -> float:
    """Convert a version to cuDNN's number for it.

    A model from a user's timings may name no version, which then counts as the newest.
    """
    try:
        major, minor, patch = (*map(int, version.split(".")), 0, 0)[:3]
    except ValueError:
        return 1e9
    return major * 10000 + minor * 100 + patch


@functools.lru_cache(maxsize=1 << 14)
def names_of(candidate: str) -> frozenset[str]:
    """Return the names by which an erratum can mean a candidate or a variant."""
    if level_of(candidate) == "algo":
        return frozenset([candidate])
    variant = candidate if "*" in candidate else parse_engine(candidate).variant
    return frozenset([variant, engine_of(variant), ANY_ENGINE])


class Errata:
    """The errata that apply to one architecture under one version of cuDNN."""

    def __init__(self, errata: Sequence[Erratum]) -> None:
        # Models of one architecture repeat each other's wrong results.
        distinct = dict.fromkeys(errata)
        self._of_pass = [
            [erratum for erratum in distinct if erratum.pass_ == pass_] for pass_ in PASSES
        ]

    def barred(self, features: Sequence[float]) -> dict[str, str]:
        """Return the reason for each name that is barred on the problem with these features."""
        errata = reversed(self._of_pass[int(features[COLUMN["pass"]])])
        return {
            erratum.name: erratum.reason for erratum in errata if erratum.region.contains(features)
        }


def reason_against(
    barred: Mapping[str, str], candidate: str, notes: Sequence[str] = ()
) -> str | None:
    """Return why a candidate is barred, given `Errata.barred` and cuDNN's notes on an engine."""
    names = names_of(candidate)
    if not notes and names.isdisjoint(barred):
        return None
    return next((reason for name, reason in barred.items() if name in names or name in notes), None)


def pytorch_skips(barred: Mapping[str, str], engine: str) -> bool:
    """Return whether PyTorch skips an engine too. It does run those that only seer bars."""
    return any(barred.get(name) in (_PYTORCH, _ERRATA_FILE) for name in names_of(engine))


def errata_for(
    capability: tuple[int, ...], cudnn_version: str, recorded: tuple[Erratum, ...] = ()
) -> Errata:
    """Return the errata of an architecture and a cuDNN version.

    `recorded` adds the wrong results of a model that may be neither shipped nor registered.
    """
    path = os.environ.get("CUDNN_ERRATA_JSON_FILE")
    errata_file = (path, Path(path).stat().st_mtime_ns) if path and Path(path).is_file() else None
    return _errata(capability, cudnn_version, recorded, errata_file, user_models.stamp())


@functools.lru_cache(maxsize=16)
def _errata(
    capability: tuple[int, ...],
    cudnn_version: str,
    recorded: tuple[Erratum, ...],
    errata_file: tuple[str, int] | None,
    _models_stamp: object,
) -> Errata:
    rules = [(rule, _PYTORCH) for rule in _PYTORCH_RULES]
    if errata_file:
        rules += [(rule, _ERRATA_FILE) for rule in _rules_in_file(Path(errata_file[0]))]
    version = version_number(cudnn_version)
    blocked = [
        Erratum(rule.pass_, rule.name, Region([rule.box]), reason)
        for rule, reason in rules
        if rule.since <= version < rule.before and rule.capability in (None, capability)
    ]
    shared = _wrong_results_of_architecture(capability[0], cudnn_version)
    return Errata([*blocked, *recorded, *shared, *_imprecise_winograd(), *overruns()])
