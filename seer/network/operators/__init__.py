"""Measure and model PyTorch's operators as they run within a step. This is `seer operators`.

An *operator call* is described by its tensors' sizes and strides. It is *lowered* to *device
operations*, the units that get a time. A *case* is one thing to measure: a network's step, or a
bundle of random single-operator *programs*.

- Describing work: `recording`, `calls`, `lowering`, `kinds` and `features`.
- Measuring: `cases` lists them, and `steps`, `changes` and `programs` build them. `job` and
  `worker_pool` schedule them, `timing` and `attribution` time them, and `tables` collects them.
- Modelling: `times` predicts an operation's time, and `heuristic` and `default_engines` the engine
  that PyTorch takes. `floors` bounds slow kernels that were not measured. `fit_times` and
  `fit_heuristic` train the models, and `store` saves them.
- Other GPUs: `scaling` describes an operator for carrying its time over, and `fit_corrections`
  fits the `corrections` of a calibration.

To model a new operator, add a program that calls it to `programs`, its name to `kinds`, and any
features of its own to `features`. Then measure and train again.
"""
