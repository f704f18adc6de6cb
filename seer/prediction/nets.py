"""The forward passes of seer's MLPs. `weights` has a quicker form of them for prediction.

`xp` is JAX's NumPy or NumPy itself.

The variant classifier is a `trunk` with an output layer per pass. The
latency net is a `trunk` that encodes the problem, followed by blocks that also read one variant's
embedding and launch geometry. It is an ensemble, whose members' weights are stacked along the first
axis. A distilled one has a single member.
"""

from collections.abc import Mapping
from typing import Any

from seer.core.kernel_names import HELPER_ROLES

Weights = Mapping[str, Any]
HIDDEN_MATRICES = ("input", "geometry", "up", "down")
"""The endings of the hidden weight matrices' names. The last layer's matrix is `output`."""

RMS_EPSILON = 0.01

TIME_TERMS = slice(0, 6)
WORKSPACE_TERMS = slice(6, 11)
TIME, SPREAD, NEEDS_WORKSPACE, KERNEL_SHARE, LAUNCHES, BLOCKS = range(11, 17)
HELPERS = slice(17, 17 + len(HELPER_ROLES))
LATENCY_OUTPUTS = HELPERS.stop
"""The columns of the latency net's output.

The terms are log factors on those of `LaunchGeometry.terms`, and `TIME` is one on their sum.
`SPREAD` is the log of the expected error. `KERNEL_SHARE` (the main kernel's fraction of the time),
`LAUNCHES` and `BLOCKS` (launched over computed) are logs too. `NEEDS_WORKSPACE` and `HELPERS`
(whether a helper kernel of each role runs) are logits.
"""


def _residual_blocks(weights: Weights, stage: str, hidden: Any, xp: Any) -> Any:
    """Apply residual SwiGLU blocks with RMS normalization, as many as the stage has weights for."""
    i = 0
    while f"{stage}{i}_up" in weights or f"{stage}{i}_down" in weights:
        name = f"{stage}{i}"
        normalized = hidden / xp.sqrt(
            (hidden * hidden).sum(-1, keepdims=True) / hidden.shape[-1] + RMS_EPSILON
        )
        projected = normalized @ weights[f"{name}_up"] + weights[f"{name}_bias"]
        gate, value = (
            projected[..., : projected.shape[-1] // 2],
            projected[..., projected.shape[-1] // 2 :],
        )
        # Twice the SiLU of the gate, in a form that cannot overflow.
        hidden = hidden + (gate * (1 + xp.tanh(gate / 2)) * value) @ weights[f"{name}_down"]
        i += 1
    return hidden


def trunk(weights: Weights, inputs: Any, xp: Any) -> Any:
    """Return the hidden state of encoded problems, after the input layer and the first blocks."""
    return _residual_blocks(weights, "trunk", inputs @ weights["input"] + weights["input_bias"], xp)


def latency_hidden(weights: Weights, problems: Any, variants: Any, geometry: Any, xp: Any) -> Any:
    """Return the latency net's last hidden state. `problems` has a `trunk` row for each variant."""
    joined = problems + weights["variants"][..., variants, :] + geometry @ weights["geometry"]
    return _residual_blocks(weights, "pair", joined, xp)


def log_sum(terms: Any, xp: Any) -> Any:
    """Return the log-sum-exp over the last axis."""
    largest = terms.max(axis=-1)
    return largest + xp.log(xp.exp(terms - largest[..., None]).sum(axis=-1))


def log_time(outputs: Any, terms: Any, xp: Any) -> Any:
    """Return the log of the time over the roofline time.

    The time is a sum of scaled physical terms, which extrapolates sensibly beyond the data.
    """
    return log_sum(outputs[..., TIME_TERMS] + terms[:, TIME_TERMS], xp) + outputs[..., TIME]


def log_workspace(outputs: Any, terms: Any, xp: Any) -> Any:
    """Return the log of the workspace in bytes, as a sum of scaled buffer sizes."""
    # A buffer is either there or not, so its term needs a wide range.
    return log_sum(3 * outputs[..., WORKSPACE_TERMS] + terms[:, WORKSPACE_TERMS], xp)
