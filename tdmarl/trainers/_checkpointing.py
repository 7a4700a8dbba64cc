"""Hooks of a run that evaluate it, keep its best policy, and write its checkpoints."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from torchrl.checkpoint import GlobalRNGState
from torchrl.envs import EnvBase
from torchrl.trainers import Trainer

from tdmarl._utils import derived_seed, own_randomness, pack
from tdmarl.analysis import evaluate
from tdmarl.comm_models import SuperAgent
from tdmarl.config import Config, build_env
from tdmarl.errors import UsageError
from tdmarl.runs import RunFolder, policy_state
from tdmarl.trainers._metrics import Metrics
from tdmarl.trainers._stepper import Stepper, is_ending

_EPISODES_TO_JUDGE = 100


class Evaluation:
    """A source of metrics. It plays the same episodes each time."""

    def __init__(self, config: Config, env: EnvBase, policy: SuperAgent, trainer: Trainer) -> None:
        self._options, self._policy, self._trainer = config.eval, policy, trainer
        self._training_env, self._seed = env, derived_seed(config.seed, "evaluation")
        with own_randomness(self._seed):
            self.env = build_env(config, self._seed, at_most=config.eval.episodes)
        self._before = trainer.collected_frames

    def __call__(self) -> dict[str, float]:
        options, now = self._options, self._trainer.collected_frames
        assert options.every is not None
        due, self._before = now // options.every > self._before // options.every, now
        paused = (self._trainer._stop_reason or "").startswith("received")
        if not due and (paused or not is_ending(self._trainer)):
            return {}
        self.env.load_state_dict(self._training_env.state_dict())
        result = evaluate(
            self.env, self._policy, options.episodes, sample=options.sample, seed=self._seed
        )
        names = (key.rpartition("/") for key in result)
        return {f"{g}{slash}eval_{name}": result[g + slash + name] for g, slash, name in names}


class CheckpointHook:
    """Writes all that the Trainer's hooks hold, after the metrics of an iteration."""

    def __init__(
        self,
        run: RunFolder,
        config: Config,
        trainer: Trainer,
        stepper: Stepper,
        policy: SuperAgent,
        metrics: Metrics,
    ) -> None:
        self._run, self._config, self._trainer = run, config, trainer
        self._stepper, self._policy, self._metrics = stepper, policy, metrics
        self._saved_at = -math.inf
        self._best: dict[str, Any] = {"score": None, "episodes": 0, "judged": 0, "total": 0.0}
        self._unsaved: tuple[int, dict[str, Any]] | None = None

    def _weights(self) -> dict[str, Any]:
        losses = {g: each.loss.state_dict() for g, each in self._stepper.learners.items()}
        return {"policy": policy_state(self._trainer.collector.env, self._policy), "losses": losses}

    def _hooks(self) -> dict[str, Any]:
        return {"collector": self._trainer.collector, **self._trainer._modules}

    def after_iteration(self, batch: object) -> None:
        latest = self._metrics.latest
        for group in self._policy.actors:
            if latest.get(f"{group}/grad_norm", 0) is None:
                raise UsageError(
                    f"the gradients of group {group!r} stopped being finite by env step "
                    f"{latest['env_steps']}; check the env for NaN or inf, or lower lr"
                )
        score, best = self._score(latest), self._best["score"]
        if score is not None and (best is None or score >= best):
            self._best["score"] = score
            self._unsaved = latest["env_steps"], pack(self._weights())
        due = latest["seconds"] - self._saved_at >= self._config.checkpoint_seconds
        if due or is_ending(self._trainer):
            self.save()

    def _score(self, latest: Mapping[str, Any]) -> float | None:
        """The evaluation's return; without one, the mean of each 100 or more training episodes."""
        if self._config.eval.every is not None:
            return latest.get("eval_return")
        best = self._best
        best["total"] += (latest["return"] or 0) * (latest["episodes"] - best["episodes"])
        best["episodes"] = latest["episodes"]
        count = best["episodes"] - best["judged"]
        last_chance = best["score"] is None and latest.get("stop_reason") == "env_steps"
        if count < (1 if last_chance else _EPISODES_TO_JUDGE):
            return None
        score, best["total"], best["judged"] = best["total"] / count, 0.0, best["episodes"]
        return score

    def save_unless_saved(self) -> None:
        if self._metrics.latest.get("seconds", -math.inf) > self._saved_at:
            self.save()

    def save(self) -> None:
        steps = self._trainer.collected_frames
        hooks = {name: hook.state_dict() for name, hook in self._hooks().items()}
        own = {"env_steps": steps, "best": self._best, "random": GlobalRNGState().state_dict()}
        parts = self._weights() | {"training": own | {"hooks": hooks}}
        with self._run.writing():
            if self._unsaved is not None:
                self._run.best.write(*self._unsaved)
            self._run.checkpoints.write(steps, parts)
        self._saved_at, self._unsaved = self._metrics.latest["seconds"], None

    def load(self, saved: Mapping[str, Any], say: Callable[[str], None]) -> None:
        training, collector = saved["training"], self._trainer.collector
        for group, learner in self._stepper.learners.items():
            learner.loss.load_state_dict(saved["losses"][group])
        for name, hook in self._hooks().items():
            if name in training["hooks"]:  # a stop rule may be new
                hook.load_state_dict(training["hooks"][name])
        self._trainer.collected_frames = steps = training["env_steps"]
        self._best, self._saved_at = training["best"], self._metrics.latest["seconds"]
        if collector.restarted:
            collector.set_seed(derived_seed(self._config.seed, steps))
            say("the episodes that were under way couldn't be saved, and start anew")
        streams = GlobalRNGState()
        # The GPUs' streams are taken over only if there are as many GPUs in use.
        now, then = streams.state_dict(), training["random"]
        fits = {key: v for key, v in then.items() if key in now and len(v) == len(now[key])}
        streams.load_state_dict(now | fits)
