"""Covering a grid, where each cell pays only the first to reach it."""

from typing import Any

import torch
from torch import Tensor

from tdmarl.tasks._canvas import Canvas
from tdmarl.tasks._task import State, Task, check_count


class Coverage(Task):
    """After Blumenkamp and Prorok, 2020. `docs/tasks.md` has the rules."""

    position_start = 0

    def __init__(
        self,
        num_envs: int,
        seed: int | None,
        device: torch.device,
        n_agents: int = 3,
        side: int = 6,
        vision: int = 1,
        max_steps: int = 16,
    ) -> None:
        for name, value in {"n_agents": n_agents, "side": side}.items():
            check_count(name, value, 2)
        check_count("vision", vision, 0)
        check_count("max_steps", max_steps, 1)
        self._side, self.max_steps = side, max_steps
        width = 3 + (2 * vision + 1) ** 2
        super().__init__(num_envs, seed, device, agents=n_agents, observation=width, action=5)
        self._moves = torch.tensor([[0, 0], [1, 0], [-1, 0], [0, 1], [0, -1]], device=device)
        self._view = torch.cartesian_prod(*[torch.arange(-vision, vision + 1, device=device)] * 2)

    def _cells(self, position: Tensor) -> Tensor:
        return position[..., 0] * self._side + position[..., 1]

    def initial_state(self) -> State:
        position = self.integers(self._side, *self.team_shape, 2)
        return {"position": position, "visited": self._marks(position)}

    def _marks(self, position: Tensor) -> Tensor:
        return self.one_hot(self._cells(position), self._side**2) > 0

    def transition(self, state: State, action: Tensor) -> tuple[Tensor, Any, Any]:
        state["position"] = (state["position"] + self._moves[action]).clamp(0, self._side - 1)
        here = self._marks(state["position"])
        new = here & ~state["visited"].any(1, keepdim=True)
        state["visited"] = state["visited"] | here
        reward = (new / new.sum(1, keepdim=True).clamp(min=1)).sum(-1)
        return reward, state["steps"] >= self.max_steps, False

    def observe(self, state: State) -> Tensor:
        near = state["position"][:, :, None] + self._view
        inside = near.clamp(0, self._side - 1)
        unseen = ~state["visited"].gather(2, self._cells(inside)) & (near == inside).all(-1)
        place = 2 * state["position"] / (self._side - 1) - 1
        time = (state["steps"] / self.max_steps)[:, None, None].expand(*self.team_shape, 1)
        return torch.cat([place, time, unseen], -1)

    def draw(self, state: dict[str, Any]) -> Canvas:
        canvas = Canvas(self._side, self._side)
        for cell in range(self._side**2):
            canvas.tile(*divmod(cell, self._side))
            for i in (i for i, own in enumerate(state["visited"]) if own[cell]):
                canvas.ring(*divmod(cell, self._side), colour=i)
        for i, (x, y) in enumerate(state["position"]):
            canvas.agent(x, y, colour=i, label=i)
        return canvas
