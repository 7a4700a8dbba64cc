import pytest
import torch
from helpers import collect
from tensordict import TensorDict
from torchrl.collectors import Collector as StockCollector
from torchrl.envs import PettingZooWrapper
from toy_envs import Scripted, Turns

from tdmarl import make_env
from tdmarl.transforms import ActEvery, DeriveMasks, DropAgents

pytestmark = pytest.mark.filterwarnings("ignore:PettingZoo in TorchRL is tested")

FLAGS = [("a", key) for key in ("alive", "mask", "is_init", "terminated", "truncated")]


class Lenient(Scripted):
    def step(self, actions):
        return super().step({agent: actions[agent] for agent in self.agents})


@pytest.mark.parametrize("source", [Lenient, Turns])
def test_a_stock_env_gets_the_masks_of_our_own_adapter(source):
    options = {"group_map": {"a": ["a_0", "a_1"]}, "use_mask": True, "done_on_any": False}
    env = PettingZooWrapper(source(), **options).append_transform(DeriveMasks())
    rows = next(iter(StockCollector(env, frames_per_batch=8, total_frames=8)))
    expected = collect(make_env(source), None, 8)[0]
    assert (rows.select(*FLAGS) == expected.select(*FLAGS)).all()
    assert (rows["next"].select(*FLAGS) == expected["next"].select(*FLAGS)).all()
    assert rows["collector", "traj_ids"].unique_consecutive(return_counts=True)[1].tolist() == [
        4,
        4,
    ]


def test_masks_follow_the_envs_own_signals():
    lives = [(agent, 0, 6, "truncated") for agent in ("a_0", "a_1")]

    def away_at_2_and_3(agents):
        step, number = agents["observation"].unbind(-1)
        return (number == 0) | (step < 2) | (step > 3)

    derive = DeriveMasks(alive=away_at_2_and_3, acts=lambda a: a["observation"][..., 0] != 5)
    env = make_env(Scripted, lives=lives).append_transform(derive)
    second = env.rollout(9)["next", "a"][0, :, 1].select(*(key for _, key in FLAGS))
    assert {key: value.flatten().int().tolist() for key, value in second.items()} == {
        "alive": [1, 1, 0, 1, 1, 1],
        "mask": [1, 0, 0, 1, 0, 0],
        "is_init": [0, 0, 0, 1, 0, 0],
        "terminated": [0, 1, 0, 0, 0, 0],
        "truncated": [0, 0, 0, 0, 0, 1],
    }


def test_the_team_size_follows_a_schedule_from_episode_to_episode():
    env = make_env("vmas/navigation", 2, seed=0, max_steps=3, collisions=False)
    env = env.append_transform(DropAgents(team_size=lambda env_steps: 1 + env_steps // 4))
    batch = collect(env, None, 8)
    assert batch["agents", "mask"].sum(-1).tolist() == [[1, 1, 1, 2, 2, 2, 4, 4]] * 2
    assert not batch["next", "agents"][~batch["agents", "mask"]].any()
    env.transform.team_size = 1
    env.rollout(2)
    speeds = [bool(agent.state.vel.any()) for agent in env.raw_env.agents]
    assert speeds == [True, False, False, False]


def test_agents_are_dropped_at_their_rates_but_never_the_last():
    env = make_env("vmas/simple_spread", 2000, seed=0, n_agents=4, max_steps=50)
    rows = env.append_transform(DropAgents(p=0.2, p_step=0.1, seed=0)).rollout(30)
    mask, left = rows["agents", "mask"], rows["next", "agents", "truncated"][..., 0]
    assert mask[:, 0].float().mean() == pytest.approx(0.8, abs=0.02)
    assert left[:, 0].sum() / mask[:, 0].sum() == pytest.approx(0.1, abs=0.02)
    assert mask.sum(-1).min() == 1
    assert torch.equal(mask[:, 1:], (mask & ~left)[:, :-1])


def test_a_reset_of_one_env_leaves_the_others_teams_alone():
    env = make_env("vmas/simple_spread", 50, seed=0).append_transform(DropAgents(p=0.5))
    first = env.reset()
    again = env.reset(first.clone().set("_reset", (torch.arange(50) < 25)[:, None]))
    after = env.rand_step(again)["next"]
    assert torch.equal(after["agents", "alive"], again["agents", "alive"])
    assert torch.equal(after["agents", "alive"][25:], first["agents", "alive"][25:])
    assert not torch.equal(after["agents", "alive"][:25], first["agents", "alive"][:25])


def test_a_slow_group_repeats_its_decision_and_starts_each_episode_afresh():
    lives = [("fast_0", 0, 7, "truncated"), ("slow_1", 0, 7, "truncated")]
    env = make_env(Scripted, lives=lives).append_transform(ActEvery("slow", 3))
    script = iter([1, 0, 0, 0, 1, 1, 1, 0, 1])

    def policy(row):
        action = torch.tensor([[next(script)]])
        return row.update(TensorDict({("slow", "action"): action, ("fast", "action"): action}))

    batch = collect(env, policy, 9)
    assert batch["slow", "mask"].flatten().int().tolist() == [1, 0, 0, 1, 0, 0, 1, 1, 0]
    assert [step["slow_1"] for step in env.raw_envs[0].received] == [1, 1, 1, 0, 0, 0, 1, 0, 0]
    assert batch["slow", "alive"].all()
    assert batch["fast", "mask"].all()
