import hypothesis.strategies as st
import pytest
import torch
from hypothesis import given

from tdmarl.losses import gae

EMPTY, WAITS, ACTS = range(3)


def plain_target(t, steps, gamma, lmbda):
    """The λ-return from step `t` of one slot, by its recursive definition."""
    _, reward, next_value, end = steps[t]
    if end == "terminated":
        return reward
    if end == "truncated" or t + 1 == len(steps) or steps[t + 1][0] == EMPTY:
        return reward + gamma * next_value
    later = plain_target(t + 1, steps, gamma, lmbda)
    if steps[t + 1][0] == WAITS:
        return reward + gamma * later
    return reward + gamma * ((1 - lmbda) * next_value + lmbda * later)


def column(slots, read, dtype):
    return torch.tensor([[read(step) for step in steps] for steps in slots], dtype=dtype).T


numbers = st.floats(-10, 10)
ends = st.sampled_from([None, None, None, "terminated", "truncated"])


def schedules(states):
    step = st.tuples(st.sampled_from(states), numbers, numbers, ends)
    return st.integers(1, 8).flatmap(
        lambda n: st.lists(st.lists(step, min_size=n, max_size=n), min_size=1, max_size=3)
    )


@given(schedules([EMPTY, WAITS, ACTS, ACTS]), st.floats(0, 1), st.floats(0, 1))
def test_targets_equal_a_plain_loop_whatever_the_empty_slots_hold(slots, gamma, lmbda):
    state = column(slots, lambda step: step[0], torch.long)
    reward, next_value = (
        column(slots, lambda step, i=i: step[i], torch.double).where(state != EMPTY, torch.nan)
        for i in (1, 2)
    )
    value = torch.randn_like(reward).where(state == ACTS, torch.inf)
    advantage, target = gae(
        reward,
        value,
        next_value,
        column(slots, lambda step: step[3] == "terminated", torch.bool),
        column(slots, lambda step: step[3] == "truncated", torch.bool),
        gamma=gamma,
        lmbda=lmbda,
        alive=state != EMPTY,
        mask=state == ACTS,
    )
    for slot, steps in enumerate(slots):
        for t, step in enumerate(steps):
            expected = plain_target(t, steps, gamma, lmbda) if step[0] == ACTS else 0
            baseline = value[t, slot].item() if step[0] == ACTS else 0
            assert target[t, slot].item() == pytest.approx(expected, abs=1e-9)
            assert advantage[t, slot].item() == pytest.approx(expected - baseline, abs=1e-9)


@given(schedules([ACTS]), st.floats(0, 1), st.floats(0, 1))
def test_advantages_equal_the_textbook_sum_of_td_errors(slots, gamma, lmbda):
    reward, value = (column(slots, lambda step, i=i: step[i], torch.double) for i in (1, 2))
    terminated = column(slots, lambda step: step[3] == "terminated", torch.bool)
    truncated = column(slots, lambda step: step[3] == "truncated", torch.bool)
    next_value = value.roll(-1, 0).where(~truncated, 3.0)
    advantage, _ = gae(reward, value, next_value, terminated, truncated, gamma=gamma, lmbda=lmbda)
    running = torch.zeros(len(slots), dtype=torch.double)
    for t in reversed(range(len(reward))):
        error = reward[t] + gamma * next_value[t] * ~terminated[t] - value[t]
        running = error + gamma * lmbda * running * ~(terminated[t] | truncated[t])
        torch.testing.assert_close(advantage[t], running)


@pytest.mark.parametrize(
    ("terminated", "truncated", "expected"), [(False, True, 10), (True, False, 1), (True, True, 1)]
)
def test_only_a_truncation_bootstraps(terminated, truncated, expected):
    one, flags = torch.ones(1, 1), torch.tensor([[[terminated]], [[truncated]]])
    _, target = gae(one, one, 10 * one, *flags, gamma=0.9, lmbda=0.5)
    assert target.item() == pytest.approx(expected)


def test_vtrace_by_hand():
    """Weights 0.5, 1 and 0.25; TD errors 1.8, 2.7 and 3.6; gamma 0.9."""
    reward, value, next_value, ratio = torch.tensor(
        [[1, 2, 3], [1, 2, 3], [2, 3, 4], [0.5, 2, 0.25]]
    ).unsqueeze(-1)
    no = torch.zeros(3, 1, dtype=torch.bool)
    advantage, target = gae(reward, value, next_value, no, no, gamma=0.9, lmbda=1, ratio=ratio)
    # 0.25 * 3.6 = 0.9; 2.7 + 0.9 * 0.9 = 3.51; 0.5 * (1.8 + 0.9 * 3.51) = 2.4795
    torch.testing.assert_close(advantage.flatten(), torch.tensor([2.4795, 3.51, 0.9]))
    torch.testing.assert_close(target.flatten(), torch.tensor([3.4795, 5.51, 3.9]))
