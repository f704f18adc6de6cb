"""The tables' columns and their types. docs/formats.md says what each means."""

from seer.core.candidates import ALGORITHMS
from seer.core.launch import COUNTERS

KEY = ("problem_id", "candidate", "profiler", "cache")
"""The columns that identify one row of the measurements, and that row's kernels."""

ADDED = ("mean_time_us", "mean_duration_ns")
"""Columns that earlier tables of the same format lack. They are read as empty."""

_ORIGIN = dict.fromkeys(("profiler", "cache", "gpu", "cudnn_version"), "string")
_PROBLEM = {
    **dict.fromkeys(("n", "c", "d", "h", "w", "k", "t", "r", "s"), "Int32"),
    **dict.fromkeys(("stride", "pad", "dilation"), "string"),
    "groups": "Int32",
    "transposed": "Int8",
    **dict.fromkeys(("output_pad", "dtype", "layout", "pass"), "string"),
}
_KERNEL = {
    "candidate": "string",
    "position": "Int32",
    "main": "boolean",
    "kind": "string",
    "name": "string",
    "calls": "Int32",
    "duration_ns": "Int64",
    **{f"{part}_{axis}": "Int32" for part in ("grid", "block") for axis in "xyz"},
    "registers": "Int32",
    "shared_bytes": "Int32",
}

WORKSPACES = [f"workspace_bytes_{algo}" for algo in range(max(map(len, ALGORITHMS.values())))]
"""The columns of answers.parquet that hold each legacy algorithm's workspace size."""

MEASURED = ("measurements", "kernels", "counters")
"""The tables whose rows are identified by `KEY`."""

COLUMNS = {
    "measurements": {
        "problem_id": "string",
        **_PROBLEM,
        **dict.fromkeys(("split", "source", "seed", "level", "candidate"), "string"),
        "algo": "Int8",
        "status": "string",
        "reason": "string",
        "time_us": "float64",
        "spread": "float64",
        "repeats": "Int32",
        "workspace_bytes": "Int64",
        "deterministic": "boolean",
        "notes": "string",
        "cudnn_rank": "Int32",
        "build_ms": "float64",
        "output_error": "float64",
        "launches": "Int32",
        "flags": "string",
        **dict.fromkeys(("sm_clock_mhz", "memory_clock_mhz", "power_w", "temperature_c"), "Int32"),
        "throttle_reasons": "string",
        **_ORIGIN,
        "mean_time_us": "float64",
    },
    "kernels": {"problem_id": "string", **_KERNEL, **_ORIGIN, "mean_duration_ns": "Int64"},
    "counters": {
        "problem_id": "string",
        **_PROBLEM,
        **_KERNEL,
        **dict.fromkeys(COUNTERS, "float64"),
        **_ORIGIN,
    },
    # cuDNN's heuristic results: the engines that it `listed`, and the variants that it `runs`.
    "answers": {
        **_PROBLEM,
        **dict.fromkeys(WORKSPACES, "Int64"),
        **dict.fromkeys(("listed", "runs"), "string"),
    },
    "rewrites": {
        "problem_id": "string",
        **_PROBLEM,
        "bias": "boolean",
        **dict.fromkeys(("candidate", "status", "reason"), "string"),
        **dict.fromkeys(("time_us", "host_us", "predicted_us"), "float64"),
        "short_listed": "boolean",
        "workspace_bytes": "Int64",
        "pytorch_us": "float64",
        "engine": "string",
        "engine_us": "float64",
    },
    "operators": {
        **dict.fromkeys(("case", "operator", "operands"), "string"),
        "cold": "float64",  # The share of the inputs that is no longer in the L2 cache.
        "calls": "Int32",
        **dict.fromkeys(("time_us", "overlap"), "float64"),
    },
    "steps": {
        **dict.fromkeys(("case", "source", "input", "dtype", "layout"), "string"),
        "train": "boolean",
        "change": "string",
        "value": "Int64",
        "held_out": "boolean",
        **dict.fromkeys(("device_us", "busy_us", "spread", "host_us", "wall_us"), "float64"),
        **dict.fromkeys(("peak_bytes", "launches", "operators", "pieces", "passes"), "Int64"),
        "failure": "string",
    },
}
