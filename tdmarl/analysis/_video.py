"""An episode as a GIF or an MP4."""

import contextlib
import importlib.util
import itertools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torchrl.envs import EnvBase, ExplorationType, set_exploration_type

from tdmarl import keys
from tdmarl._utils import checked_output, own_randomness, replacing
from tdmarl.comm_models import SuperAgent, executing
from tdmarl.errors import UsageError
from tdmarl.runs import load_run
from tdmarl.transforms import frozen_statistics

_MAX_FRAMES = 500
_SHORT, _SLOW_RATE, _RATE = 30, 2, 20  # frames, and frames per second


def checked_video(file: str | Path) -> Path:
    path = checked_output(file, (".gif", ".mp4"))
    if path.suffix.lower() == ".mp4" and not importlib.util.find_spec("imageio_ffmpeg"):
        raise UsageError("an MP4 needs FFmpeg; pip install 'imageio[ffmpeg]', or write a .gif")
    return path


def write_video(run: str | Path, file: Path, *, sample: bool, seed: int, **options: Any) -> None:
    """One episode, or its first 500 steps. `options` are those of `load_run`."""
    import imageio.v3 as imageio

    os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
    env, policy = load_run(run, num_envs=1, seed=seed, **options)
    if getattr(getattr(env, "base_env", env), "needs_render_mode", False):
        env.close()
        options["env_kwargs"] = {**options["env_kwargs"], "render_mode": "rgb_array"}
        try:
            env, policy = load_run(run, num_envs=1, seed=seed, **options)
        except UsageError as error:
            raise UsageError(f"a video needs an env that takes render_mode ({error})") from error
    mode = ExplorationType.RANDOM if sample else ExplorationType.DETERMINISTIC
    with contextlib.closing(env), own_randomness(seed), frozen_statistics(env):  # noqa: SIM117
        with torch.no_grad(), set_exploration_type(mode), executing():
            frames = list(itertools.islice(_frames(env, policy), _MAX_FRAMES + 1))
    rate = _SLOW_RATE if len(frames) <= _SHORT else _RATE
    with replacing(file) as draft:
        if draft.suffix == ".gif":
            imageio.imwrite(draft, frames, duration=1000 / rate, loop=0)
        else:
            imageio.imwrite(draft, frames, plugin="FFMPEG", fps=rate, macro_block_size=2)


def _frames(env: EnvBase, policy: SuperAgent) -> Iterator[np.ndarray]:
    row = env.reset()
    while True:
        try:
            frame = env.render()
        except (AttributeError, NotImplementedError):
            frame = None
        if not isinstance(frame, np.ndarray) or frame.ndim != 3:
            raise UsageError("the env renders no image; have render() return an RGB array")
        yield frame[..., :3].astype(np.uint8)
        if row.get(keys.DONE)[0].item():
            return
        row = env.step_mdp(env.step(policy(row)))
