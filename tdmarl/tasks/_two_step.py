"""The two-step game of QMIX."""

from typing import Any

import torch
from torch import Tensor

from tdmarl.tasks._canvas import Canvas
from tdmarl.tasks._task import State, Task, View


class TwoStep(Task):
    """The first agent picks a game, and both play it. `docs/tasks.md` has the rules."""

    reports_success = True

    def __init__(self, num_envs: int, seed: int | None, device: torch.device) -> None:
        super().__init__(num_envs, seed, device, agents=2, observation=5, action=2)
        # By game (none yet, A, B), and by how many agents take action 1.
        self._pay = torch.tensor([[0, 0, 0], [7, 7, 7], [0, 1, 8]], device=device)

    def initial_state(self) -> State:
        return {"game": self.zeros(self.team_shape[0]), "pay": self.zeros(self.team_shape[0])}

    def transition(self, state: State, action: Tensor) -> tuple[Tensor, Any, Any]:
        game = state["game"]
        state["pay"] = self._pay[game, action.sum(-1)]
        state["game"] = game.where(game > 0, 1 + action[:, 0])
        return (state["pay"] / 2)[:, None].expand(self.team_shape), game > 0, False

    def observe(self, state: State) -> View:
        game = self.one_hot(state["game"], 3)[:, None].expand(*self.team_shape, 3)
        who = torch.eye(2, device=self.device).expand(*self.team_shape, 2)
        return View(torch.cat([game, who], -1), state["pay"] == 8)

    def draw(self, state: dict[str, Any]) -> Canvas:
        canvas = Canvas(3, 1)
        for game, name in enumerate(("start", "game A", "game B")):
            paid = game == state["game"] and state["steps"] == 2
            canvas.tile(game, 0, f"{name} pays {state['pay']}" if paid else name)
        for i in range(2):
            canvas.agent(state["game"], 0, colour=i, label=i)
        return canvas
