"""The rule that chooses which operators of a region run channels-last."""

import itertools
import random

import pytest

from seer.prediction.layouts import Cost, OperatorCosts, TensorUse, plan_layouts


def device_us(operators, tensors, chosen):
    """Return the time of an assignment, with the margin, or None if it is not allowed."""
    times = [
        item.channels_last if i in chosen else item.default for i, item in enumerate(operators)
    ]
    for tensor in tensors:
        wanted = {reader in chosen for reader in tensor.readers}
        wanted |= {False} if tensor.is_needed_in_default else set()
        if wanted - {tensor.writer in chosen}:
            times.append(tensor.to_default if tensor.writer in chosen else tensor.to_channels_last)
    if None in times:
        return None
    margin = 0.02 * sum(operators[i].channels_last.device_us for i in chosen)
    return sum(cost.device_us for cost in times) + margin


@pytest.mark.parametrize("seed", range(40))
def test_the_plan_is_the_best_of_all(seed):
    rng, count = random.Random(seed), 8

    def cost(high, missing=0.0):
        return None if rng.random() < missing else Cost(rng.uniform(100, high))

    operators = [OperatorCosts(cost(2000), cost(1200, 0.15)) for _ in range(count)]
    tensors = [
        TensorUse(
            None if i < 0 else i,
            tuple(rng.sample(range(i + 1, count), min(rng.randint(1, 3), count - i - 1))),
            rng.random() < 0.2,
            cost(500),
            cost(500, 0.2),
        )
        for i in range(-1, count)
    ]
    subsets = [
        set(items) for n in range(count + 1) for items in itertools.combinations(range(count), n)
    ]
    best = min(filter(None, (device_us(operators, tensors, chosen) for chosen in subsets)))
    assert device_us(
        operators, tensors, plan_layouts(operators, tensors).channels_last
    ) == pytest.approx(best)


def test_a_tensor_is_kept_in_both_layouts_only_within_the_limit():
    operators = [OperatorCosts(Cost(100)), OperatorCosts(Cost(1000), Cost(500))]
    tensors = [TensorUse(0, (1,), False, Cost(10), Cost(10), bytes=100, keepers=(0, 1))]
    assert plan_layouts(operators, tensors, kept_bytes=2000).channels_last == {1}
    assert not plan_layouts(operators, tensors, kept_bytes=1999).channels_last


@pytest.mark.parametrize(("last_us", "is_taken"), [(9600, True), (9750, False)])
def test_a_small_gain_is_not_taken(last_us, is_taken):
    plan = plan_layouts([OperatorCosts(Cost(10_000), Cost(last_us))], [])
    assert (plan.channels_last, not plan.refusal) == ({0}, is_taken)
