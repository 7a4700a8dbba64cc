"""What `--compile auto` chooses, and how a run's iterations are then carried out."""

from collections.abc import Mapping

from tdmarl._compile import has_compiler
from tdmarl._optimization import is_plain_adam
from tdmarl._utils import is_plugin
from tdmarl.config import Config, is_run
from tdmarl.envs import is_jax, is_known_to_compile
from tdmarl.trainers._group_plans import GroupPlan
from tdmarl.trainers._trial import Trial, has_known_update

# Compiling takes about a minute. It saves about 3 ms for each step of all envs and for each update,
# and more in large batches.
_CALLS, _ENV_STEPS = 20_000, 2_000_000


def reason_not_to_compile(config: Config, envs: int, groups: Mapping[str, GroupPlan]) -> str | None:
    """Why `auto` leaves a run eager, or `None` if it compiles it. No timing enters this.

    A user's own code may read Python values that a graph can't follow, so its author must ask.
    """
    options = [config.for_group(group) for group in (None, *config.per_group)]
    parts = [name for own in options for name in (own.algo, own.encoder, own.comm) if name]
    calls = config.frames // envs + sum(own.updates for own in groups.values())
    reasons = {
        "the env isn't a task, a JAX env or a VMAS scenario that is known to compile": (
            not is_known_to_compile(config.env)
        ),
        "the run has parts or hooks of your own": config.hooks or any(map(is_plugin, parts)),
        "a saved policy plays in it": any(is_run(own.policy) for own in options),
        "the run is too short to gain": calls < _CALLS and config.frames < _ENV_STEPS,
        "no C++ compiler is installed": not has_compiler(),
    }
    return next((reason for reason, holds in reasons.items() if holds), None)


def compiled_path(config: Config, trial: Trial) -> str:
    """What makes the host wait for the device, or take the updates one by one."""
    algorithms, batch = trial.stepper.algorithms.values(), config.batch
    ends_with_episodes = batch.unit == "episodes" or batch.until_episode_end
    waits = {
        f"at each step, as {trial.rollout_obstacle}": trial.rollout_obstacle,
        "at each step, for JAX": is_jax(config.env),
        "at each step, as the batch ends with episodes": ends_with_episodes,
        "to count the agent steps of a batch": batch.unit == "agent_steps" or batch.min_per_group,
        "for the batches of the workers": config.workers,
        "to rate the pool": config.self_play.pool,
        "after each epoch, for target_kl": any(
            getattr(each, "target_kl", None) is not None for each in algorithms
        ),
    }
    single = {
        "as the algorithm has its own update": not all(map(has_known_update, algorithms)),
        "as the optimiser isn't Adam": not all(is_plain_adam(x.optimizer) for x in algorithms),
        "for policy_delay": any(getattr(each, "policy_delay", 1) != 1 for each in algorithms),
        "if a hook goes round each optimiser step": config.hooks,
    }
    path = "the host waits for no step and no update, if the env compiles"
    if reasons := [reason for reason, holds in waits.items() if holds]:
        path = f"the host waits {', and '.join(reasons)}"
    if reasons := [reason for reason, holds in single.items() if holds]:
        path += f"; updates are made one by one, which is slower, {', and '.join(reasons)}"
    return path
