"""A forward pass on an engine that adds the bias as it writes the output.

PyTorch reads and writes the whole output again for that, in a kernel that is not vectorized. cuDNN
has precompiled engines for the fused graph, with the knobs of the plain ones under other numbers.
"""

from seer.rewrites.programs import CUDNN_WITH_BIAS, ProgramBuilder, Rewrite


def _write(builder: ProgramBuilder, _: None) -> None:
    builder.convolve(builder.conv, builder.x, builder.w, builder.y, CUDNN_WITH_BIAS)


REWRITE = Rewrite(
    "fused_bias",
    "with its bias added by cuDNN",
    lambda conv: [None] * (conv.pass_ == "fwd"),
    _write,
)
