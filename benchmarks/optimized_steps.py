"""Set the predicted gain of `seer.torch.optimize` beside the measured one, on twenty networks.

It takes the output of workloads.py, with its set-ups `default` and `seer`, and needs no GPU. It
needs timm, torchvision, transformers, diffusers and MONAI.

example:
  python benchmarks/optimized_steps.py data/h100/workloads.csv --gpu H100
"""

import argparse
from pathlib import Path
from statistics import mean

from real_steps import measured_steps, traced
from torch_parts.workloads import WORKLOADS

from seer import network

_LEAST_SHARE = 0.02
"""A smaller predicted saving is no promise."""


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("measured", type=Path, metavar="CSV")
    parser.add_argument("--gpu", required=True)
    parser.add_argument("--networks", nargs="+", choices=WORKLOADS, metavar="NAME")
    args = parser.parse_args()
    before, after = (measured_steps(args.measured, setup) for setup in ("default", "seer"))
    errors, kept = [], {"device": list[bool](), "step": list[bool]()}
    print("times in ms, without and with seer")
    for name in args.networks or WORKLOADS:
        if not all("device_us" in steps.get(name, ()) for steps in (before, after)):
            continue
        report = network.predict(traced(WORKLOADS[name]), gpu=args.gpu)
        errors.append(abs(report.device_us_with_seer / after[name]["device_us"] - 1))
        line = f"{name:24}"
        for key, verdicts in kept.items():
            old, new = (getattr(report, f"{key}_us{end}") for end in ("", "_with_seer"))
            real_old, real_new = (steps[name][f"{key}_us"] for steps in (before, after))
            if old - new > _LEAST_SHARE * old:
                verdicts.append(real_old - real_new >= (old - new) / 2)
            line += f" {key}: predicted {old / 1e3:5.1f} to {new / 1e3:5.1f},"
            line += f" measured {real_old / 1e3:5.1f} to {real_new / 1e3:5.1f};"
        print(line.removesuffix(";"), flush=True)
    if not errors:
        parser.error("the file has no network with device times for both `default` and `seer`")
    print(f"device time with seer: {mean(errors):.1%} off on average, {max(errors):.1%} at worst")
    for key, verdicts in kept.items():
        print(f"{key}: {sum(verdicts)} of {len(verdicts)} predicted savings kept half or more")


if __name__ == "__main__":
    main()
