"""Predict a convolution's time under each candidate, with NumPy alone and no GPU.

Start at `ranking.py`, which holds `seer.predict`. A prediction takes these steps:

1. `lookup` finds the GPU's model among those in `registry`, and `model` loads it. For a GPU or
   a cuDNN without a model, `nearest` finds the one that proposes engines.
2. `features` describes the problem as a row of numbers.
3. `algorithms` and `engines` estimate the candidates of the two levels. Both use `kernel_model`,
   which runs two MLPs (`nets`, `weights`). The *variant classifier* predicts which kernel variants
   of the GPU's `catalog` support the problem, and which are likely fastest. The *latency net*
   predicts a variant's time from its launch `geometry`. Decision trees (`forest`) predict the
   support and workspace of the legacy algorithms, and `workspace` has the engines'.
   `first_layers` tells the classifier where cuDNN's engine for stems runs.
4. `transfer` rescales the times, if the model was trained on another GPU.
5. `screening` sets aside what the `errata` bar, and raises times that are under the `roofline`.
6. `ranking` applies the user's constraints, with exact workspaces from `local_cudnn` where the
   machine has the GPU. `batch` does so for a whole table, and `explanation` says what bounds each
   time.

`seer/core/candidates.py` defines candidates, levels and variants, and says how to add one.

To add a GPU:

- From its data sheet: add a row to `specs.csv`. Its times are then the H100's, carried over by
  `scaling` (`from_specs`). On another architecture, `listed_engines` estimates the engines that
  `engine_lists` predicts from a survey.
- From measurements: run `seer calibrate` on it, or `seer train` on its tables, and put
  `model.json` and `arrays-*.npz` in `seer/models/NAME/`. NAME is the GPU's `name_key`
  (`seer/core/gpu_names.py`), such as `h200`. Add its row to `specs.csv` too, for the roofline and
  for the name that the driver reports. `seer network` scales the H100's operator times unless
  `seer operators` has put the GPU's own in `seer/models/NAME/operators/`.

Users do the same without touching the source, with `seer gpus --add` and `seer calibrate`,
and pass a model on through `sharing`.
"""
