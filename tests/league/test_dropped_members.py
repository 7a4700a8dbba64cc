"""A member that is dropped from a pool finishes its games as it began them."""

from tdmarl import make_env
from tdmarl._utils import Watch
from tdmarl.comm_models import Actor, SuperAgent
from tdmarl.league import OpponentPool


def test_a_dropped_member_keeps_what_a_hook_had_set():
    env = make_env("pettingzoo/classic/tictactoe-v3", num_envs=2)
    actor = Actor(env, "player")
    actor.temperature = 1.0
    policy = SuperAgent([actor])
    pool, watch = OpponentPool(env, policy, size=1), Watch(policy)
    for steps, temperature in (10, 0.5), (20, 0.25):
        actor.temperature = temperature
        watch.note()
        assert pool.add(steps)
    assert pool.members[0].actors["player"].temperature == 0.25
    assert pool.retired.actors["player"].temperature == 0.5
