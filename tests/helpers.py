import contextlib
import json
import signal
import time

import psutil
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tdmarl.collectors import Collector
from tdmarl.runs._folder import RunFolder
from tdmarl.trainers import Metrics


def collect(env, policy, steps):
    """`[envs, steps]` rows, with resets."""
    collector = Collector(env, policy, frames_per_batch=steps * env.batch_size[0])
    return next(iter(collector)).clone()


def gradients(loss, batch):
    """The loss's terms, and the gradient of their sum as one vector."""
    terms = loss(batch)
    total = sum(term for key, term in terms.items() if key.startswith("loss_"))
    trained = [p for p in loss.parameters() if p.requires_grad]
    parts = torch.autograd.grad(total, trained, materialize_grads=True)
    return terms.detach(), torch.cat([part.flatten() for part in parts])


@torch.no_grad()
def nudge(module, by=0.1):
    """Moves the weights away from their start, where ratios are 1 and outputs near 0."""
    for parameter in module.parameters():
        parameter += by * torch.randn_like(parameter)


class HostReads:
    """Records the operations that would make the host wait for a GPU."""

    def __init__(self):
        self.seen = seen = []

        class Operators(TorchDispatchMode):
            def __torch_dispatch__(self, func, types, args=(), kwargs=None):
                name = func.overloadpacket.__name__
                by_mask = name.startswith("index") and any(
                    getattr(index, "dtype", None) == torch.bool
                    for index in (args[1] if isinstance(args[1], list) else ())
                )
                if by_mask or name in ("_local_scalar_dense", "nonzero", "masked_select", "equal"):
                    seen.append(name)
                return func(*args, **(kwargs or {}))

        class Copies(TorchFunctionMode):  # on a CPU, these never reach the dispatcher
            def __torch_function__(self, func, types, args=(), kwargs=None):
                if getattr(func, "__name__", "") in ("tolist", "numpy", "__array__"):
                    seen.append(func.__name__)
                return func(*args, **(kwargs or {}))

        self._modes = Operators(), Copies()

    def __enter__(self):
        for mode in self._modes:
            mode.__enter__()
        return self

    def __exit__(self, *exception):
        for mode in reversed(self._modes):
            mode.__exit__(*exception)


def weights(run, *parts):
    """All numbers of a run's policy and losses, as one vector."""
    leaves = tree_leaves(RunFolder.holding(run).read(*parts or ("policy", "losses")))
    return torch.cat([x.flatten().double() for x in leaves if isinstance(x, torch.Tensor)])


def logged(run):
    """A run's metrics, without those that depend on the clock or on a stop."""
    lines = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    varying = ("seconds", "steps_per_second", "stop_reason")
    return [{key: value for key, value in line.items() if key not in varying} for line in lines]


def interrupt_at(env_steps, monkeypatch, number=signal.SIGINT):
    count = Metrics._count

    def counting(self, batch):
        means = count(self, batch)
        if self._totals["env_steps"] == env_steps:
            signal.raise_signal(number)  # so the next iteration is the last
        return means

    monkeypatch.setattr(Metrics, "_count", counting)


def have_ended(processes, seconds=20):
    """Whether they all end soon. One that nobody has waited for counts as ended."""

    def runs(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    deadline = time.monotonic() + seconds
    while any(map(runs, processes)) and time.monotonic() < deadline:
        time.sleep(0.05)
    return not any(map(runs, processes))
