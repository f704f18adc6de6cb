"""The model of PyTorch's caching allocator."""

from hypothesis import given
from hypothesis import strategies as st

from seer.network.allocator import Allocation, CachingAllocator, live_bytes, unmet

MIB = 1 << 20
COUNT = 12


def failing(step, count, capacity):
    return unmet(step, count, CachingAllocator(capacity))


@st.composite
def allocations(draw):
    first = draw(st.integers(0, COUNT - 1))
    return Allocation(draw(st.integers(1, 400)) << 17, first, first + draw(st.integers(0, COUNT)))


def test_free_neighbours_merge_but_segments_do_not():
    allocator = CachingAllocator(200 * MIB)
    first, second = allocator.allocate(100 * MIB), allocator.allocate(100 * MIB)
    allocator.free(first)
    parts = [allocator.allocate(size * MIB) for size in (30, 30, 40)]
    assert all(parts) and not allocator.allocate(2 * MIB)
    for block in (parts[0], parts[2], second):
        allocator.free(block)
    assert not allocator.allocate(101 * MIB)
    allocator.free(parts[1])
    assert allocator.allocate(200 * MIB)


def test_a_tensor_of_a_few_mib_takes_a_segment_of_twenty():
    assert CachingAllocator(19 * MIB).allocate(MIB) and not CachingAllocator(19 * MIB).allocate(
        2 * MIB
    )
    allocator = CachingAllocator(20 * MIB)
    assert [bool(allocator.allocate(5 * MIB)) for _ in range(5)] == [True] * 4 + [False]


def test_an_optimizers_state_can_make_the_second_step_fail():
    activations = Allocation(100 * MIB, 0, 0)
    assert not failing([activations, Allocation(20 * MIB, 0, None)], 2, 120 * MIB)
    assert failing([activations, Allocation(20 * MIB, 1, None)], 2, 120 * MIB) == [activations]


def test_a_step_goes_on_without_what_is_optional():
    workspace, tensor = Allocation(100 * MIB, 0, 0, is_optional=True), Allocation(60 * MIB, 1, 1)
    assert failing([workspace, tensor], 2, 80 * MIB) == [workspace]
    assert failing([workspace, tensor], 2, 40 * MIB) == [workspace, tensor]


@given(st.lists(allocations(), min_size=1, max_size=20))
def test_a_step_needs_its_peak_and_never_more_than_a_segment_for_each_tensor(step):
    live = live_bytes(step, COUNT)
    for i, total in enumerate(live):
        assert total == sum(x.bytes for x in step for j in (i, i + COUNT) if x.first <= j <= x.last)
    assert failing(step, COUNT, max(live) - 1)
    assert not failing(step, COUNT, 3 * sum(item.bytes + 20 * MIB for item in step))
