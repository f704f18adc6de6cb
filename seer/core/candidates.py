"""The candidates that seer ranks for a convolution, and how their names are spelled.

A *candidate* is one way for cuDNN to run a convolution. There are two *levels* of them:

- `algo`: an algorithm of cuDNN's legacy API, such as `IMPLICIT_PRECOMP_GEMM`;
- `engine`: an engine of the graph API with its knobs, such as `eng62_k2=5_k13=1`. cuDNN calls
  that an engine config.

A *rewrite* runs another formulation of the problem, usually around an engine. Its name joins both,
as in `merge_groups=4+eng62_k2=5`. `seer/rewrites` defines them, and says how to add one.

A *kernel variant* is an engine with only the knobs that select its kernel. Its split-K knobs are
written as `*`, as in `eng65_k2=4_k17=*`.

To add a candidate:

- A new engine or knob value needs no code. `seer measure` times the engines that cuDNN lists, and
  `seer train`, or `seer calibrate` on the GPU, adds them to the model's catalog. A new split-K knob
  goes in `_SPLIT_K_KNOBS`. The roofline knows FFT and Winograd engines by their kernels' names.
- A new kind of candidate is measured once it has its name in `candidate_name` and `level_of`, code
  that runs it in `seer/cuda/`, and a place in `seer/measurement/planning.py`. To be predicted, it
  needs a level in `LEVELS`, an estimator beside `seer/prediction/algorithms.py`, and its training.
  Check each use of `level_of`: most take whatever is not an algorithm for an engine.
- `ALGORITHMS` mirrors the enums of cuDNN's deprecated legacy API. The stored surveys have a column
  for each position, and transferred models a tree input, so a longer list needs new formats.

To stop seer from ever picking a candidate, see `seer/prediction/errata.py`.
"""

import re
from typing import NamedTuple

from seer.core.errors import InputError, quoted

LEVELS = ("algo", "engine")
REWRITE = "rewrite"
"""The level of rewrites. They are not in `LEVELS`, since no model is trained on them."""
BEST = "best"
"""Stands for the fastest candidate, in timings that do not say which one ran."""

ALGORITHMS = {
    "fwd": (
        *("IMPLICIT_GEMM", "IMPLICIT_PRECOMP_GEMM", "GEMM", "DIRECT"),
        *("FFT", "FFT_TILING", "WINOGRAD", "WINOGRAD_NONFUSED"),
    ),
    "dgrad": ("ALGO_0", "ALGO_1", "FFT", "FFT_TILING", "WINOGRAD", "WINOGRAD_NONFUSED"),
    "wgrad": ("ALGO_0", "ALGO_1", "FFT", "ALGO_3", "WINOGRAD", "WINOGRAD_NONFUSED", "FFT_TILING"),
}
"""The legacy algorithms of each pass. An algorithm's position is its value in cuDNN's enum."""
WINOGRAD_ENGINES = {"fwd": "eng6", "dgrad": "eng7", "wgrad": "eng17"}
"""The engine behind `WINOGRAD_NONFUSED` in each pass.

Its main kernel is a plain GEMM, and cuDNN does not tag the wgrad engine with its Winograd note, so
these are known by their index.
"""
FFT_ENGINES = {"fwd": "eng3", "dgrad": "eng50", "wgrad": "eng18"}
"""The engine behind the FFT algorithms in each pass."""

_ENUM_PREFIX = re.compile(r"^CUDNN_CONVOLUTION_(FWD|BWD_DATA|BWD_FILTER)_(ALGO_(?=[A-Z]))?")
_SPLIT_K_KNOBS, _BUFFER_KNOB = (0, 17), 12
"""`CUDNN_KNOB_TYPE_SPLIT_K` and `SPLIT_K_SLC`, and `SPLIT_K_BUF`."""
BUFFERS_FOR_SAMPLES = 16
"""cuDNN gives an engine that splits by samples 4 to 32 buffers, and this at usual batches."""
_ENGINE = re.compile(r"eng([0-9]{1,9})((?:_k[0-9]{1,4}=-?[0-9]{1,18})*)")
_REWRITE = re.compile(r"(?!eng|pytorch$)([a-z][a-z0-9_]{0,39}(?:=[a-z0-9]{1,20})?)(?:\+(.+))?")


class Engine(NamedTuple):
    """A graph API engine: its global index, and its knobs as (type, value), sorted by type."""

    number: int
    knobs: tuple[tuple[int, int], ...]

    def __str__(self) -> str:
        return f"eng{self.number}" + "".join(f"_k{knob}={value}" for knob, value in self.knobs)

    @property
    def split_k(self) -> int:
        """The split-K factor, which is 1 if the engine does not split its reduction."""
        return max([1, *(value for knob, value in self.knobs if knob in _SPLIT_K_KNOBS)])

    @property
    def variant(self) -> str:
        """The engine's name with `*` for the split-K knobs, which do not change its kernel."""
        wildcards = (*_SPLIT_K_KNOBS, _BUFFER_KNOB)
        return f"eng{self.number}" + "".join(
            f"_k{knob}={'*' if knob in wildcards and value >= 0 else value}"
            for knob, value in self.knobs
        )

    @property
    def buffers(self) -> int:
        """The number of split-K buffers, or 0 if the slices add to the output one by one."""
        return max(0, dict(self.knobs).get(_BUFFER_KNOB, 0))


def with_split_k(variant: str, split_k: int, buffers: int) -> str:
    """Return the name of a variant's engine with this split-K factor and number of buffers."""
    return variant.replace(f"_k{_BUFFER_KNOB}=*", f"_k{_BUFFER_KNOB}={buffers}").replace(
        "*", str(split_k)
    )


def splits_by_samples(buffer_share: float) -> bool:
    """Return whether an engine has more buffers than slices, as it sums each sample apart too."""
    return buffer_share > 1


def with_usual_buffers(variant: str, split_k: int, buffer_share: float) -> str:
    """Return the name of a variant's engine with as many split-K buffers as cuDNN would give it.

    `buffer_share` is the ratio of buffers to split-K factor in the engines that cuDNN lists.
    """
    buffers = split_k - 1 if buffer_share > 0.6 else int(split_k * buffer_share)
    least = BUFFERS_FOR_SAMPLES if splits_by_samples(buffer_share) else 1
    return with_split_k(variant, split_k, max(least, buffers))


def parse_engine(name: str) -> Engine:
    match = _ENGINE.fullmatch(name.strip().lower())
    pairs = re.findall(r"k([0-9]+)=(-?[0-9]+)", match[2]) if match else []
    knobs = {int(knob): int(value) for knob, value in pairs}
    if not match or len(knobs) != len(pairs):
        raise InputError(f"{quoted(name)} is not an engine's name, such as eng62_k2=5_k13=1")
    return Engine(int(match[1]), tuple(sorted(knobs.items())))


class RewriteName(NamedTuple):
    """The two parts of a rewrite's name. `engine` is empty if none runs, or if it is not known."""

    program: str
    engine: str

    @property
    def rewrite(self) -> str:
        return self.program.partition("=")[0]

    def __str__(self) -> str:
        return "+".join(filter(None, self))


def parse_rewrite(candidate: str) -> RewriteName | None:
    """Return the parts of a rewrite's name, or None if the candidate is something else."""
    if not (match := _REWRITE.fullmatch(candidate)):
        return None
    return RewriteName(match[1], str(parse_engine(match[2])) if match[2] else "")


def engine_of(variant: str) -> str:
    """Return an engine without its knobs, as in `eng62`. An algorithm stays as it is."""
    return variant.partition("_k")[0]


def level_of(candidate: str) -> str:
    """Return `engine` or `algo`, by a candidate's name."""
    return "engine" if candidate.startswith("eng") else "algo"


def candidate_name(value: str | int, cudnn_pass: str) -> str:
    """Return the standard name of a candidate given by name or number, for cuDNN's pass."""
    text = str(value).strip().upper()
    if text.startswith("ENG"):
        return str(parse_engine(str(value)))
    names = ALGORITHMS[cudnn_pass]
    word = _ENUM_PREFIX.sub("", re.sub(r"[\s-]+", "_", text))
    if word in names:
        return word
    if re.fullmatch(r"[0-9]", word) and int(word) < len(names):
        return names[int(word)]
    choices = ", ".join(f"{number} {name}" for number, name in enumerate(names))
    raise InputError(f"unknown candidate {quoted(value)}: cuDNN's {cudnn_pass} has {choices}")
