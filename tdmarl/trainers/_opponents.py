"""The Trainer hook of self-play."""

from collections.abc import Mapping
from typing import Any

from torchrl.envs import EnvBase
from torchrl.trainers import Trainer

from tdmarl.comm_models import SuperAgent
from tdmarl.config import Config
from tdmarl.league import Lineup, OpponentPool
from tdmarl.runs import RunFolder, policy_state


class SelfPlay:
    """Keeps a run's pool up to date.

    Attributes:
        policy: the learner, with the pool's members on the other sides.
    """

    def __init__(self, config: Config, env: EnvBase, policy: SuperAgent) -> None:
        options, self._env = config.self_play, env
        self._every = options.every or max(1, config.frames // (2 * options.pool))
        self.pool = OpponentPool(env, policy, options.pool, options.sampling, config.sides)
        substitutes = [*getattr(policy, "substitutes", ()), self.pool]
        fixed = getattr(policy, "fixed_actors", ())
        self.policy, self._learner = Lineup(env, policy.actors.values(), substitutes, fixed), policy

    def register(self, trainer: Trainer) -> None:
        def add() -> None:
            if trainer.collected_frames // self._every > max(self.pool.steps) // self._every:
                self.pool.add(trainer.collected_frames)

        trainer.register_module("self_play", self)
        trainer.register_op("pre_steps_log", self.pool.record)
        trainer.register_op("post_steps", add)

    def metrics(self) -> dict[str, float]:
        return {"rating": self.pool.rating, "pool": len(self.pool.steps)}

    def write_members(self, run: RunFolder) -> None:
        """As checkpoints of their own, for `eval` and `crossplay`."""
        state, written = policy_state(self._env, self._learner), run.pool.keep_only(self.pool.steps)
        for steps, rating, member in zip(
            self.pool.steps, self.pool.ratings, self.pool.members, strict=False
        ):
            if steps not in written:
                own = {"actors": policy_state(self._env, member)["actors"], "rating": rating}
                run.pool.write(steps, {"policy": state | own, "losses": {}})

    def state_dict(self) -> dict[str, Any]:
        pool = {"weights": self.pool.state_dict(), "standings": self.pool.standings()}
        return pool | {"every": self._every}  # its default follows frames, which may change

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.pool.load_state_dict(state["weights"])
        self.pool.load_standings(state["standings"])
        self._every = state["every"]
