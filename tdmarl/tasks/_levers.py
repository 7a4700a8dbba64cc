"""The lever game of CommNet."""

from typing import Any

import torch
from gymnasium import spaces
from torch import Tensor

from tdmarl.tasks._canvas import Canvas
from tdmarl.tasks._task import State, Task, View, check_count


class Levers(Task):
    """Strangers must each pull a different lever, at once. `docs/tasks.md` has the rules."""

    reports_success = True

    def __init__(
        self,
        num_envs: int,
        seed: int | None,
        device: torch.device,
        n_agents: int = 5,
        pool: int = 500,
    ) -> None:
        check_count("n_agents", n_agents, 2)
        check_count("pool", pool, n_agents)
        self.pool = pool
        super().__init__(
            num_envs,
            seed,
            device,
            agents=n_agents,
            observation=spaces.Discrete(pool),
            action=n_agents,
        )

    def initial_state(self) -> State:
        envs, agents = self.team_shape
        ids = self.uniform(envs, self.pool).topk(agents).indices
        distinct = self.zeros(envs, dtype=torch.bool)
        return {"ids": ids, "lever": self.zeros(envs, agents), "distinct": distinct}

    def transition(self, state: State, action: Tensor) -> tuple[Tensor, Any, Any]:
        sharers = (action[:, :, None] == action[:, None]).sum(-1)
        state["lever"], state["distinct"] = action.clone(), (sharers == 1).all(-1)
        return 1 / (sharers * self.team_shape[1]), True, False

    def observe(self, state: State) -> View:
        return View(state["ids"], state["distinct"])

    def draw(self, state: dict[str, Any]) -> Canvas:
        canvas = Canvas(self.team_shape[1], 2)
        for i, (name, lever) in enumerate(zip(state["ids"], state["lever"], strict=True)):
            canvas.tile(i, 0)
            x, y = (lever, 0) if state["steps"] else (i, 1)
            canvas.agent(x, y, colour=i, label=name)
        return canvas
