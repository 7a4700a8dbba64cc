"""Other runs' weights in a run: as a group's start, or as its fixed policy."""

import dataclasses
import re
import sys
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from torchrl.envs import EnvBase

from tdmarl._utils import apply_changes, is_plugin, states_by_transform
from tdmarl.algorithms import MASAC, Algorithm, OffPolicyAlgorithm
from tdmarl.comm_models import Actor, QActor, SuperAgent
from tdmarl.config import (
    AMOUNTS,
    DECLARED,
    Config,
    GroupConfig,
    build_policy,
    guest_lens,
    heads_of,
    heard_by,
    is_run,
    link_of,
    source_transforms,
)
from tdmarl.errors import UsageError, check_choice
from tdmarl.league import Lineup, agents_named
from tdmarl.runs._folder import RunFolder
from tdmarl.runs._migrations import complete_policy, players_without_transforms, with_loss_state
from tdmarl.runs._trust import OF_A_PLAYER, check_trust
from tdmarl.runs._weights import kinds_of, load_actor, load_statistics, misfit, saved_substitutes
from tdmarl.transforms import serve_raw

_OF_THE_MODEL = (
    *("algo", "algo_kwargs", "encoder", "encoder_kwargs", "comm", "comm_kwargs"),
    *("message_size", "message_loss", "rounds", "comm_delay", "defaults_version"),
    *(name for name, by_algo in DECLARED.items() if any(x.fixed for x in by_algo.values())),
)


class _Source:
    """A saved run, as a group of this env sees it. `source` is this run's option `env`."""

    def __init__(
        self, path: str, options: GroupConfig, group: str, env: EnvBase, source: str
    ) -> None:
        self.path, self.run, self._groups = path, RunFolder.holding(path), env.group_map
        self.config, self.state = self.run.read_config(), self.run.read("policy")["policy"]
        complete_policy(self.state, env, is_same_source=self.config.env == source)
        if options.policy:  # a run that only gives its weights has none of its code run
            check_trust(self.run, OF_A_PLAYER)
            self.config = self.run.with_copies(self.config)
        actors = list(self.state["actors"])
        only = actors[0] if len(actors) == 1 else None
        if (name := options.saved_group or self._held(group) or only) is None:
            raise UsageError(f"{path} has no group {group!r}; name one of {actors} as saved_group")
        self.name: str = name
        check_choice("saved_group", self.name, actors)
        self.options, self._group = self.config.for_group(self.name, settle=False), group
        slots = {g: len(self.state["groups"].get(g, self._groups.get(g, ()))) for g in actors}
        each = heard_by(self.name, slots, self.options)
        self.link = link_of(
            self.name, slots, {g: self.config.for_group(g, settle=False) for g in slots}
        )
        self._links = [(g, n) for own in each for n in range(self.options.rounds) for g in own]

    def _held(self, group: str) -> str | None:
        """The saved group of that name, or else the one that had its agents."""
        groups, agents = self.state["groups"], set(self._groups[group])
        held = (g for g in self.state["actors"] if agents <= set(groups.get(g, ())))
        return group if group in self.state["actors"] else next(held, None)

    def _saved_name(self, group: str) -> str | None:
        only = self.name if len(self.state["actors"]) == 1 else None
        return self.name if group == self._group else self._held(group) or only

    def hearing(self) -> dict[str, list[str]]:
        """The options with which this env's groups are heard as the saved ones were."""
        senders = {sender for sender, _ in self._links}
        names = {g: name for g in self._groups if (name := self._saved_name(g)) in senders}
        split = [g for g, name in names.items() if list(names.values()).count(name) > 1]
        split = [g for g in split if names[g] == names[split[0]]]
        as_one = [g for name in self.options.hears_as_one for g in names if names[g] == name]
        return {"hears": list(names), "hears_as_one": as_one or split}

    def width_of(self, group: str) -> int:
        """Of the features that the saved policy's links took from a group of this env."""
        return self.config.for_group(self._saved_name(group), settle=False).hidden[-1]

    def saved_as(self, env: EnvBase) -> dict[str, Any]:
        """The value of that option. A policy that was a guest in its run stays what it was."""
        if self.options.saved_as is not None:
            return self.options.saved_as
        ours = kinds_of(source_transforms(env))
        theirs = self.state["source_transforms"]
        if theirs not in ([], ours):
            raise UsageError(
                f"the env of {self.path} came with the transforms {theirs}, and this one has "
                f"{ours}; build this env with the same ones"
            )
        return {
            "group": self.name,
            "groups": self.state["groups"],
            "env_groups": self.config.groups,
            "source_transforms": bool(theirs),
            "transforms": self.config.transforms,
            "reading": dict(vars(self.config.reading)),
        }

    def statistics(self) -> dict[str, Any]:
        if self.options.saved_as is not None:
            return self.state["lenses"][self.name]
        changes = self.state["changed_transforms"]
        return {"states": states_by_transform(self.state["env"]), "changes": changes}

    def check_layers(self, options: GroupConfig) -> None:
        """Weights fit layers with any activation or heads, but they then compute something else."""
        theirs = self.options if is_plugin(self.options.algo) else self.config.for_group(self.name)
        for name in ("activation", "layer_norm"):
            if (value := getattr(theirs, name)) not in (None, getattr(options, name)):
                raise UsageError(
                    f"the policy of {self.path} was trained with another {name}, so its weights "
                    f"would act differently here; set {name} to {str(value).lower()}"
                )
        if (heads := heads_of(theirs)) and heads_of(options) not in (None, heads):
            raise UsageError(
                f"the channel of {self.path} was trained with {heads} heads, so its weights would "
                f'act differently here; give "heads": {heads} in comm_kwargs'
            )

    def weights_for(self, actor: Actor) -> dict[str, Any]:
        return self._by_link(self.state["actors"][self.name], actor)

    def changes_for(self, actor: Actor) -> dict[str, Any]:
        return self._by_link(self.state["changed_actors"][self.name], actor)

    def _by_link(self, saved: dict[str, Any], actor: Actor) -> dict[str, Any]:
        """Each link gets the entries of the saved one from its senders' group."""
        wanted = [(self._saved_name(link.sender), max(link.round, 0)) for link in actor.links]
        if not (wanted or actor.lens) or not set(wanted) <= set(self._links):
            return saved
        unused = ("links.",) if wanted else ("links.", "mixers.")
        weights = {name: x for name, x in saved.items() if not name.startswith(unused)}
        for number, link in enumerate(wanted):
            for name, x in saved.items():
                if match := re.match(rf"links\.{self._links.index(link)}\.(.*)", name):  # type: ignore[arg-type]
                    weights[f"links.{number}.{match[1]}"] = x
        return weights


def _sources(
    config: Config, env: EnvBase, only: Collection[str] | None = None
) -> dict[str, _Source]:
    """By the name of each group or agent that has one."""
    group_of = {agent: group for group, agents in env.group_map.items() for agent in agents}
    found = {}
    for name in dict.fromkeys((*env.group_map, *config.per_group)) if only is None else only:
        check_choice("group or agent", name, [*env.group_map, *group_of])
        options = config.for_group(name)
        if is_run(path := options.policy) or (path is None and (path := options.init_from)):
            group = name if name in env.group_map else group_of[name]
            found[name] = _Source(str(path), options, group, env, config.env)
    return found


def saved_paths(config: Config) -> list[str]:
    """The runs that it starts from, and then those that play in it."""
    options = [config.for_group(name, settle=False) for name in (None, *config.per_group)]
    starts = [own.init_from for own in options if own.init_from and not own.policy]
    return starts + [str(own.policy) for own in options if is_run(own.policy)]


def with_saved_options(config: Config, env: EnvBase, only: Collection[str] | None = None) -> Config:
    """With the model options of the runs that play in it, so that it opens without them.

    Groups that were one in their saved run are heard as one.
    """
    per_group, sources = dict(config.per_group), _sources(config, env, only)

    def fits(source: _Source, name: str, group: str) -> bool:
        """Whether the substitute for a single agent can hear a group."""
        members = [sources[x].path for x in env.group_map[group] if x in sources]
        host = sources[group].options if group in sources else config.for_group(group)
        is_own = name in env.group_map or source.path in members
        return is_own or source.width_of(group) == host.hidden[-1]

    for name, source in sources.items():
        options, hearing, more = config.for_group(name), source.hearing(), {}
        if options.policy:
            # Any option of a user's algorithm may shape its actor.
            names = DECLARED.keys() - AMOUNTS if is_plugin(source.options.algo) else ()
            more = {n: getattr(source.options, n) for n in (*_OF_THE_MODEL, *sorted(names))}
            more["epochs"], more["link"] = None, dict(vars(source.link))
            heard = [group for group in hearing["hears"] if fits(source, name, group)]
            more["hears"] = heard if options.hears is None else options.hears
            more["saved_as"] = source.saved_as(env)
        if hearing["hears_as_one"] and not options.hears_as_one:
            more["hears_as_one"] = hearing["hears_as_one"]
        per_group |= {name: per_group.get(name, {}) | more} if more else {}
    return dataclasses.replace(config, per_group=per_group).settled()


def load_sources(
    config: Config, env: EnvBase, policy: SuperAgent, only: Collection[str] | None = None
) -> dict[str, Any]:
    """Load the weights of `init_from` and `policy`. Returns the rest, for `start_critics`."""
    actors, rest = saved_substitutes(policy) | policy.actors, dict[str, Any]()
    for name, source in _sources(config, env, only).items():
        if (actor := actors.get(name)) is None:  # another agent's actor plays this one too
            continue
        weights = source.weights_for(actor)
        if not config.for_group(name).policy:
            if source.options.algo == "bc" and isinstance(actor, QActor):
                raise UsageError(
                    f"{source.path} is a clone, which has no Q-values to start from; leave "
                    "init_from out, and give its episodes as demos"
                )
            load_actor(weights, actor)
            source.check_layers(config.for_group(name))
            if not rest:
                load_statistics(source.state["env"], env)
            rest[name] = source.run.read("losses")["losses"].get(source.name, {})
        elif cause := misfit(weights, actor):
            raise UsageError(
                f"the policy of {source.path} doesn't fit {name!r} ({cause}); give a run with the "
                "same spaces, and the same team size if its model depends on that"
            )
        else:
            actor.load_state_dict(weights)
            apply_changes(actor, source.changes_for(actor))
            actor.stop_exploring()
            if actor.lens is not None:
                actor.lens.load_statistics(source.statistics())
    return rest


def restore_transforms_of_players(config: Config, env: EnvBase, policy: SuperAgent) -> None:
    """Give each player that lacks its transforms those of its own run, if that is still there."""
    actors = saved_substitutes(policy) | policy.actors
    for name, actor in players_without_transforms(config, actors).items():
        options = config.for_group(name)
        if RunFolder.holding(path := str(options.policy)).checkpoint():
            source = _Source(path, options, actor.group, env, config.env)
            actor.lens = guest_lens(env, actor.group, source.saved_as(env))
            actor.lens.load_statistics(source.statistics())


def start_critics(saved: Mapping[str, Any], algorithms: Iterable[Algorithm]) -> None:
    for algorithm in (each for each in algorithms if each.group in saved):
        # The lengths of agents' episodes are those of the new run, and the actor's links may be in
        # another order.
        group, own = algorithm.group, algorithm.networks.state_dict()
        is_new = re.compile(r"horizon\.|\blinks\.").search
        weights = {name: x for name, x in saved[group].items() if not is_new(name)}
        weights |= {name: x for name, x in own.items() if is_new(name)}
        weights = with_loss_state(weights, algorithm.networks)
        if not (cause := misfit(weights, algorithm.networks)):
            algorithm.networks.load_state_dict(weights)
        elif algorithm.has_critic or isinstance(algorithm, OffPolicyAlgorithm):
            algorithm.has_new_critic = algorithm.has_critic
            print(f"tdmarl: {_new_critic_note(algorithm, saved[group], cause)}", file=sys.stderr)
        algorithm.explore(0)


def _new_critic_note(algorithm: Algorithm, saved: Collection[str], cause: str) -> str:
    if all(name.startswith("actor.") for name in saved):
        cause = "the saved run has none"
    note = f"group {algorithm.group!r} gets a new critic ({cause})"
    if algorithm.has_critic and algorithm.critic_warmup:
        note += f", which trains alone for {algorithm.critic_warmup} updates"
    if isinstance(algorithm, OffPolicyAlgorithm) and not isinstance(algorithm, MASAC):
        note += "; its updates may undo the saved policy, so prefer mappo or masac to fine-tune"
    return note


def with_players(
    env: EnvBase,
    config: Config,
    policy: SuperAgent,
    players: Mapping[str, Any],
    opponents: Collection[str] | None = None,
) -> Lineup:
    """`policy`, whose actors it shares, with `players` in the place of some groups and agents.

    Each is a value of the option `policy`, or options that hold one. With `opponents`, which is as
    for `Lineup`, the run's own substitutes are left out.
    """
    given = {n: dict(x) if isinstance(x, Mapping) else {"policy": x} for n, x in players.items()}
    kept = {name: own for name, own in config.per_group.items() if name in env.group_map}
    config = dataclasses.replace(config, per_group=kept | given).settled()
    config = with_saved_options(config, env, given)
    load_sources(config, env, other := build_policy(env, config).eval(), given)
    serve_raw(env, other)
    named = set(agents_named(env.group_map, given))
    own: Any = getattr(policy, "substitutes", ()) if opponents is None else ()
    substitutes = [each for each in own if not named.issuperset(each.agents)]
    substitutes += [x for x in getattr(other, "substitutes", ()) if named.issuperset(x.agents)]
    actors = {group: other.actors[group] for group in given if group in other.actors}
    fixed = [*getattr(policy, "fixed_actors", ()), *actors]
    return Lineup(env, (policy.actors | actors).values(), substitutes, fixed, opponents=opponents)
