"""Drawing curves, cross-play and attention."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torchrl.envs import EnvBase, ExplorationType

from tdmarl import keys
from tdmarl._utils import checked_output, own_randomness, replacing
from tdmarl.analysis._crossplay import Crossplay
from tdmarl.analysis._curves import Curve, curves, usual_return
from tdmarl.analysis._link_curves import LINK_AXES, link_curves
from tdmarl.analysis._settings import runs_in
from tdmarl.collectors import Budget, Collector
from tdmarl.comm_models import Attention, SuperAgent
from tdmarl.errors import UsageError, check_range
from tdmarl.masks import blank, present
from tdmarl.runs import load_run
from tdmarl.transforms import frozen_statistics

PICTURES, _NAMED_SLOTS = (".png", ".svg", ".pdf"), 12


@contextlib.contextmanager
def _figure(out: str | Path) -> Iterator[Any]:
    import matplotlib  # which is slow, and only needed here
    from matplotlib.figure import Figure

    path = checked_output(out, PICTURES)
    with matplotlib.rc_context({"text.parse_math": False}):  # names are text, with any $ in them
        yield (figure := Figure(figsize=(6.4, 4), dpi=120, layout="constrained"))
        with replacing(path) as draft:
            figure.savefig(draft)


def plot_curves(
    runs: Sequence[str | Path],
    out: str | Path,
    *,
    x: str,
    y: str | None,
    values: Sequence[float] | None = None,
    episodes: int = 100,
) -> list[Curve]:
    """`x` is a count of training, or a setting of the link, as for `link_curves`."""
    from matplotlib.ticker import EngFormatter

    y = y or usual_return([run.read_config() for run in runs_in(runs)])

    with _figure(out) as figure:
        axes, lines, labels = figure.subplots(), [], []
        drawn = link_curves(runs, x, y, values, episodes) if x in LINK_AXES else curves(runs, x, y)
        for curve in drawn:
            lines += axes.plot(curve.x, curve.y, marker="o" if len(curve.x) < 15 else None)
            colour = lines[-1].get_color()
            axes.fill_between(curve.x, curve.low, curve.high, color=colour, alpha=0.2, linewidth=0)
            labels.append(f"{curve.label} ({curve.runs} run{'s' * (curve.runs > 1)})")
        axes.legend(lines, labels, frameon=False)
        axes.set(xlabel=x.replace("_", " "), ylabel=y)
        title = "Interquartile mean over runs, with its 95% interval"
        if x not in LINK_AXES:
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        elif all(curve.runs == 1 for curve in drawn):
            title = "Mean over episodes, with its 95% interval"
        axes.set_title(title, fontsize="medium")
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.3)
    return drawn


def plot_crossplay(result: Crossplay, out: str | Path) -> None:
    with _figure(out) as figure:
        axes, places = figure.subplots(), range(len(result.players))
        figure.set_size_inches(4 + 0.45 * len(places), 3 + 0.45 * len(places))
        scale = {"vmin": 0, "vmax": 1, "cmap": "RdBu"} if result.ratings else {"cmap": "Blues"}
        label = "the row's score" if result.ratings else "the team's return"
        figure.colorbar(axes.imshow(result.matrix, **scale), label=label)
        axes.set_xticks(places, result.players, rotation=45, ha="right")
        axes.set_yticks(places, result.players)
        box = {"facecolor": "white", "alpha": 0.7, "linewidth": 0, "pad": 1}
        for i, j in itertools.product(places, places):
            axes.text(j, i, f"{result.matrix[i][j]:.3g}", ha="center", size="x-small", bbox=box)


def mean_attention(
    env: EnvBase, policy: SuperAgent, episodes: int
) -> dict[tuple[str, str, str], torch.Tensor]:
    """`[N, M]` by receivers, senders and link: means over heads, and steps with a receiver."""
    links = [link for actor in policy.actors.values() for link in actor.links]
    links = [link for link in links if isinstance(link.channel, Attention) and not link.joins]
    if not links:
        raise UsageError("this policy doesn't attend; train one with --comm attention or graph")
    for actor in policy.actors.values():
        actor.record = True
    budget, mode = Budget(size=episodes, unit="episodes"), ExplorationType.DETERMINISTIC
    with frozen_statistics(env), own_randomness(0):
        batch = next(iter(Collector(env, policy, budget=budget, exploration_type=mode)))
    means = {}
    for link in links:
        agents = batch.get(link.receiver)
        there = present(agents)
        assert there is not None
        total = blank(agents.get((keys.ATTENTION, link.from_name)).mean(-2), there).sum((0, 1))
        steps = there.sum((0, 1)).clamp(min=1)
        means[link.receiver, link.sender, link.from_name] = total / steps[:, None]
    return means


def plot_attention(run: str | Path, out: str | Path, episodes: int) -> None:
    check_range("episodes", episodes, 1)
    with _figure(out) as figure:
        env, policy = load_run(run, num_envs=min(episodes, 16))
        with contextlib.closing(env):
            means = mean_attention(env, policy, episodes)
        columns = min(len(means), 3)
        rows = -(-len(means) // columns)
        figure.set_size_inches(4.8 * columns, 4 * rows)
        for number, ((receiver, sender, name), weights) in enumerate(means.items(), 1):
            axes = figure.add_subplot(rows, columns, number)
            figure.colorbar(axes.imshow(weights.numpy(), vmin=0, cmap="Blues"), label="mean weight")
            axes.set(title=f"{receiver} hears {name}", xlabel="sender", ylabel="receiver")
            for axis, group, turn in ((axes.xaxis, sender, 45), (axes.yaxis, receiver, 0)):
                if len(slots := env.group_map[group]) <= _NAMED_SLOTS:
                    axis.set_ticks(range(len(slots)), slots, rotation=turn, ha="right")
