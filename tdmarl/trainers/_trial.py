"""A short rollout of a few envs, which measures what a plan can't know from the config."""

import contextlib
import itertools
from dataclasses import dataclass
from typing import NamedTuple

import torch
from tensordict import TensorDictBase
from torchrl.envs import EnvBase
from torchrl.trainers import TrainerHookBase

from tdmarl import keys
from tdmarl._optimization import checked_terms
from tdmarl._utils import attribute_of, check_fits, own_randomness, peak_bytes
from tdmarl.algorithms import Algorithm, OffPolicyAlgorithm, OnPolicyAlgorithm
from tdmarl.collectors import Collector
from tdmarl.comm_models import Graph, Link, SuperAgent, assumptions, kept_norms
from tdmarl.config import Config, build_env, build_policy, entry_factory, env_count, isolated
from tdmarl.data import count
from tdmarl.envs import checked_device, is_vectorised
from tdmarl.errors import UsageError
from tdmarl.masks import flag
from tdmarl.runs import load_sources, saved_paths, with_saved_options
from tdmarl.trainers._assembly import acting_policy, build_stepper
from tdmarl.trainers._evaluation import check_evaluation
from tdmarl.trainers._opponents import SelfPlay
from tdmarl.trainers._stepper import Stepper, checked_metrics
from tdmarl.transforms import rollout_obstacle

_ENVS, _STRIDE, _ROWS = 16, 10, 3
_FIXED_STEPS, _CHANGING_STEPS, _EPISODE_STEPS = 50, 200, 1000
_BYTES_PER_WEIGHT = 16  # in fp32: itself, its gradient, and Adam's two moments


class WorkingBytes(NamedTuple):
    """The peak for each row, while a batch's targets are computed, and during an update."""

    batch: float = 0
    update: float = 0


@dataclass
class Trial:
    """
    Attributes:
        config: with the options that come from other runs.
        envs: in the real run.
        steps: the env steps measured.
        slots: of the groups that learn.
        acting: the mean agents that act in a row.
        episode_length: at least `steps` of one env, if no episode ended.
        stepper: built for the small env.
        acting_bytes: what a step of the policy takes at its peak, for each env.
        working_bytes: by group, the same for each row of a batch and of an update.
        lists_edges: an eager pass finds the neighbours of a large team without all its pairs.
        rollout_obstacle: why the host would look at each step of a compiled run.
    """

    config: Config
    envs: int
    steps: int
    groups: list[str]
    slots: dict[str, int]
    acting: dict[str, float]
    fixed: bool
    episode_length: float
    stepper: Stepper
    row_bytes: float
    weight_bytes: int
    acting_bytes: float
    working_bytes: dict[str, WorkingBytes]
    lists_edges: bool
    rollout_obstacle: str | None
    assumed: list[str]


def run_trial(config: Config) -> Trial:
    for options in map(config.for_group, (None, *config.per_group)):
        weights = sum(a * b for a, b in itertools.pairwise([1, *options.hidden]))
        size = 2 * weights * _BYTES_PER_WEIGHT
        check_fits(size, checked_device(config.device), "the model", "make hidden smaller")
    vectorised = is_vectorised(config.env)
    for entry in config.hooks:
        entry_factory(entry, "hook", TrainerHookBase)
    config = isolated(config)
    with own_randomness(config.seed), contextlib.ExitStack() as stack:
        env = build_env(config, config.seed, at_most=_ENVS if vectorised else 1)
        stack.callback(env.close, raise_if_closed=False)
        config = with_saved_options(config, env) if saved_paths(config) else config
        load_sources(config, env, policy := build_policy(env, config))
        stepper = build_stepper(env, policy, config, False)
        check_evaluation(config, env, policy)
        envs, slots = env.batch_size[0], {g: len(agents) for g, agents in env.group_map.items()}
        slots = {group: n for group, n in slots.items() if group not in policy.fixed_groups}
        acting = SelfPlay(config, env, policy).policy if config.self_play.pool else policy
        flexible = vectorised or config.process_per_env or attribute_of(env, "takes_any_size")
        real_envs = env_count(config) if flexible else envs * max(1, config.workers)
        collector = Collector(env, acting_policy(acting, stepper), frames_per_batch=envs * _STRIDE)
        steps, episodes, totals = 0, 0, dict.fromkeys(slots, 0)
        for number, batch in enumerate(collector, 1):
            added, by_group = count(batch, slots)
            steps, episodes = steps + added, episodes + int(flag(batch[keys.NEXT], keys.DONE).sum())
            totals = {group: totals[group] + by_group[group] for group in slots}
            fixed = all(totals[g] == n * number * batch.numel() for g, n in slots.items())
            wanted = _FIXED_STEPS if fixed else _CHANGING_STEPS
            if config.batch.unit == "episodes" and not episodes:
                wanted = _EPISODE_STEPS
            if number * _STRIDE >= min(wanted, config.frames / real_envs):
                break
        _check_repeatable(policy, batch[:2])
        with torch.no_grad():
            acting_bytes = peak_bytes(lambda: policy(batch[:, -1].copy()), policy.parameters())
        return Trial(
            config=config,
            envs=real_envs,
            steps=steps,
            groups=list(env.group_map),
            slots=slots,
            acting={group: total / steps for group, total in totals.items()},
            fixed=fixed,
            episode_length=steps / (episodes or envs),
            stepper=stepper,
            lists_edges=any(actor.lists_edges for actor in policy.actors.values()),
            rollout_obstacle=rollout_obstacle(env),
            assumed=_assumed(env, policy, config),
            row_bytes=batch.bytes() / batch.numel(),
            weight_bytes=_BYTES_PER_WEIGHT * sum(p.numel() for p in stepper.losses.parameters()),
            acting_bytes=acting_bytes / envs,
            working_bytes={g: _working_bytes(x, batch) for g, x in stepper.algorithms.items()},
        )


def _assumed(env: EnvBase, policy: SuperAgent, config: Config) -> list[str]:
    plain = [group for group in policy.actors if config.for_group(group).encoder is None]
    positions = any(isinstance(part, Graph) and part.follows_env for part in policy.modules())
    positions |= any(isinstance(x, Link) and x.range is not None for x in policy.modules())
    return assumptions(env, plain, positions=positions)


@torch.no_grad()
def _check_repeatable(policy: SuperAgent, batch: TensorDictBase) -> None:
    """Refuse a layer of the user's whose output depends on chance, or on the rest of its batch."""
    for group, actor in policy.actors.items():
        if actor.is_frozen:
            continue
        if any(not norm.track_running_stats for norm in kept_norms(actor)):
            raise UsageError(
                f"a batch norm of group {group!r} keeps no running statistics, so an action would "
                "depend on the other envs and on empty slots; set track_running_stats to True"
            )
        twice = [actor.hidden_features(batch) for _ in range(2 * actor.is_stochastic)]
        if twice and not torch.allclose(twice[0], twice[1], 1e-4, 1e-5, equal_nan=True):
            raise UsageError(
                f"the encoder or channel of group {group!r} gives other outputs for the same "
                "input, so training can't find the probabilities that acting had; draw no random "
                "numbers there unless self.training holds, or use a channel's noise"
            )


def has_known_update(algorithm: Algorithm) -> bool:
    return type(algorithm).update in (OnPolicyAlgorithm.update, OffPolicyAlgorithm.update)


def _working_bytes(algorithm: Algorithm, batch: TensorDictBase) -> WorkingBytes:
    """This runs a user's loss or update too, so that its faults show before any training."""
    if not has_known_update(algorithm):
        if algorithm is algorithm.tied.first and not isinstance(
            algorithm, OnPolicyAlgorithm | OffPolicyAlgorithm
        ):
            checked_metrics(algorithm, algorithm.update(batch.clone()))
        return WorkingBytes()

    weights = [p for each in algorithm.tied for p in each.networks.parameters()]
    rows, length, of_a_batch = batch[:1].copy(), algorithm.tied.sequence_length, 0.0
    if isinstance(algorithm, OnPolicyAlgorithm):
        of_a_batch = peak_bytes(lambda: algorithm.prepare(rows), weights) / rows.numel()
        rows = rows[:, :length] if length else rows.reshape(-1)[-_ROWS:]
    else:
        rows = rows[:, :length] if length else rows.reshape(-1, 1)[-_ROWS:]
        rows.names = None, "time"
        rows.set(keys.WEIGHT, flag(rows, keys.IDLE).new_ones(*rows.shape, 1).float())

    @torch.enable_grad()
    def update() -> None:
        terms = checked_terms(algorithm, rows.clone())
        losses = [x for name, x in terms.items() if name.startswith("loss_") and x.requires_grad]
        if losses and (trained := [p for p in weights if p.requires_grad]):
            torch.autograd.grad(losses, trained, allow_unused=True)

    return WorkingBytes(of_a_batch, peak_bytes(update, weights) / rows.numel())
