"""The switch riddle of DIAL."""

from typing import Any

import torch
from torch import Tensor

from tdmarl.tasks._canvas import Canvas
from tdmarl.tasks._task import State, Task, View, check_count

ANNOUNCE = 1


class SwitchRiddle(Task):
    """Prisoners must tell when all have been in the room. `docs/tasks.md` has the rules."""

    reports_success = True
    takes_turns = True

    def __init__(
        self, num_envs: int, seed: int | None, device: torch.device, n_agents: int = 3
    ) -> None:
        check_count("n_agents", n_agents, 2)
        self.days = 4 * n_agents - 6
        super().__init__(
            num_envs, seed, device, agents=n_agents, observation=1 + self.days, action=2
        )

    def _visitor(self) -> Tensor:
        envs, agents = self.team_shape
        return self.one_hot(self.integers(agents, envs), agents).bool()

    def initial_state(self) -> State:
        inside, free = self._visitor(), self.zeros(self.team_shape[0], dtype=torch.bool)
        return {"inside": inside, "visited": inside, "free": free}

    def transition(self, state: State, action: Tensor) -> tuple[Tensor, Any, Any]:
        announced = (state["inside"] & (action == ANNOUNCE)).any(-1)
        state["free"] = announced & state["visited"].all(-1)
        state["inside"] = self._visitor()
        state["visited"] = state["visited"] | state["inside"]
        share = announced * (2 * state["free"] - 1) / self.team_shape[1]
        return (
            share[:, None].expand(self.team_shape),
            announced | (state["steps"] >= self.days),
            False,
        )

    def observe(self, state: State) -> View:
        day = self.one_hot(state["steps"], self.days)[:, None].expand(*self.team_shape, -1)
        seen = torch.cat([state["inside"][..., None], day], -1)
        return View(seen, state["free"], state["inside"])

    def draw(self, state: dict[str, Any]) -> Canvas:
        canvas = Canvas(self.team_shape[1], 2)
        canvas.tile(self.team_shape[1] // 2, 0, "free" if state["free"] else "room")
        for i, (inside, visited) in enumerate(zip(state["inside"], state["visited"], strict=True)):
            if visited:
                canvas.ring(i, 1, colour=i)
            canvas.agent(*((self.team_shape[1] // 2, 0) if inside else (i, 1)), colour=i, label=i)
        return canvas
