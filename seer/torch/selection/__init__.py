"""Decide what runs each problem, on behalf of `seer.torch.selector`.

- `choosing` makes a problem's first choice at once, from the pick file or by prediction. That
  choice is *provisional* if timing may improve it, or if its engine is still being compiled.
- `refining` replaces a provisional choice when its size recurs. It times the engines first, and
  then the rewrites that may beat the best of them.
- `saved` looks picks up in the pick file and adds to it, and `budget` limits automatic timing.
"""
