"""GPU specifications.

Those in `specs.csv` are NVIDIA's published figures, many of them as others have quoted them. An
empty cell is unknown.
"""

import csv
import functools
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, Self

from seer.core.errors import InputError, quoted
from seer.core.io.numbers import canonical_number, decimal_mark_of

_TABLE = Path(__file__).with_name("specs.csv")
_RATES = ("fp32_tflops", "tf32_tflops", "fp16_tflops")
_OPTIONAL = (*_RATES, "sm_count", "l2_mib", "power_w")


class GpuSpec(NamedTuple):
    """A GPU's published figures, or None for those that are unknown.

    Rates are dense, at the boost clock, with fp32 accumulation.
    """

    gpu: str
    device_name: str
    capability: tuple[int, int]
    memory_gib: float
    bandwidth_gb_s: float
    fp32_tflops: float | None
    tf32_tflops: float | None
    fp16_tflops: float | None
    """These two are tensor core rates. Before Ampere, None means that there are no such cores."""
    sm_count: float | None = None
    l2_mib: float | None = None
    power_w: float | None = None
    """The board's power limit."""

    @classmethod
    def of(cls, cells: Mapping[str, Any]) -> Self:
        """Parse and validate a row of text or numbers, with the capability written as in `8.6`."""
        if not re.fullmatch(r"[0-9]{1,2}[.,][0-9]", text := str(cells.get("capability"))):
            raise InputError(f"the compute capability is a number such as 8.6, not {quoted(text)}")
        capability = int(text[:-2]), int(text[-1])
        numbers: dict[str, Any] = dict.fromkeys(cls._fields[3:])
        for name in numbers:
            if cells.get(name) in (None, "") and name in _OPTIONAL:
                continue
            if re.fullmatch(r"[1-9][0-9]{0,2},[0-9]{3}", text := str(cells.get(name))):
                raise InputError(f"{name} {text} is ambiguous: ',' can mark thousands or decimals")
            numbers[name] = float(
                canonical_number(text.strip(), decimal_mark_of(text.strip()) or ".") or "nan"
            )
            if not 0.01 <= numbers[name] <= 1e5:
                raise InputError(f"{name} must be 0.01 to 100000, not {quoted(cells.get(name))}")
        if not numbers["fp32_tflops"] and not numbers["fp16_tflops"]:
            raise InputError("fp32_tflops is missing")
        return cls(str(cells["gpu"]), str(cells["device_name"]), capability, **numbers)

    def cells(self) -> dict[str, Any]:
        """Return the row that `of` parses."""
        return {**self._asdict(), "capability": "{}.{}".format(*self.capability)}

    @property
    def assumed_rates(self) -> list[str]:
        """The dtypes whose rate is unknown, and so is inferred from similar GPUs."""
        rates = _RATES if self.capability >= (8, 0) else _RATES[:1]
        return [name.removesuffix("_tflops") for name in rates if not getattr(self, name)]

    def assumed_rates_warning(self) -> str:
        return (
            f"the {self.gpu} has no known rate for {' or '.join(self.assumed_rates)}, so that of "
            "similar GPUs is assumed; `seer gpus --add` takes the right one"
        )

    @property
    def tensor_core_dtypes(self) -> tuple[str, ...]:
        if self.capability >= (8, 0):
            return "tf32", "fp16", "bf16"
        return ("fp16", "bf16") if self.fp16_tflops else ()

    def similar(self, *figures: str) -> list["GpuSpec"]:
        """Return the shipped GPUs that have these figures and are the most like this one."""

        def distance(other: GpuSpec) -> tuple[int, ...]:
            major, minor = (
                abs(a - b) for a, b in zip(self.capability, other.capability, strict=True)
            )
            return major, minor, _is_geforce(self) != _is_geforce(other)

        known = [spec for spec in shipped_specs() if all(getattr(spec, name) for name in figures)]
        least = min(map(distance, known))
        return [spec for spec in known if distance(spec) == least]

    def flops_per_us(self) -> dict[str, float]:
        """Return each dtype's peak rate. A dtype without tensor cores runs at the fp32 rate."""
        fp32, tf32, half = self.fp32_tflops, self.tf32_tflops, self.fp16_tflops
        if self.capability >= (8, 0):
            half = half or (2 * tf32 if tf32 else (fp32 or 0) * _tensor_speedup(self))
            tf32 = tf32 or half / 2
        fp32 = fp32 or (half or 0) / _tensor_speedup(self)
        rates = {"fp32": fp32, "tf32": tf32 or fp32, "fp16": half or fp32, "bf16": half or fp32}
        return {dtype: rate * 1e6 for dtype, rate in rates.items()}

    @property
    def bytes_per_us(self) -> float:
        return self.bandwidth_gb_s * 1e3


def _is_geforce(spec: GpuSpec) -> bool:
    """Return whether a GPU is a GeForce, whose tensor cores accumulate in fp32 at half rate."""
    return bool(re.search(r"geforce|rtx.?[2-9]0[5-9]0", spec.device_name, re.IGNORECASE))


def _tensor_speedup(spec: GpuSpec) -> float:
    """Return the usual ratio of the fp16 rate to the fp32 rate among similar GPUs."""
    similar = spec.similar("fp32_tflops", "fp16_tflops")
    ratios = sorted((other.fp16_tflops or 0) / (other.fp32_tflops or 1) for other in similar)
    return ratios[len(ratios) // 2]


@functools.cache
def shipped_specs() -> list[GpuSpec]:
    with _TABLE.open(encoding="utf-8", newline="") as file:
        return [GpuSpec.of(row) for row in csv.DictReader(file)]
