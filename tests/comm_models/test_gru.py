import pytest
import torch
from torch import nn

from tdmarl.comm_models._gru import gru_sequence


def plain(cell, inputs, state, keeps, acts):
    outputs, states = [], []
    for x, keep, act in zip(inputs.expand(*keeps.shape, -1), keeps, acts, strict=True):
        state = state.where(keep[..., None], 0)
        outputs.append(cell(x.flatten(0, 1), state.flatten(0, 1)).view_as(state))
        states.append(state := outputs[-1].where(act[..., None], state))
    return torch.stack(outputs), torch.stack(states)


@pytest.mark.parametrize("slots", [1, 3])
def test_values_and_gradients_are_those_of_a_plain_loop(slots):
    cell = nn.GRUCell(5, 5).double()
    inputs = torch.randn(9, 2, slots, 5, dtype=torch.float64, requires_grad=True)
    start = torch.randn(2, 3, 5, dtype=torch.float64, requires_grad=True)
    (keeps, acts), weights = torch.rand(2, 9, 2, 3) < 0.7, torch.randn(9, 2, 3, 5)

    def results(function):
        outputs, states = function(cell, inputs, start, keeps, acts)
        wanted = [inputs, start, *cell.parameters()]
        return outputs, states, *torch.autograd.grad((outputs * weights).sum(), wanted)

    torch.testing.assert_close(results(gru_sequence), results(plain))
