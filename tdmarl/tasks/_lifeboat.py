"""A task that is only solved if an agent cares about the team after it has left."""

from typing import Any

import torch
from torch import Tensor

from tdmarl.tasks._canvas import Canvas
from tdmarl.tasks._task import State, Task, View, check_count

JUMP = 1


class Lifeboat(Task):
    """The boat only arrives if its one heavy agent jumps early. `docs/tasks.md` has the rules."""

    reports_success = True

    def __init__(
        self,
        num_envs: int,
        seed: int | None,
        device: torch.device,
        n_agents: int = 3,
        steps: int = 6,
    ) -> None:
        check_count("n_agents", n_agents, 2)
        check_count("steps", steps, 2)
        self.steps = steps
        super().__init__(num_envs, seed, device, agents=n_agents, observation=3, action=2)

    def initial_state(self) -> State:
        envs, agents = self.team_shape
        heavy = self.one_hot(self.integers(agents, envs), agents).bool()
        return {"heavy": heavy, "in_time": self.zeros(envs, dtype=torch.bool)}

    def transition(self, state: State, action: Tensor) -> tuple[Tensor, Any, Any]:
        state["living"] = aboard = state["living"] & (action != JUMP)
        light = ~(aboard & state["heavy"]).any(-1)
        state["in_time"] = state["in_time"] | light & (state["steps"] <= self.steps // 2)
        arrives = state["steps"] >= self.steps
        prize = 5 * (arrives & state["in_time"]) * aboard.sum(-1)
        return aboard * (0.1 + prize[:, None]), arrives | ~aboard.any(-1), False

    def observe(self, state: State) -> View:
        voyage = torch.stack([state["steps"] / self.steps, state["in_time"]], -1)
        parts = state["heavy"][..., None], voyage[:, None].expand(*self.team_shape, 2)
        saved = state["in_time"] & (state["living"] == ~state["heavy"]).all(-1)
        return View(torch.cat(parts, -1), saved)

    def draw(self, state: dict[str, Any]) -> Canvas:
        canvas = Canvas(self.team_shape[1], 2)
        for i, (aboard, heavy) in enumerate(zip(state["living"], state["heavy"], strict=True)):
            canvas.tile(i, 0)
            canvas.agent(i, int(not aboard), colour=i, label="heavy" if heavy else i)
        return canvas
