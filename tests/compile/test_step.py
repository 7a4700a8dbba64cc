"""A traced step does what a plain loop over its function does, alone and beside other runs."""

import pytest
import torch
from torch import nn

from tdmarl._compile import Parts, Step, require, run_together, stage
from tdmarl._compile.step import Work
from tdmarl._optimization.adam import adam_step, start_moments

pytestmark = pytest.mark.filterwarnings("error:.*isn't (compiled|vectorised)")


class Leaky(nn.Module):
    """It has state of each kind: a weight, a buffer, a tensor that is replaced, and numbers."""

    def __init__(self):
        super().__init__()
        self.weight, self.rate, self.power = nn.Parameter(torch.rand(3)), 0.5, 2
        self.register_buffer("total", torch.zeros(3))
        self._last = {"x": torch.zeros(3)}

    @torch.no_grad()
    def forward(self, state, data, given):
        x = self.rate * state["x"] * self.weight + given["scale"] * data["offset"] + torch.rand(3)
        self.total += x**self.power
        self.weight.mul_(0.9)
        change, self._last["x"] = x - self._last["x"], x
        return {"x": x}, {"change": change}


def play(seed, is_traced, count=4):
    """A program that makes three rounds of steps, and changes the numbers between them."""
    torch.manual_seed(seed)
    part, state, data = Leaky(), {"x": torch.ones(3)}, {"offset": torch.rand(3)}
    step, found = Step(part, "it", compile="trace", parts=lambda: Parts(tunable=[part])), []
    for part.rate, part.power in (0.5, 2), (0.25 + seed / 10, 2), (0.25, 3):
        scales = torch.arange(float(count)) + seed
        if is_traced:
            outcome = yield from stage(step.run, state, data, {"scale": scales}, count)
            state = outcome.state
            found += outcome.results["change"]
        for scale in () if is_traced else scales:
            state, results = part(state, data, {"scale": scale})
            found.append(results["change"])
    assert len(step._graphs) == 2 * is_traced  # a new float needs no new graph
    return torch.hstack([state["x"], part.total, part.weight.detach(), *found, torch.rand(1)])


@pytest.fixture
def batched(monkeypatch):
    """The numbers of runs and of steps in each call."""
    calls, outputs = [], Work.outputs

    def noting(self, inputs, counts, runs=None):
        calls.append((runs, counts))
        return outputs(self, inputs, counts, runs)

    monkeypatch.setattr(Work, "outputs", noting)
    return calls


def test_each_run_gets_what_a_plain_loop_would_give_it(batched, eager_draws):
    cases = (0, 4), (1, 4), (2, 2)
    got = run_together([play(seed, True, count) for seed, count in cases])
    assert batched == [(3, [2, 4])] * 3
    torch.testing.assert_close(got, run_together([play(seed, False, n) for seed, n in cases]))


def test_a_guard_or_an_error_in_one_run_leaves_the_others_alone():
    table = torch.arange(8.0)

    def look_up(state, data, given):
        i = state["i"] + 1
        return {"i": i}, {"x": table.index_select(0, i) * (-1 if i == 5 else 1)}

    def program(start):
        step = Step(look_up, "it", compile="trace")
        step.graph({"i": torch.tensor([0])})
        try:
            outcome = yield from stage(step.run, {"i": torch.tensor([start])}, count=4)
        except (IndexError, RuntimeError):
            return "beyond the table"
        return step.miss if outcome is None else outcome.results["x"].flatten().tolist()

    fine, branching, beyond = run_together([program(start) for start in (0, 2, 5)])
    assert (fine, beyond) == ([1, 2, 3, 4], "beyond the table")
    assert "branches on a tensor's value at test_step.py" in branching


def test_a_failed_guard_changes_nothing():
    total = torch.zeros(())

    def add(state, data, given):
        require(total < 3)
        total.add_(state["x"].add_(1))
        return state, {}

    step, x = Step(add, "it", compile="trace"), torch.zeros(())
    assert step.run({"x": x}, count=3) is None
    assert (total, x) == (0, 0)
    assert step.run({"x": x}, count=2).state["x"] == 2
    assert (total, x) == (3, 0)


def test_a_python_counter_ends_tracing_and_is_left_as_it_was():
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self._calls = 0

        def forward(self, state, data, given):
            self._calls += 1
            return {"x": state["x"] * self._calls}, {}

    step = Step(part := Counting(), "it", compile="trace", parts=lambda: Parts([part]))
    with pytest.warns(match="it isn't compiled.*changes the Python value _calls"):
        assert step.run({"x": torch.ones(1)}) is None
    assert part._calls == 0


def test_a_users_class_attribute_and_property_are_followed():
    class Scale:
        factor, _shift = 2, 0

        @property
        def shift(self):
            return self._shift

        def __call__(self, state, data, given):
            return {"x": state["x"] * self.factor + self.shift}, {}

    step, found = Step(part := Scale(), "it", compile="trace", parts=lambda: Parts([part])), []
    for Scale.factor, part._shift in (2, 0), (3, 0), (3, 1):
        found.append(step.run({"x": torch.ones(())}).state["x"].item())
    assert found == [2, 3, 4]


@pytest.mark.parametrize(
    ("kind", "decay"), [(torch.optim.Adam, 0), (torch.optim.Adam, 0.1), (torch.optim.AdamW, 0.1)]
)
def test_adam_in_plain_operators_is_torchs(kind, decay):
    ours, theirs = (nn.Parameter(torch.linspace(-1, 1, 5)) for _ in range(2))
    own, stock = (kind([p], 0.1, weight_decay=decay) for p in (ours, theirs))
    start_moments(own)
    for theirs.grad in torch.randn(6, 5):
        adam_step(own, {ours: theirs.grad})
        stock.step()
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(own.state_dict()["state"], stock.state_dict()["state"])
