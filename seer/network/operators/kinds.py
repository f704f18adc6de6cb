"""Group operators into the kinds by which a report adds up their times."""

import functools
import re

from seer.network.operators.lowering import DEPTHWISE, FUSED, DeviceOp

_KINDS = {
    "convolution": r"(other_)?convolution.*|depthwise.*",
    "optimizer": r"(fused|foreach)_(adamw?|(plain_)?sgd)",
    "compiled kernels": FUSED,
    "recurrent": r"(lstm|gru|rnn_tanh|rnn_relu)(_cell)?(_backward)?",
    "loss": r".*_loss.*",
    "batch norm": r".*batch_norm.*",
    "layer norm": r".*(layer|rms)_norm.*",
    "group norm": r".*group_norm.*",
    "attention": r".*attention.*",
    "linear and matmul": r"(add|badd)?b?mm|(add)?mv|dot",
    "pooling": r".*pool.*",
    "upsampling": r"upsample.*",
    "dropout": r".*dropout.*|bernoulli",
    "softmax": r".*softmax.*",
    "concatenation": r"cat|stack",
    "activation": r"(leaky_|p)?relu.*|threshold.*|hard.*|(ge|si|e|g)lu.*"
    r"|(sigmoid|tanh|mish|softplus).*",
    "reduction": r"sum|mean|a?max|a?min|(var|std)(_mean)?|linalg_vector_norm|argmax|argmin|prod",
    "copy": r"clone|copy|to_copy|.*pad.*|roll|flip|repeat|pixel_.*|(slice|select)_backward|index.*"
    r"|embedding.*|gather|fill|zero|(new_)?(zeros|ones|full).*",
    "arithmetic": r"add.*|r?sub|mul|div|pow|neg|exp|log|r?sqrt|abs|sin|cos|sgn|reciprocal|clamp.*"
    r"|where|masked_fill|eq|ne|[gl][et]|logical_.*|erf|floor|ceil|round|maximum|minimum",
}
"""A pattern of operator names for each kind. The first match counts."""
REDUCTION, MATMUL, OPTIMIZER = "reduction", "linear and matmul", "optimizer"


def base_name(name: str) -> str:
    """Return the name that an operator shares with its in-place form."""
    return name.strip("_")


@functools.cache
def kind_of_name(name: str) -> str:
    """Return the kind of an operator by its name alone, or `other`."""
    matches = (kind for kind, names in _KINDS.items() if re.fullmatch(names, base_name(name)))
    return next(matches, "other")


def scored_kind(name: str) -> str:
    """Return the kind under which a model stores an operator's validation error."""
    return DEPTHWISE if name.startswith(DEPTHWISE) else kind_of_name(name)


def kind_of(op: DeviceOp) -> str:
    """Return an operation's kind. A convolution includes its layout copies, but not its bias."""
    if op.role:
        return "bias" if op.role == "bias" else "convolution"
    return kind_of_name(op.call.name)
