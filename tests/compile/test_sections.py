"""Substeps that are alike are compiled once."""

import pytest
import torch

from tdmarl import make_env
from tdmarl._compile import Program, Tracer, program, sections
from tdmarl.envs._vmas.checking import follow


@pytest.fixture
def compiled(interpreted, monkeypatch):
    """The code of each graph that is handed to Inductor."""
    found, interpret = [], program.inductor

    def note(module, *rest):
        found.append(module.code)
        return interpret(module, *rest)

    monkeypatch.setattr(program, "inductor", note)
    monkeypatch.setattr(sections, "_WORTH_SAVING", 1)
    return found


def looped(x, turns, cut=lambda: None, in_place=False):
    total = x * 0
    first = total[0]
    for _ in range(turns):
        cut()
        x = x.T.sin() + 1
        total = total.add_(x) if in_place else total + x
    return total * first.exp()


def traced(turns, in_place=False):
    x = torch.rand(3, 3)
    with Tracer() as tracer:
        result = looped(x, turns, tracer.cut, in_place)
    return Program(tracer, [x], [result])


@pytest.mark.parametrize("turns", [5, 50])
def test_more_turns_compile_no_more(turns, compiled):
    x = torch.rand(3, 3)
    torch.testing.assert_close(traced(turns)([x]), [looped(x, turns)])
    assert len(compiled) == 3  # what comes before, a turn, and the last turn with what follows


def test_nothing_is_cut_from_a_later_write_to_it(compiled):
    x = torch.rand(3, 3)
    torch.testing.assert_close(traced(5, in_place=True)([x]), [looped(x, 5, in_place=True)])
    assert len(compiled) == 1


@pytest.mark.slow
def test_with_inductor(monkeypatch):
    monkeypatch.setattr(sections, "_WORTH_SAVING", 1)
    x = torch.rand(3, 3)
    torch.testing.assert_close(traced(5)([x]), [looped(x, 5)])


def test_a_scenario_in_sections_matches_vmas(compiled):
    env = make_env("vmas/reverse_transport", 8, seed=0, compile=True, max_steps=6)
    assert follow(env, 14) == (0, 0)
    assert len(compiled) == 5  # the actions, and four of its five substeps
