"""Train the models of `seer.prediction` on measurements, and evaluate them.

`from_tables` is `seer train`. Start at `fit.py`, which takes these steps:

1. `dataset` loads the measurements and the *surveys*: cuDNN's heuristic results, without timings.
   `launches` joins each measurement to the kernels that it launched.
2. `peaks` finds the GPU's peak rates, `algorithm_variants` finds which engine each legacy algorithm
   dispatched to, and `catalog` finds each variant's kernel, tile and occupancy.
3. `variant_classifier` (with `classifier_targets`) and `latency_net` train the two MLPs, with
   `encoding` and `optimizer`. `distillation` turns the latency net's ensemble into one MLP, and
   `intervals` calibrates the 90% intervals.
4. `algorithm_trees` fits, with `trees`, the algorithms' support and workspace, and
   `workspace_rules` finds the engines' workspace. `regions` records the measured ranges, and where
   candidates computed wrongly.

`evaluate` and `scores` are `seer evaluate`. `active_learning` chooses what to measure next.
`calibration/` adapts a model to another GPU, with a `warm_start` from a trained one. `paper/` is
the published SEER method, and `workflow_plan` plans the Snakemake workflow.

Models learn from the training split. The validation split serves early stopping and the intervals,
and the test split is only ever scored. A new feature goes in `seer/prediction/features.py`, and a
new score in `scores` and in the columns of `evaluate`.
"""
