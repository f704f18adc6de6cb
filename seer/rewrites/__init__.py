"""Rewrites: other formulations of a convolution, which are candidates beside cuDNN's engines.

A *rewrite* turns one pass into a *program*: fills and strided copies around an *inner problem*,
which is another convolution. A program is plain data, so this package imports no PyTorch.
`seer/prediction/rewrites.py` predicts a program's time from its steps, and judges whether it is
worth trying. `seer/torch/rewriting` runs and times it.

- `views` and `programs` define what a program is made of, and the builder that writes one.
- `sizes` derives the sizes of inner problems.
- `direct` chooses the launches of seer's own depthwise kernels.
- `catalog` lists the rewrites, and writes the programs that apply to a problem.
- Each other module is one rewrite. It gets the problem as cuDNN runs it, so never 1D or transposed.

To add a rewrite, write a module with a `Rewrite`, and list it in `catalog`. Say how the tensors map
to those of the inner problem, and the builder derives all three passes. The inner problem keeps the
dtype, a result is rounded to it once, and no sample's values may meet another's. tests/rewrites
checks that for every rewrite.
"""
