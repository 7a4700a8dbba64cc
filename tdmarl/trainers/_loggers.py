"""A run's TorchRL logger, which goes on from the step that the run resumes at."""

import contextlib
import re
from pathlib import Path

from torchrl.record.loggers import Logger, get_logger

from tdmarl._utils import replacing
from tdmarl.runs import RunFolder


def build_logger(
    kind: str, run: RunFolder, env_steps: int, stack: contextlib.ExitStack
) -> Logger | None:
    if kind == "none":
        return None
    if kind == "csv":  # which flushes each line, and has nothing to close
        for file in list((run.logs / kind).rglob("*.csv")):
            _cut(file, env_steps)
        return get_logger(kind, str(run.logs), kind)
    if kind == "wandb":
        options = {"id": _wandb_id(run.logs)}
        logger = get_logger(kind, str(run.logs), run.path.resolve().name, wandb_kwargs=options)
        stack.callback(logger.experiment.finish)
        return logger
    from tensorboard.compat.proto.event_pb2 import Event, SessionLog

    logger = get_logger(kind, str(run.logs), kind)
    stack.callback(logger.experiment.close)
    restart = Event(session_log=SessionLog(status=SessionLog.START))  # it hides the later steps
    logger.experiment.file_writer.add_event(restart, env_steps + 1)
    return logger


def _cut(file: Path, env_steps: int) -> None:
    *whole, _ = file.read_bytes().split(b"\n")
    steps = (line.partition(b",")[0] for line in whole)
    kept = (x for x, n in zip(whole, steps, strict=True) if not n.isdigit() or int(n) <= env_steps)
    with replacing(file) as draft:
        draft.write_bytes(b"".join(line + b"\n" for line in kept))


def _wandb_id(logs: Path) -> str | None:
    """W&B puts it in the name of each folder that it writes."""
    names = (re.search(r"run-(\d+_\d+)-(.+)", path.name) for path in logs.glob("wandb/*"))
    return max(((name[1], name[2]) for name in names if name), default=(None, None))[1]
