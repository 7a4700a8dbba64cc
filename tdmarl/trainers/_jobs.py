"""Training run folders side by side, in processes or on Ray."""

import contextlib
import traceback
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from tdmarl._remote import Lost, Process, RayActor, Remote, connected
from tdmarl.collectors import Workers
from tdmarl.runs import RunFolder
from tdmarl.trainers._assembly import signal_watch
from tdmarl.trainers._train import go_on

Job = tuple[Path, Mapping[str, Any]]  # a run folder, and the options that change as it resumes

_LOOK_SECONDS = 0.5


class _Runner:
    """A worker's object. It pauses its run once the file `pause` exists."""

    def __init__(self, pause: Path) -> None:
        self._pause = pause

    def train(self, path: Path, changes: Mapping[str, Any]) -> dict[str, Any] | str:
        """The last metrics, or in one line what went wrong."""
        run = RunFolder(path)
        try:
            with (
                run.output.open("a", 1, encoding="utf-8") as file,
                contextlib.redirect_stdout(file),
                contextlib.redirect_stderr(file),
            ):
                try:
                    return go_on(run, changes, lambda: "a stop" if self._pause.exists() else None)
                except BaseException:
                    traceback.print_exc()
                    raise
        except (Exception, SystemExit) as error:
            return " ".join(f"{type(error).__name__}: {error}".split())[-300:]


def run_jobs(
    jobs: Sequence[Job], at_once: int, where: Workers, pause: Path
) -> Iterator[tuple[Path, dict[str, Any] | str]]:
    """Each run's last metrics or its error, as it ends. A signal pauses them, and starts no more.

    Workers can't be sent signals on every backend, so they are told by the file `pause`.
    """
    kind: Any = RayActor if where.backend == "ray" else Process
    threads = 1 if where.ray_address else max(1, torch.get_num_threads() // at_once)
    waiting, tasks = deque(jobs), dict[Remote, Path | None]()

    def hire() -> None:
        (worker := kind("its process", threads)).ask(_Runner, pause)
        tasks[worker] = None  # until it answers, as a cluster may have no room for it

    with contextlib.ExitStack() as stack:
        if where.backend == "ray":
            stack.enter_context(connected(where.ray_address, at_once))
        stopped_by = signal_watch(stack)
        pause.unlink(missing_ok=True)
        stack.callback(pause.unlink, missing_ok=True)
        stack.callback(lambda: [worker.kill() for worker in tasks])
        for _ in range(min(at_once, len(jobs))):
            hire()
        while any(tasks.values()) or (waiting and not stopped_by()):
            if stopped_by():
                pause.touch()
            for worker in kind.ready(list(tasks), _LOOK_SECONDS):
                path, is_lost = tasks.pop(worker), False
                try:
                    result = worker.answer()
                except Lost as error:
                    if path is None:
                        raise
                    result, is_lost = str(error), True
                if is_lost or not waiting or stopped_by():
                    worker.kill()
                else:
                    worker.ask("train", *(job := waiting.popleft()))
                    tasks[worker] = job[0]
                if is_lost and waiting:
                    hire()
                if path is not None:
                    yield path, result
