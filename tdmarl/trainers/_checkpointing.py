"""Writing a run's checkpoints and its best policy, and loading them to resume."""

import math
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
from tensordict import TensorDictBase
from torchrl.checkpoint import GlobalRNGState
from torchrl.trainers import Trainer

from tdmarl import _ranks as ranks
from tdmarl._utils import (
    attribute_of,
    copied,
    derived_seed,
    forbids_some,
    on_cpu,
    pack,
    seed_everything,
)
from tdmarl.comm_models import SuperAgent
from tdmarl.config import Config, dump_config
from tdmarl.errors import UsageError
from tdmarl.runs import RunFolder, complete_checkpoint, policy_state, refusing_edits
from tdmarl.trainers._evaluation import BestScore
from tdmarl.trainers._metrics import Metrics
from tdmarl.trainers._stepper import Stepper, is_ending

STEPPER = "optimization_stepper"


class CheckpointHook:
    """Writes all that the Trainer's hooks hold, after the metrics of an iteration.

    A replay's new rows go into a file of their own, which later checkpoints name too. Such a
    checkpoint is written beside the training, unless it is the first or the last. Rank 0 writes
    for all ranks.
    """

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
        self._saved_at, self._config_text = -math.inf, dump_config(run.with_originals(config))
        self._best = BestScore(config)
        self._gives_masks = attribute_of(trainer.collector.env, "gives_masks", True)
        self.after_saving: list[Callable[[RunFolder], None]] = []
        self._unsaved: tuple[int, dict[str, Any]] | None = None
        self._segments: dict[str, int] = {}  # the replay's files, and the row after each one's last
        self._named_before: set[str] = set()
        self._writer, self._writing = ThreadPoolExecutor(1), list[Future[None]]()
        stepper.saves_replay = False

    def _weights(self) -> dict[str, Any]:
        losses = {g: each.networks.state_dict() for g, each in self._stepper.algorithms.items()}
        return {"policy": policy_state(self._trainer.collector.env, self._policy), "losses": losses}

    def _hooks(self) -> dict[str, Any]:
        return {"collector": self._trainer.collector, **self._trainer._modules}

    def after_iteration(self, batch: TensorDictBase) -> None:
        latest = self._metrics.latest
        for group, actor in self._policy.actors.items():
            if not (actor.has_met_masks or self._gives_masks):  # an export must then take them
                actor.has_met_masks = any(ranks.gathered(forbids_some(batch.get(group))))
            if latest.get(f"{group}/grad_norm", 0) is None:
                raise UsageError(
                    f"the gradients of group {group!r} stopped being finite by env step "
                    f"{latest['env_steps']}; check the env for NaN or inf, or lower lr"
                )
        if self._best.is_new_best(latest):
            self._unsaved = latest["env_steps"], copied(self._weights())
        if all(each.done() for each in self._writing):
            self.wait()
        due = latest["seconds"] - self._saved_at >= self._config.checkpoint_seconds
        if due or is_ending(self._trainer):
            may_lag = self._saved_at >= 0 and not is_ending(self._trainer)
            self.save(beside=may_lag and self._stepper.replay is not None)

    def save_unless_saved(self) -> None:
        if self._metrics.latest.get("seconds", -math.inf) > self._saved_at:
            self.save()

    def wait(self) -> None:
        """For the checkpoint that is being written. Raises what that did."""
        while self._writing:
            self._writing.pop().result()

    def close(self) -> None:
        self._writer.shutdown()

    def _of_this_rank(self, steps: int, losses: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
        """Its state, and its new files of the replay."""
        hooks = {name: hook.state_dict() for name, hook in self._hooks().items()}
        own: dict[str, Any] = {"hooks": hooks, "random": GlobalRNGState().state_dict()}
        if torch.device(self._config.device).type == "cuda":
            own["own_gpu"] = torch.cuda.get_rng_state(self._config.device)
        files = {}
        if (replay := self._stepper.replay) is not None and len(replay):
            since = max(self._segments.values(), default=0)
            if replay.written > since:
                files[name := f"{steps:012d}-{ranks.rank()}.pt"] = replay.rows_since(since)
                self._segments[name] = replay.written
            oldest = replay.written - len(replay)
            self._segments = {name: end for name, end in self._segments.items() if end > oldest}
            own |= {"replay": replay.state_without_rows(), "segments": dict(self._segments)}
        if ranks.rank():  # the rest is the same as rank 0's
            del hooks[STEPPER]["learners"]
            own["losses"] = {
                group: {name: x for name, x in state.items() if name.endswith("_extra_state")}
                for group, state in losses.items()
            }
        return (on_cpu(own) if ranks.rank() else own), files

    def save(self, *, beside: bool = False) -> None:
        self.wait()
        steps, parts = self._trainer.collected_frames, self._weights()
        each = ranks.to_first(self._of_this_rank(steps, parts["losses"]))
        best, self._unsaved, self._saved_at = self._unsaved, None, self._metrics.latest["seconds"]
        if ranks.rank():
            return
        first, *others = states = [own for own, _ in each]
        common = {"env_steps": steps, "config": self._config_text, "best": self._best.state}
        parts["training"] = first | common | {"other_ranks": others}
        files = {name: rows for _, own in each for name, rows in own.items()}
        named = {name for own in states for name in own.get("segments", ())}
        needed, self._named_before = named | self._named_before, named

        best = best and (best[0], pack(best[1]))

        def write(parts: Mapping[str, Any]) -> None:
            """It may touch no GPU, as a capture of a CUDA graph forbids that to every thread."""
            with self._run.writing():
                if best is not None:
                    self._run.best.write(*best)
                self._run.replay.write(files)
                self._run.checkpoints.write(steps, parts)
                self._run.replay.keep_only(needed)

        if beside:
            self._writing.append(self._writer.submit(write, on_cpu(parts)))
        else:
            write(parts)
        with self._run.writing():
            for more in self.after_saving:
                more(self._run)

    def load(self, saved: Mapping[str, Any], say: Callable[[str], None]) -> None:
        """`saved` is this rank's of `for_ranks`."""
        training, collector = saved["training"], self._trainer.collector
        algorithms, hooks = self._stepper.algorithms, self._hooks()
        with refusing_edits(training, self._config, self._run.config, algorithms):
            complete_checkpoint(saved, collector.env, algorithms, lambda x: hooks[x].state_dict())
            for group, algorithm in algorithms.items():
                algorithm.networks.load_state_dict(saved["losses"][group])
            for name, hook in hooks.items():
                if name in training["hooks"]:  # a stop rule may be new
                    hook.load_state_dict(training["hooks"][name])
        if saved["replay"]:
            device = next(self._stepper.losses.parameters()).device
            self._stepper.replay.load_state_dict(saved["replay"], device)
        self._segments, self._named_before = training.get("segments", {}), saved["named"]
        self._trainer.collected_frames = steps = training["env_steps"]
        self._best.state, self._saved_at = training["best"], self._metrics.latest["seconds"]
        purpose = (steps, ranks.rank()) if ranks.rank() else steps
        if collector.restarted:
            collector.set_seed(derived_seed(self._config.seed, purpose))
            say("the episodes that were under way couldn't be saved, and start anew")
        seed_everything(derived_seed(self._config.seed, (purpose, "policy")))
        streams = GlobalRNGState()
        # The GPUs' streams are taken over only if there are as many GPUs in use.
        now, then = streams.state_dict(), training["random"]
        fits = {key: v for key, v in then.items() if key in now and len(v) == len(now[key])}
        streams.load_state_dict(now | fits)
        # After a restart, a rank may have another GPU than before.
        if training.get("own_gpu") is not None and self._config.device.startswith("cuda"):
            torch.cuda.set_rng_state(training["own_gpu"].clone(), self._config.device)
