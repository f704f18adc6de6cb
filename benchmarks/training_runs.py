"""Train the workloads' networks on one batch, with and without seer, and print their losses.

PyTorch runs twice, the second time channels-last where a network has that layout. The gap between
those two is what rounding alone does to a run.

It needs timm, torchvision, transformers, diffusers and MONAI.

example:
  python benchmarks/training_runs.py --networks resnet50 dac
"""

import argparse

import torch
from torch_parts import timing
from torch_parts.workloads import WORKLOADS, WorkloadStep

import seer.torch
from seer.torch import selector

LEARNING_RATE = 1e-4


def losses(network: str, setup: str, steps: int) -> list[float]:
    workload = WORKLOADS[network]
    is_last = setup == "again" and workload.has_channels_last
    step = WorkloadStep(workload, "cuda", is_last, compiled=False, learning_rate=LEARNING_RATE)
    if setup == "seer":
        selector.budget = selector.TimingBudget()
        seer.torch.optimize(step.model, picks=False)
    return [float(step()) for _ in range(steps)]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    trained = [name for name, workload in WORKLOADS.items() if workload.loss]
    parser.add_argument("--networks", nargs="+", choices=trained, default=trained, metavar="NAME")
    parser.add_argument("--steps", type=int, default=30)
    args = parser.parse_args()
    timing.build_extension()
    print("network,first_loss,last_loss,seer_last_loss,seer_gap,pytorch_gap")
    for network in args.networks:
        default, again, own = (
            torch.tensor(losses(network, setup, args.steps))
            for setup in ("default", "again", "seer")
        )
        gaps = [(run - default).abs().max() / default.abs().max() for run in (own, again)]
        values = default[0], default[-1], own[-1], *gaps
        print(network, *(f"{value:.4g}" for value in values), sep=",", flush=True)


if __name__ == "__main__":
    main()
