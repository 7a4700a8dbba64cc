"""What runs of earlier formats began with, and so keep."""

import contextlib
from collections.abc import Iterator
from typing import Any

from tdmarl.comm_models import QActor
from tdmarl.losses import DDPGLoss, MAPPOLoss, QLoss, SACLoss, TDLoss

# A run stores every option. One that it lacks is younger than the run, which keeps these values.
BEFORE_THE_OPTION = {
    "standardize_reward": False,
    "clip_separately": False,
    "cut_traces": False,
    "layer_norm": False,
    "td_lambda": 1.0,
    "replay.beta_end": None,
    "defaults_version": 2,
}

_OF_A_TD_LOSS = {"n_steps": 1, "tau": 0.01, "td_lambda": 1.0, "standardize_reward": False}
_DEFAULTS_OF_FORMAT_2: dict[Any, dict[str, Any]] = {
    MAPPOLoss: {"entropy_coeff": 0.01, "fixed_horizon": False},
    **dict.fromkeys((TDLoss, SACLoss, DDPGLoss), _OF_A_TD_LOSS),
    QLoss: _OF_A_TD_LOSS | {"cut_traces": False},
    QActor: {"layer_norm": False},
}


@contextlib.contextmanager
def defaults_of(version: int) -> Iterator[None]:
    """Within this, a user's algorithm builds the parts that it built when its run began."""
    with contextlib.ExitStack() as stack:
        for kind, defaults in _DEFAULTS_OF_FORMAT_2.items() if version < 3 else ():
            present = kind.__init__.__kwdefaults__
            stack.callback(present.update, dict(present))
            present.update(defaults)
        yield


def migrate(options: dict[str, Any], text: str, version: int) -> None:
    """Bring the parsed options of a run up to date. `text` is its config file."""
    groups = {None: options, **options["per_group"]}
    # Before standardize_reward was an option, Q critics ignored critic_memory.
    for group, own in () if "\nstandardize_reward:" in text else groups.items():
        has_memory = own.get("critic_memory", options["critic_memory"]) != "none"
        if has_memory and own.get("algo", options["algo"]) in ("masac", "maddpg"):
            for heir in () if group else options["per_group"].values():
                heir.setdefault("critic_memory", options["critic_memory"])
            own["critic_memory"] = "none"
    # This was the default, under which rivals trained each other's senders.
    for own in groups.values() if version < 3 else ():
        if own.get("comm_credit") == "listener":
            own["comm_credit"] = "auto"
