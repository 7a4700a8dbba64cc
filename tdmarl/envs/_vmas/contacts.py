"""VMAS's test for possible contacts, without its branch."""

import contextlib
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from vmas.simulator.core import Sphere, World

from tdmarl._compile import Rewrites, Tracer

_COLLIDES = World.collides.__code__
_PHYSICS = World._apply_vectorized_enviornment_force.__code__


class VmasRewrites(Rewrites):
    """VMAS skips a pair of entities unless they are near each other in some env of the batch.

    The trace keeps every pair, and makes its forces depend on that same test.
    """

    def __init__(self, tracer: Tracer, world: World) -> None:
        super().__init__(tracer)
        self._world = world
        self._near: dict[frozenset[Any], Tensor] = {}

    def _assumes(self, test: Tensor, frame: FrameType, call: str | None = None) -> bool:
        if frame.f_code is not _COLLIDES or frame.f_back is None:
            return super()._assumes(test, frame)
        if frame.f_back.f_code is not _PHYSICS:
            return super()._assumes(test, frame.f_back, "collides")
        pair = frozenset(frame.f_locals[name] for name in _COLLIDES.co_varnames[1:3])
        # Spheres that aren't near have no force between them anyway.
        if not all(isinstance(entity.shape, Sphere) for entity in pair):
            self._near[pair] = test
        return True

    @contextlib.contextmanager
    def on_the_world(self) -> Iterator[None]:
        """For as long as it lasts, two methods of this one world object are wrapped."""
        world = self._world
        apply, join = world.update_env_forces, world._vectorized_joint_constraints

        def apply_if_near(*arguments: Any) -> None:
            near = self._near.pop(frozenset(arguments[::3]), None)
            if near is not None:
                arguments = tuple(
                    torch.where(near, x, 0) if isinstance(x, Tensor) else x for x in arguments
                )
            apply(*arguments)

        def join_wherever(joints: Any) -> None:
            near, self._near = self._near, {}
            join(joints)
            self._near = near

        world.update_env_forces, world._vectorized_joint_constraints = apply_if_near, join_wherever
        try:
            with self:
                yield
        finally:
            del world.update_env_forces, world._vectorized_joint_constraints
