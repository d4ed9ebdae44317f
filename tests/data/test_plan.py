import hashlib
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from truetune.data.index import ExampleIndex
from truetune.data.packing import balance
from truetune.data.plan import training_plan, validation_plan
from truetune.data.prefixes import prefix_marks, telling
from truetune.job.schema import Train


def plan_of(lengths, **train):
    lengths = np.array(lengths)
    return training_plan(
        ExampleIndex(
            np.arange(len(lengths)),
            lengths,
            lengths // 2,
            np.zeros((len(lengths), 0)),
            0 * lengths,
            0 * lengths,
            np.zeros((len(lengths), 2)),
            np.zeros(len(lengths), np.uint64),
        ),
        Train(**train),
    )


def rows(step):
    return sorted(int(row) for pack in step.packs for row in pack.rows)


plans = st.builds(
    plan_of,
    st.lists(st.integers(3, 2000), min_size=1, max_size=70),
    epochs=st.integers(1, 3),
    batch_size=st.integers(1, 17),
    packs_per_step=st.none() | st.integers(1, 20),
    seed=st.integers(0, 2**63 - 1),
    shuffle=st.booleans(),
)


@given(plans)
def test_each_epoch_holds_each_example_once_in_full_batches(plan):
    for epoch in range(1, -(-plan.total_steps // plan.steps_in()) + 1):
        steps = [step for step in plan.steps() if step.epoch == epoch]
        assert sorted(row for step in steps for row in rows(step)) == list(range(len(plan.examples)))
        assert all(len(rows(step)) == plan.batch_size and not step.ends_epoch for step in steps[:-1])
        assert steps[-1].ends_epoch
        assert all(len(pack) for step in steps for pack in step.packs)


@given(plans, st.integers(1, 9))
def test_each_pack_goes_to_one_worker(plan, workers):
    for step in plan.steps():
        places = [place for rank in range(workers) for place in step.packs_of(rank, workers)]
        assert sorted(places) == list(range(len(step.packs)))


@given(plans, st.integers(1, 30))
def test_starting_late_gives_the_same_steps(plan, first):
    assert [rows(step) for step in plan.steps(first, first + 5)] == [rows(step) for step in plan.steps()][first - 1 :][
        :6
    ]


@given(plans)
def test_with_no_val_manifest_a_fixed_sample_stands_in(plan):
    sample = [row for step in validation_plan(None, plan).steps() for row in rows(step)]
    assert len(sample) == len(set(sample)) == min(64, len(plan.examples))


def test_the_order_is_splitmix64_of_seed_epoch_and_position():
    def splitmix(state):
        state = ((state ^ (state >> 30)) * 0xBF58476D1CE4E5B9) % 2**64
        state = ((state ^ (state >> 27)) * 0x94D049BB133111EB) % 2**64
        return state ^ (state >> 31)

    start = int(hashlib.sha256(b"order/17/2").hexdigest()[:16], 16)
    expected = sorted(range(50), key=lambda position: splitmix((start + position * 0x9E3779B97F4A7C15) % 2**64))
    assert plan_of([9] * 50, seed=17).order(2).tolist() == expected
    assert plan_of([9] * 50, seed=18).order(1).tolist() != expected


def test_max_steps_runs_over_as_many_epochs_as_it_takes():
    steps = list(plan_of([9] * 5, batch_size=2, max_steps=7, shuffle=False).steps())
    assert [rows(step) for step in steps] == [[0, 1], [2, 3], [4]] * 2 + [[0, 1]]
    assert [step.number for step in steps if step.ends_epoch] == [3, 6, 7]


def test_packs_cost_nearly_the_same():
    [step] = plan_of([400, 100, 100, 100, 300, 200], batch_size=6, packs_per_step=3).steps()
    assert [pack.lengths.sum() for pack in step.packs] == [400, 400, 400]


def plan_of_tokens(examples, pack_tokens=None, **train):
    lengths = np.array([len(tokens) for tokens in examples])
    marks = telling(prefix_marks(np.concatenate(examples), np.cumsum([0, *lengths])))
    return training_plan(
        ExampleIndex(
            np.arange(len(examples)),
            lengths,
            np.ones_like(lengths),
            marks,
            0 * lengths,
            0 * lengths,
            np.zeros((len(lengths), 2)),
            np.zeros(len(lengths), np.uint64),
        ),
        Train(**train),
        pack_tokens,
    )


def with_prefixes(prefixes, length=100):
    return [np.concatenate([np.full(length, prefix), np.full(5 + n % 7, 99 + n)]) for n, prefix in enumerate(prefixes)]


def test_examples_that_begin_alike_share_a_pack():
    prefixes = [0, 1, 2, 3] * 4
    [step] = plan_of_tokens(with_prefixes(prefixes), batch_size=16, packs_per_step=4).steps()
    assert sorted([prefixes[row] for row in pack.rows] for pack in step.packs) == [[n] * 4 for n in range(4)]


def test_a_prefix_that_all_share_leaves_every_worker_busy():
    [step] = plan_of_tokens(with_prefixes([0] * 16), batch_size=16, packs_per_step=2).steps()
    assert [len(pack) for pack in step.packs] == [8, 8]


@given(st.lists(st.integers(0, 3), min_size=1, max_size=40), st.integers(1, 12), st.integers(1, 12))
def test_prefixes_change_no_step_and_leave_no_pack_empty(prefixes, batch_size, packs):
    plans = [
        plan_of_tokens(with_prefixes(prefixes, length), batch_size=batch_size, packs_per_step=packs)
        for length in (100, 1)
    ]
    for alike, apart in zip(*(plan.steps() for plan in plans), strict=True):
        rows = [sorted(row for pack in step.packs for row in pack.rows) for step in (alike, apart)]
        assert rows[0] == rows[1]
        assert len(alike.packs) == len(apart.packs)
        assert all(map(len, alike.packs))


def test_swaps_even_out_what_dealing_the_dearest_first_leaves():
    costs = [30, 30, 20, 20, 20]
    assert [sum(costs[place] for place in hand) for hand in balance(costs, 2)] == [60, 60]


def random_rows(count, prefixes, shared, own):
    """Returns rows that each have one of so many prefixes of `shared` tokens, and about `own` tokens after it."""
    draw = np.random.default_rng(0).integers
    starts = draw(50_000, size=(prefixes, shared))
    return [np.append(starts[n % prefixes], draw(50_000, size=own + n % 5)) for n in range(count)]


def tokens_of_the_slower_worker(plan, examples):
    """Counts from the tokens themselves, over all steps, what the busier of two workers computes."""

    def common(one, other):
        return next(place for place, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)

    def computed(pack):
        tokens = [examples[row].tolist() for row in pack.rows]
        return sum(map(len, tokens)) - sum(common(*pair) for pair in pairwise(tokens))

    return sum(
        max(sum(computed(step.packs[place]) for place in step.packs_of(rank, 2)) for rank in range(2))
        for step in plan.steps()
    )


@pytest.mark.parametrize(
    ("batch_size", "prefixes", "shared", "own"),
    [
        pytest.param(8, 1, 880, 55, id="tools"),
        pytest.param(16, 1, 600, 150, id="few-shot"),
        pytest.param(16, 4, 600, 60, id="four sets of shots"),
        pytest.param(128, 1, 1020, 20, id="a prefix that ends just before a mark"),
        pytest.param(8, 1, 7000, 200, id="one story"),
        pytest.param(16, 1, 30, 400, id="a short system prompt"),
    ],
)
def test_the_default_packs_are_nearly_the_best_for_two_workers(batch_size, prefixes, shared, own):
    examples = random_rows(4 * batch_size, prefixes, shared, own)
    default, *others = (
        tokens_of_the_slower_worker(plan_of_tokens(examples, batch_size=batch_size, packs_per_step=packs), examples)
        for packs in (None, 1, 2, 4, 8, 16)
    )
    assert default <= 1.15 * min(others)


@pytest.mark.parametrize(
    ("shared", "own", "on_cpus", "on_gpus"), [(880, 55, 2, 1), (7000, 200, 2, 1), (30, 1500, 8, 4), (0, 935, 8, 2)]
)
def test_only_a_long_prefix_lowers_the_default_packs(shared, own, on_cpus, on_gpus):
    examples = random_rows(32, 1, shared, own)
    assert plan_of_tokens(examples).packs_per_step == on_cpus
    assert plan_of_tokens(examples, pack_tokens=4096).packs_per_step == on_gpus


@pytest.mark.parametrize(("length", "packs"), [(15, 2), (16, 4), (31, 4), (32, 8), (512, 8), (513, 16), (9000, 64)])
def test_unshared_rows_get_their_packs_by_their_tokens(length, packs):
    assert plan_of([length] * 200, batch_size=64).packs_per_step == packs
