"""A task in which each agent knows only where another one must go."""

import itertools
from typing import Any

import torch
from torch import Tensor

from tdmarl.tasks._canvas import Canvas
from tdmarl.tasks._task import State, Task, View, check_count

SIDE, STEPS = 5, 9


class GoalSwap(Task):
    """Agent `i` must reach the goal that agent `i + 1` sees. `docs/tasks.md` has the rules."""

    reports_success = True

    position_start = 0

    def __init__(
        self, num_envs: int, seed: int | None, device: torch.device, n_agents: int = 3
    ) -> None:
        check_count("n_agents", n_agents, 2)
        super().__init__(num_envs, seed, device, agents=n_agents, observation=4, action=5)
        self._moves = torch.tensor([[0, 0], [1, 0], [-1, 0], [0, 1], [0, -1]], device=device)

    def initial_state(self) -> State:
        position, goal = self.integers(SIDE, 2, *self.team_shape, 2)
        return {"position": position, "goal": goal}

    def _arrived(self, state: State) -> Tensor:
        return (state["position"] == state["goal"].roll(-1, 1)).all(-1)

    def transition(self, state: State, action: Tensor) -> tuple[Tensor, Any, Any]:
        on_the_way = ~self._arrived(state)
        move = self._moves[action] * on_the_way[..., None]
        state["position"] = (state["position"] + move).clamp(0, SIDE - 1)
        arrived = self._arrived(state)
        over = arrived.all(-1)
        return on_the_way * (2 * arrived - 1), over, ~over & (state["steps"] >= STEPS)

    def observe(self, state: State) -> View:
        cells = torch.cat([state["position"], state["goal"]], -1)
        return View(cells - (SIDE - 1) / 2, self._arrived(state).all(-1))

    def draw(self, state: dict[str, Any]) -> Canvas:
        canvas = Canvas(SIDE, SIDE)
        for x, y in itertools.product(range(SIDE), repeat=2):
            canvas.tile(x, y)
        for i, (x, y) in enumerate(state["goal"]):
            canvas.ring(x, y, colour=(i - 1) % self.team_shape[1])
        for i, (x, y) in enumerate(state["position"]):
            canvas.agent(x, y, colour=i, label=i)
        return canvas
