"""List the rewrites, and write the programs that apply to a problem."""

import functools
from contextlib import suppress

from seer.core.errors import InputError
from seer.core.problem import Conv, as_cudnn_runs_it
from seer.rewrites import (
    as_2d,
    depthwise,
    fft,
    fold_width,
    fused_bias,
    matmul,
    merge_groups,
    pad_channels,
    shuffle,
    space_to_depth,
    split,
)
from seer.rewrites.programs import Program, ProgramBuilder

REWRITES = {
    module.REWRITE.name: module.REWRITE
    for module in (
        *(matmul, pad_channels, merge_groups, space_to_depth, shuffle),
        *(as_2d, fold_width, depthwise, fft, split, fused_bias),
    )
}


@functools.lru_cache(maxsize=256)
def programs_for(problem: Conv, with_bias: bool = False) -> dict[str, Program]:
    """Return the programs of a problem, whose dtype must be resolved, by their names."""
    conv, programs = as_cudnn_runs_it(problem), {}
    with_bias &= problem.pass_ == "fwd" and not problem.transposed
    for rewrite in REWRITES.values():
        if rewrite is fused_bias.REWRITE and not with_bias:
            continue
        with suppress(InputError):  # The inner problem is too large to be described.
            for setting in rewrite.settings(conv):
                rewrite.write(builder := ProgramBuilder(problem, with_bias), setting)
                name = rewrite.name if setting is None else f"{rewrite.name}={setting}"
                programs[name] = builder.program(name)
    return programs
