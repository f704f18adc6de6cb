"""Run and time the programs of `seer.rewrites` in PyTorch.

- `steps` runs a program in Python, and `fft` has the transforms.
- `launcher` gives a rewrite the interface of an engine's launcher, and describes it to the
  extension, which runs repeated calls in C++.
- `tuning` times the rewrites that may win beside the best engine, and `survey` times them all.
- `job` writes those timings into a table.
"""
