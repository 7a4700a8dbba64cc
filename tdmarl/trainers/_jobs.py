"""Training run folders side by side, in processes or on Ray."""

import contextlib
from collections import deque
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from tdmarl._compile import run
from tdmarl._remote import Lost, Process, RayActor, Remote, connected
from tdmarl.collectors import Workers
from tdmarl.runs import trusting
from tdmarl.trainers._assembly import signal_watch
from tdmarl.trainers._seeds import Job, Result, train_one, train_together

_LOOK_SECONDS = 0.5


class _Runner:
    """A worker's object. It pauses its runs once the file `pause` exists."""

    def __init__(self, pause: Path) -> None:
        self._pause = pause

    def train(self, jobs: Sequence[Job]) -> list[Result]:
        def pause() -> str | None:
            return "a stop" if self._pause.exists() else None

        with trusting(True):  # the sweep has checked, and this machine may know none of the code
            if len(jobs) == 1:
                return [run(train_one(jobs[0], pause, to_file=True))]
            return train_together(jobs, pause, to_files=True)


def run_jobs(
    programs: Sequence[Sequence[Job]], at_once: int, where: Workers, pause: Path
) -> Iterator[tuple[Path, Result]]:
    """Each run's last metrics or its error, as it ends. A signal pauses them, and starts no more.

    The jobs of one program are vectorised. Workers can't be sent signals on every backend, so they
    are told by the file `pause`.
    """
    kind: Any = RayActor if where.backend == "ray" else Process
    threads = 1 if where.ray_address else max(1, torch.get_num_threads() // at_once)
    waiting, tasks = deque(programs), dict[Remote, Sequence[Job]]()

    def hire() -> None:
        (worker := kind("its process", threads)).ask(_Runner, pause)
        tasks[worker] = ()  # until it answers, as a cluster may have no room for it

    with contextlib.ExitStack() as stack:
        if where.backend == "ray":
            stack.enter_context(connected(where.ray_address, at_once))
        stopped_by = signal_watch(stack)
        pause.unlink(missing_ok=True)
        stack.callback(pause.unlink, missing_ok=True)
        stack.callback(lambda: [worker.kill() for worker in tasks])
        for _ in range(min(at_once, len(programs))):
            hire()
        while any(tasks.values()) or (waiting and not stopped_by()):
            if stopped_by():
                pause.touch()
            for worker in kind.ready(list(tasks), _LOOK_SECONDS):
                jobs, is_lost = tasks.pop(worker), False
                try:
                    results = worker.answer()
                except Lost as error:
                    if not jobs:
                        raise
                    results, is_lost = [str(error)] * len(jobs), True
                if is_lost or not waiting or stopped_by():
                    worker.kill()
                else:
                    tasks[worker] = waiting.popleft()
                    worker.ask("train", tasks[worker])
                if is_lost and waiting:
                    hire()
                yield from ((path, results[i]) for i, (path, _) in enumerate(jobs))
