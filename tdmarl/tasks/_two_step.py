"""The two-step game of QMIX."""

from typing import Any

import torch
from torch import Tensor

from tdmarl.tasks._canvas import Canvas
from tdmarl.tasks._task import State, Task, View


class TwoStep(Task):
    """The first agent picks a game, and both play it. `docs/tasks.md` has the rules."""

    def __init__(self, num_envs: int, seed: int | None, device: torch.device) -> None:
        super().__init__("agents", 2, 5, 2, num_envs, seed, device)
        # By game (none yet, A, B), and by how many agents take action 1.
        self._pay = torch.tensor([[0, 0, 0], [7, 7, 7], [0, 1, 8]], device=device)

    def _start(self) -> State:
        return {"game": self._zeros(self._shape[0]), "pay": self._zeros(self._shape[0])}

    def _advance(self, state: State, action: Tensor) -> tuple[Tensor, Any, Any]:
        game = state["game"]
        state["pay"] = self._pay[game, action.sum(-1)]
        state["game"] = game.where(game > 0, 1 + action[:, 0])
        return (state["pay"] / 2)[:, None].expand(self._shape), game > 0, False

    def _view(self, state: State) -> View:
        game = self._one_hot(state["game"], 3)[:, None].expand(*self._shape, 3)
        who = torch.eye(2, device=self.device).expand(*self._shape, 2)
        return View(torch.cat([game, who], -1), state["pay"] == 8)

    def _draw(self, state: dict[str, Any]) -> Canvas:
        canvas = Canvas(3, 1)
        for game, name in enumerate(("start", "game A", "game B")):
            paid = game == state["game"] and state["steps"] == 2
            canvas.tile(game, 0, f"{name} pays {state['pay']}" if paid else name)
        for i in range(2):
            canvas.agent(state["game"], 0, colour=i, label=i)
        return canvas
