"""Writing a run's checkpoints and its best policy, and loading them to resume."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from torchrl.checkpoint import GlobalRNGState
from torchrl.trainers import Trainer

from tdmarl._utils import copied, derived_seed, pack
from tdmarl.comm_models import SuperAgent
from tdmarl.config import Config, dump_config
from tdmarl.errors import UsageError
from tdmarl.runs import RunFolder, policy_state
from tdmarl.trainers._evaluation import BestScore
from tdmarl.trainers._metrics import Metrics
from tdmarl.trainers._stepper import Stepper, is_ending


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
        self._saved_at, self._config_text = -math.inf, dump_config(config)
        self._best = BestScore(config)
        self.after_saving: list[Callable[[RunFolder], None]] = []
        self._unsaved: tuple[int, dict[str, Any]] | None = None

    def _weights(self) -> dict[str, Any]:
        losses = {g: each.networks.state_dict() for g, each in self._stepper.algorithms.items()}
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
        if self._best.is_new_best(latest):
            self._unsaved = latest["env_steps"], copied(self._weights())
        due = latest["seconds"] - self._saved_at >= self._config.checkpoint_seconds
        if due or is_ending(self._trainer):
            self.save()

    def save_unless_saved(self) -> None:
        if self._metrics.latest.get("seconds", -math.inf) > self._saved_at:
            self.save()

    def save(self) -> None:
        steps = self._trainer.collected_frames
        hooks = {name: hook.state_dict() for name, hook in self._hooks().items()}
        own = {
            "env_steps": steps,
            "config": self._config_text,
            "best": self._best.state,
            "random": GlobalRNGState().state_dict(),
        }
        parts = self._weights() | {"training": own | {"hooks": hooks}}
        with self._run.writing():
            if self._unsaved is not None:
                self._run.best.write(self._unsaved[0], pack(self._unsaved[1]))
            self._run.checkpoints.write(steps, parts)
            for write in self.after_saving:
                write(self._run)
        self._saved_at, self._unsaved = self._metrics.latest["seconds"], None

    def load(self, saved: Mapping[str, Any], say: Callable[[str], None]) -> None:
        training, collector = saved["training"], self._trainer.collector
        try:
            for group, algorithm in self._stepper.algorithms.items():
                algorithm.networks.load_state_dict(saved["losses"][group])
            for name, hook in self._hooks().items():
                if name in training["hooks"]:  # a stop rule may be new
                    hook.load_state_dict(training["hooks"][name])
        except (LookupError, RuntimeError, ValueError) as error:
            if "config" in training:  # so it is known to fit
                raise
            cause = " ".join(str(error).split())[:200]
            raise UsageError(
                f"the checkpoint doesn't fit {self._run.config} ({cause}); undo any edit to it"
            ) from error
        for group, algorithm in () if "config" in training else self._stepper.algorithms.items():
            saved_lr = algorithm.optimizer.param_groups[0].get("initial_lr", algorithm.lr)
            if saved_lr != self._config.for_group(group).lr:
                raise UsageError(f"lr was edited in {self._run.config}; set it back to {saved_lr}")
        self._trainer.collected_frames = steps = training["env_steps"]
        self._best.state, self._saved_at = training["best"], self._metrics.latest["seconds"]
        if collector.restarted:
            collector.set_seed(derived_seed(self._config.seed, steps))
            say("the episodes that were under way couldn't be saved, and start anew")
        streams = GlobalRNGState()
        # The GPUs' streams are taken over only if there are as many GPUs in use.
        now, then = streams.state_dict(), training["random"]
        fits = {key: v for key, v in then.items() if key in now and len(v) == len(now[key])}
        streams.load_state_dict(now | fits)
