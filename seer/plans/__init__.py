"""Turn picks into cuDNN execution plans, for programs that bring their own device memory.

    plan = seer.plans.Planner().plan(conv)
    plan.run(x, w, y, workspace, stream)

A *pick* is the cuDNN engine chosen for a problem, named by its index and knobs, such as
`eng62_k2=5_k13=1`. A *plan* is that engine, ready to run.

- `planner` chooses the pick: from the model of this GPU and cuDNN, or else by timing.
- `builder` builds and runs plans, here and for `seer.torch`: add a check of what may run there.
- `tuning` times engines and checks their results, also for both. `testbed` holds the tensors on
  which `planner` has it do so.
- `rewrite_plans` builds the plans of rewrites, which only `seer.torch` runs.
- `pick_file` stores measured picks.
"""

from seer.plans.builder import Plan
from seer.plans.planner import Planner

__all__ = ["Plan", "Planner"]
