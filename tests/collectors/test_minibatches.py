import pytest
import torch
from helpers import collect
from hypothesis import given
from hypothesis import strategies as st
from tensordict import TensorDict

from tdmarl import make_env
from tdmarl.collectors import minibatches


def batch_of(mask):
    ids = torch.arange(mask.shape[:2].numel()).view(mask.shape[:2])
    return TensorDict(id=ids, g=TensorDict(mask=mask, batch_size=mask.shape), batch_size=ids.shape)


def sizes(batch, size, **options):
    parts = minibatches(batch, size, unit="agent_steps", **options)
    return [int(part["g", "mask"].sum()) for part in parts]


def test_the_remainder_goes_where_it_is_asked_to():
    batch = batch_of(torch.ones(8, 2048, 100, dtype=torch.bool))
    assert sizes(batch, 64_000, remainder="keep") == [64_000] * 25 + [38_400]
    assert sorted(set(sizes(batch, 64_000))) == [65_500, 65_600]
    with pytest.warns(UserWarning, match="drops 384 of 16384 env steps"):
        assert sizes(batch, 64_000, remainder="drop") == [64_000] * 25
    with pytest.raises(ValueError, match=r"25 minibatches of 64,000 and leave 38,400.* 65,536"):
        sizes(batch, 64_000, remainder="refuse")
    assert len(sizes(batch, 32_768, remainder="refuse")) == 50


@given(
    st.integers(0, 999),
    st.integers(1, 80),
    st.sampled_from(["env_steps", "agent_steps"]),
    st.sampled_from(["spread", "keep"]),
    st.none() | st.integers(1, 9),
)
def test_each_epoch_visits_every_sample_once_in_even_parts(seed, size, unit, remainder, length):
    torch.manual_seed(seed)
    batch = batch_of(torch.rand(3, 11, 6) < torch.rand(3, 11, 1))
    options = {"unit": unit, "remainder": remainder, "sequence_length": length}
    ids, weights = [], []
    for part in minibatches(batch, size, **options):
        real = ~part.get("idle", torch.zeros(*part.shape, 1, dtype=torch.bool))[..., 0]
        assert torch.equal(part["g", "mask"][real], batch.view(-1)["g", "mask"][part["id"][real]])
        assert length is None or (part["id"].diff()[real[:, 1:]] == 1).all()
        ids += part["id"][real].tolist()
        weights.append(int(real.sum() if unit == "env_steps" else part["g", "mask"].sum()))
    assert sorted(ids) == list(range(33))
    even = weights if remainder == "spread" else weights[:-1] or weights
    assert max(even) - min(even) <= (length or 1) * (1 if unit == "env_steps" else 6)


def test_minibatches_stay_even_while_the_traffic_swings():
    batch = collect(make_env("tdmarl/traffic_junction", 32, seed=0), None, 40)
    assert batch["car", "mask"].sum(-1).unique().tolist() == [0, 1, 2, 3, 4, 5]
    by_unit = {
        unit: torch.stack([p["car", "mask"].sum() for p in minibatches(batch, size, 5, unit=unit)])
        for unit, size in (("agent_steps", 256), ("env_steps", 73))
    }
    assert by_unit["agent_steps"].max() - by_unit["agent_steps"].min() <= 1
    assert by_unit["env_steps"].max() - by_unit["env_steps"].min() > 20


def test_the_dropped_remainder_is_not_chosen_by_its_agents():
    mask = torch.ones(1, 100, 4, dtype=torch.bool)
    mask[0, :50, 1:] = False
    with pytest.warns(UserWarning, match="drops"):
        parts = list(minibatches(batch_of(mask), 100, 200, unit="agent_steps", remainder="drop"))
    assert (torch.cat(parts)["id"] < 50).float().mean() == pytest.approx(0.5, abs=0.01)
