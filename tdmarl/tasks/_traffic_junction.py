"""The easy traffic junction of IC3Net."""

from typing import Any

import torch
from torch import Tensor

from tdmarl.errors import check_range
from tdmarl.tasks._canvas import Canvas
from tdmarl.tasks._task import State, Task, View, check_count

GAS, ROADS = 0, 2


class TrafficJunction(Task):
    """Two one-way roads of `length` cells cross in their middle. `docs/tasks.md` has the rules."""

    reports_success = True

    def __init__(
        self,
        num_envs: int,
        seed: int | None,
        device: torch.device,
        max_cars: int = 5,
        add_rate: float = 0.3,
        length: int = 7,
        max_steps: int = 20,
    ) -> None:
        check_count("max_cars", max_cars, 1)
        check_count("length", length, 3)
        check_count("max_steps", max_steps, 1)
        check_range("add_rate", add_rate, 0, 1)
        self.max_cars, self.add_rate = max_cars, add_rate
        self.length, self.max_steps = length, max_steps
        # A leaver holds its slot for one more row, in which each road may bring a new car.
        slots = [f"car_slot_{i}" for i in range(max_cars + ROADS)]
        super().__init__(
            num_envs,
            seed,
            device,
            agents=slots,
            observation=3 + ROADS * length,
            action=2,
            group="car",
        )

    def initial_state(self) -> State:
        state = {key: self.zeros(*self.team_shape) for key in ("road", "position", "age", "action")}
        nobody = self.zeros(*self.team_shape, dtype=torch.bool)
        return {**state, "living": nobody, "crashed": nobody[:, 0]}

    def transition(self, state: State, action: Tensor) -> tuple[Tensor, Any, Any]:
        taken = state["living"]
        state["position"] = state["position"] + (taken & (action == GAS))
        state["age"], state["action"] = state["age"] + 1, action.clone()
        state["living"] = taken & (state["position"] < self.length)
        for road in range(ROADS):
            room = state["living"].sum(-1) < self.max_cars
            comes = room & (self.uniform(len(taken)) < self.add_rate)
            # A random free slot, so that a slot's number says nothing about its car.
            slot = self.uniform(*self.team_shape).masked_fill(taken, -1).argmax(-1)
            new = self.one_hot(slot, self.team_shape[1]).bool() & comes[:, None]
            for key, value in {"road": road, "position": 0, "age": 0, "action": GAS}.items():
                state[key] = state[key].masked_fill(new, value)
            state["living"], taken = state["living"] | new, taken | new
        collides = state["living"] & (self._cars_in_cell(state) > 1)
        state["crashed"] = state["crashed"] | collides.any(-1)
        reward = (-0.01 * state["age"] - 10 * collides).where(state["living"], 0)
        return reward, False, state["steps"] >= self.max_steps

    def _cell(self, state: State) -> Tensor:
        """A number for each cell; both roads give the junction the same one."""
        position = state["position"]
        cell = position + self.length * state["road"] * (position != self.length // 2)
        return cell.where(state["living"], -1)

    def _cars_in_cell(self, state: State) -> Tensor:
        cell = self._cell(state)
        return ((cell[:, :, None] == cell[:, None]) & state["living"][:, None]).sum(-1)

    def observe(self, state: State) -> View:
        own = torch.stack([state["action"], state["road"], self._cars_in_cell(state)], -1)
        cell = self.one_hot(self._cell(state), ROADS * self.length)
        return View(torch.cat([own, cell], -1), ~state["crashed"])

    def draw(self, state: dict[str, Any]) -> Canvas:
        canvas, middle = Canvas(self.length, self.length), self.length // 2
        for x, y in {c for i in range(self.length) for c in ((i, middle), (middle, i))}:
            canvas.tile(x, y, "crash" if state["crashed"] and x == y else "")
        for i, (road, position) in enumerate(zip(state["road"], state["position"], strict=True)):
            if state["living"][i]:
                x, y = (middle, position) if road else (position, middle)
                canvas.agent(x, y, colour=i, label=i)
        return canvas
