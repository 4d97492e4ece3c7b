"""The dealing rules as tables, with no processes."""

import pytest
from hypothesis import given, strategies as st
from torch.utils.data import BatchSampler

from paceline.compat import BatchSamplerShard
from paceline.compat.data.sharding import Rule, chunks


def shares(sampler, processes, **options):
    return [
        list(BatchSamplerShard(sampler, processes, rank, **options)) for rank in range(processes)
    ]


@pytest.mark.parametrize(
    ("samples", "size", "drop_last", "options", "expected"),
    [
        (8, 2, False, {}, [[[0, 1], [4, 5]], [[2, 3], [6, 7]]]),
        (7, 2, False, {}, [[[0, 1], [4, 5]], [[2, 3], [6, 0]]]),
        (5, 2, False, {}, [[[0, 1], [4, 0]], [[2, 3], [1, 2]]]),
        (1, 2, False, {}, [[[0, 0]], [[0, 0]]]),
        (0, 2, False, {}, [[], []]),
        (7, 2, True, {}, [[[0, 1]], [[2, 3]]]),
        (5, 2, False, {"even_batches": False}, [[[0, 1], [4]], [[2, 3]]]),
        (6, 4, False, {"split_batches": True}, [[[0, 1], [4, 5]], [[2, 3], [0, 1]]]),
        (5, 4, False, {"split_batches": True, "even_batches": False}, [[[0, 1], [4]], [[2, 3]]]),
    ],
)
def test_two_processes(samples, size, drop_last, options, expected):
    assert shares(BatchSampler(range(samples), size, drop_last), 2, **options) == expected


class Budgeted(BatchSampler):
    def __iter__(self):
        return iter([[0, 1, 2], [3], [4, 5, 6, 7], [8, 9], [10, 11, 12, 13, 14]])


def test_a_subclass_with_varying_sizes_loses_nothing():
    assert shares(Budgeted(range(15), 3, False), 2) == [
        [[0, 1, 2], [4, 5, 6, 7], [10, 11, 12, 13, 14]],
        [[3], [8, 9], [0, 1, 2]],
    ]


def test_split_batches_refuses_what_it_cannot_divide():
    with pytest.raises(ValueError, match="share equally, but it is 3"):
        BatchSamplerShard(BatchSampler(range(9), 3, False), 2, 0, split_batches=True)
    with pytest.raises(ValueError, match="gave 3 and then 1"):
        shares(Budgeted(range(15), 4, False), 2, split_batches=True)


@given(
    st.one_of(
        st.lists(st.integers(1, 4), max_size=9),
        st.integers(0, 30).map(lambda count: [len(one) for one in chunks(range(count), 3)]),
    ),
    st.integers(1, 4),
    st.sampled_from([None, 3]),
    st.booleans(),
)
def test_rounds_without_their_padding_are_the_samples(sizes, processes, size, even):
    numbers = iter(range(sum(sizes)))
    batches = [[next(numbers) for _ in range(count)] for count in sizes]
    rule = Rule(processes=processes, size=size, even=even)
    assigned, real = list(rule.assign(batches)), []
    for parts, found in assigned:
        assert len(parts) == processes
        assert found.sizes == tuple(map(len, parts))
        own = [part for rank, part in enumerate(parts) if rank not in found.repeats]
        real += [sample for part in own for sample in part][: found.keep]
    assert real == list(range(sum(sizes)))
    assert len(assigned) == rule.count(len(batches))
