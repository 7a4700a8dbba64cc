"""Evaluating a run as it trains, and judging which of its policies is the best."""

import contextlib
from collections.abc import Mapping
from statistics import mean
from typing import Any

from torchrl.envs import EnvBase
from torchrl.trainers import Trainer

from tdmarl import _ranks as ranks
from tdmarl import keys
from tdmarl._utils import (
    attribute_of,
    closed_on_error,
    derived_seed,
    env_state,
    own_randomness,
    reading_of,
    transforms_of,
)
from tdmarl.analysis import (
    OUTCOMES,
    evaluate_both_ways,
    is_evaluated,
    lineups_against,
    play_against,
    prefixed,
)
from tdmarl.comm_models import SuperAgent
from tdmarl.config import Config, build_eval_env, build_policy
from tdmarl.errors import UsageError, check_choice
from tdmarl.runs import fix_curricula, load_policy, load_statistics, policy_state
from tdmarl.trainers._stepper import is_ending
from tdmarl.transforms import apply_in_view, changes_in_view

_EPISODES_TO_JUDGE = 100
_OF_A_MATCH = *OUTCOMES, "score", "games"


class Evaluation:
    """A source of metrics. It plays the same episodes each time, whatever a curriculum does.

    Of several ranks, the first plays.

    Attributes:
        error: what an evaluation raised. The run then stops after this iteration's checkpoint.
    """

    def __init__(self, config: Config, env: EnvBase, policy: SuperAgent, trainer: Trainer) -> None:
        self._options, self._policy, self._trainer = config.eval, policy, trainer
        self._training_env, self._seed = env, derived_seed(config.seed, "evaluation")
        self.env: Any = None

        def build() -> None:
            with own_randomness(self._seed):
                self.env = build_eval_env(config, self._seed, config.eval.episodes)
            with closed_on_error(self.env):
                self._seats = lineups_against(self.env, config, policy, config.eval.against)

        ranks.by_first(build)
        self._before = trainer.collected_frames
        self.error: Exception | None = None

    def __call__(self) -> dict[str, float]:
        options, now = self._options, self._trainer.collected_frames
        assert options.every is not None
        due, self._before = now // options.every > self._before // options.every, now
        paused = (self._trainer._stop_reason or "").startswith("received")
        if not due and (paused or not is_ending(self._trainer)):
            return {}
        if not (result := ranks.by_first(self._play)) and not is_ending(self._trainer):
            self._trainer.request_stop("received an error from the evaluation")
        return {prefixed("eval", name): value for name, value in result.items()}

    def _play(self) -> dict[str, float]:
        options = self._options
        apply_in_view(transforms_of(self.env), changes_in_view(transforms_of(self._training_env)))
        load_statistics(env_state(self._training_env), self.env)
        fix_curricula(self.env, self._trainer.total_frames)
        how: dict[str, Any] = {"sample": options.sample, "seed": self._seed, "steps": options.steps}
        try:
            result = evaluate_both_ways(self.env, self._policy, options.episodes, **how)
            return result | _by_opponent(
                play_against(self.env, self._seats, options.episodes, **how)
            )
        except Exception as error:
            self.error = error
            return {}

    def close(self) -> None:
        if self.env is not None:
            self.env.close(raise_if_closed=False)


def _by_opponent(results: Mapping[str, Mapping[str, float]]) -> dict[str, float]:
    """`against_NAME/wins` and so on; and `score`, the mean over all."""
    found = {
        f"against_{opponent}/{name}": own[name]
        for opponent, own in results.items()
        for name in _OF_A_MATCH
    }
    return found | ({"score": mean(own["score"] for own in results.values())} if results else {})


def check_evaluation(config: Config, env: EnvBase, policy: SuperAgent) -> None:
    """Refuse an evaluation env that the policy doesn't fit, and a `best_metric` that won't come."""
    if config.eval.env_kwargs:
        with own_randomness(0), contextlib.closing(build_eval_env(config, 0, 1)) as other:
            load_policy(policy_state(other, policy), other, build_policy(other, config))
    names = ["return", "length", *(f"{group}/return" for group in env.group_map)]
    names += [keys.SUCCESS] * (keys.SUCCESS in env.observation_spec.keys())  # noqa: SIM118
    names += ["return_once"] * reading_of(env).team_reward
    names += [f"{keys.INFO}/{name}" for name in attribute_of(env, "info_metrics", ())]
    names += OUTCOMES * config.has_fixed_players
    is_also_sampled = policy.is_stochastic and not config.eval.sample
    played = [*names, *(prefixed("sampled", name) for name in names if is_also_sampled)]
    for opponent in lineups_against(env, config, policy, config.eval.against):
        played += ["score", *(f"against_{opponent}/{name}" for name in _OF_A_MATCH)]
    evaluated = [prefixed("eval", name) for name in played]
    names += ["rating", *OUTCOMES] * bool(config.self_play.pool)
    if config.eval.against and config.eval.every is None:
        raise UsageError("eval.against needs an evaluation; set eval.every")
    if config.best_metric in evaluated and config.eval.every is None:
        raise UsageError(f"best_metric {config.best_metric} needs an evaluation; set eval.every")
    check_choice("best_metric", config.score_metric, [*names, *evaluated])


class BestScore:
    """Follows one metric: each evaluation's, or its mean over 100 or more training episodes."""

    def __init__(self, config: Config) -> None:
        self._metric, self._sign = config.score_metric, 1 if config.best_mode == "max" else -1
        self._is_evaluated = is_evaluated(self._metric)
        self.state: dict[str, Any] = {"score": None, "episodes": 0, "judged": 0, "total": 0.0}

    def is_new_best(self, latest: Mapping[str, Any]) -> bool:
        score, best = self._score(latest), self.state["score"]
        if score is None or (best is not None and self._sign * score < self._sign * best):
            return False
        self.state["score"] = score
        return True

    def _score(self, latest: Mapping[str, Any]) -> float | None:
        if self._is_evaluated:
            return latest.get(self._metric)
        state = self.state
        ended = latest["episodes"] - state["episodes"]
        counted = latest.get(f"{self._metric}_episodes", ended)  # some may lack an info
        state["total"] += (latest[self._metric] or 0) * counted
        state["judged"] += ended - counted
        state["episodes"] = latest["episodes"]
        count = state["episodes"] - state["judged"]
        is_last = state["score"] is None and latest.get("stop_reason") == "env_steps"
        if count < (1 if is_last else _EPISODES_TO_JUDGE):
            return None
        score, state["total"], state["judged"] = state["total"] / count, 0.0, state["episodes"]
        return score
