import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tdmarl.losses._n_step import n_step_targets


def targets(rows, n_steps, gamma=0.5, **more):
    """A row is (reward, next value, how the life ends, decides next, real)."""
    reward, value, how, decides, real = zip(*rows, strict=True)
    ends = ([h == kind for h in how] for kind in ("terminated", "truncated"))
    columns = (torch.tensor(c)[:, None] for c in (reward, value, *ends, decides, real))
    target, found = n_step_targets(*columns, gamma=gamma, n_steps=n_steps, starts=len(rows), **more)
    return [t if f else None for t, f in zip(target[:, 0].tolist(), found[:, 0], strict=True)]


@pytest.mark.parametrize(("how", "expected"), [("truncated", 10), ("terminated", 1)])
def test_the_last_observation_counts_only_after_a_truncation(how, expected):
    assert targets([(1.0, 10.0, how, False, True)], 1, gamma=0.9) == [pytest.approx(expected)]


def test_no_return_crosses_into_the_next_life():
    life = [(1.0, 8.0, None, True, True), (2.0, 8.0, "terminated", False, True)]
    later = [(100.0, 16.0, None, True, True)] * 2
    assert targets(life + later, 3) == [2, 2, 100 + 50 + 4, 108]


def test_a_return_goes_on_until_the_agents_next_turn():
    waits, decides = (1.0, 99.0, None, False, True), (4.0, 8.0, None, True, True)
    assert targets([waits, waits, decides, waits], 1) == [3.5, 5, 8, None]


numbers = st.integers(-8, 8).map(float)
rows = st.tuples(
    numbers,
    numbers,
    st.sampled_from([None, None, None, "terminated", "truncated"]),
    st.booleans(),
    st.sampled_from([True] * 5 + [False]),
)


@given(st.lists(rows, min_size=1, max_size=7), st.integers(1, 4))
def test_targets_equal_a_plain_loop(rows, n_steps):
    def by_hand(start):
        total, target = 0, None
        for k, (reward, value, how, decides, real) in enumerate(rows[start:]):
            if not real:
                break
            total += 0.5**k * reward
            if how or decides:
                target = total + (how != "terminated") * 0.5 ** (k + 1) * value
                if how or k + 1 >= n_steps:
                    break
        return target

    assert targets(rows, n_steps) == [by_hand(start) for start in range(len(rows))]


@given(st.lists(rows, min_size=1, max_size=7), st.integers(1, 4))
def test_td_lambda_and_a_bonus_follow_their_recurrence(rows, n_steps):
    def by_hand(t, left):
        if t == len(rows) or not rows[t][4]:
            return None
        reward, value, how, decides, _ = rows[t]
        if how or (decides and left <= 1):
            return reward + 0.5 * value * (how != "terminated")
        later = by_hand(t + 1, left - 1)
        if not decides:
            return None if later is None else reward + 0.5 * later
        return reward + 0.5 * (value if later is None else 0.25 * value + 0.75 * (3 + later))

    got = targets(rows, n_steps, td_lambda=0.75, bonus=torch.full((len(rows), 1), 3.0))
    assert got == [by_hand(start, n_steps) for start in range(len(rows))]
