"""The operators that replace torch's on a CPU give the same results."""

import pytest
import torch
from torch import nn

from tdmarl._compile import Step, cpu, products, run_together, stage
from tdmarl._compile.parts import Parts

pytestmark = pytest.mark.filterwarnings("error:.*(runs eagerly|isn't vectorised)")

SHAPES = [(1, 1, 1), (7, 5, 16), (301, 14, 33), (600, 64, 64), (515, 70, 130), (300, 0, 3)]


def assert_close(got, wanted):
    torch.testing.assert_close(got, wanted.float(), atol=2e-4, rtol=1e-4, equal_nan=True)


@pytest.fixture(params=[1, 3])
def _threads(request):
    usual = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(usual)


def test_the_fast_tanh_is_as_good_as_fp32():
    x = torch.cat([torch.linspace(-12, 12, 100_001), torch.tensor([torch.inf, torch.nan])])
    by_kernel = products.product(x[:, None], torch.ones(1, 1), None, None, 1)[:, 0]
    for got in (cpu.tanh(x), by_kernel):
        torch.testing.assert_close(got, x.tanh(), atol=4e-7, rtol=0, equal_nan=True)
    assert cpu.tanh(x[:-1]).abs().max() <= 1


@pytest.mark.parametrize("shape", [*SHAPES, (64, 1500, 14), (9, 1500, 8), (1, 9, 4), (7, 5, 1)])
@pytest.mark.parametrize("is_turned", [False, True])
def test_the_faster_products_are_products(shape, is_turned):
    a, b, bias = torch.randn(shape[:2]), torch.randn(shape[1:]), torch.randn(shape[2])
    a = a.T.contiguous().T if is_turned else a
    assert_close(cpu.addmm(bias, a, b), a.double() @ b.double() + bias)


@pytest.mark.usefixtures("_threads")
@pytest.mark.parametrize("runs", [(), (2,)])
@pytest.mark.parametrize(("rows", "left", "right"), SHAPES)
def test_the_kernel_equals_torch_in_double_precision(runs, rows, left, right):
    a, weight = torch.randn(*runs, rows, left), torch.randn(*runs, right, left)
    bias, saved = torch.randn(*runs, right), torch.randn(*runs, rows, right).tanh()
    plain = a.double() @ weight.double().mT + bias.unsqueeze(-2)
    wanted = plain, plain.tanh(), plain.relu(), plain * (1 - saved**2), plain * (saved > 0)
    for finish, each in enumerate(wanted):
        for b in (weight.mT, weight.mT.contiguous()):
            assert_close(products.product(a, b, bias, saved, finish), each)
    sums = (saved.double().mT @ a.double()).flatten(-2), saved.double().sum(-2)
    assert_close(products.gradients(saved, a), torch.cat(sums, -1))


@pytest.mark.parametrize("finish", range(3))
def test_a_nan_reaches_its_own_row_and_no_other(finish):
    a = torch.ones(9, 3).index_fill(0, torch.tensor(8), torch.nan)
    got = products.product(a, torch.ones(3, 5), None, None, finish)
    assert got[8].isnan().all()
    assert got[:8].isfinite().all()


def descent(seed):
    """Three steps of gradient descent: the compiled step, its inputs, and the eager outputs."""
    torch.manual_seed(seed)
    layers = nn.Linear(5, 20), nn.Tanh(), nn.Linear(20, 70), nn.ReLU(), nn.Linear(70, 3)
    net, inputs = nn.Sequential(*layers), torch.randn(3, 400, 5)
    first = [p.detach().clone() for p in net.parameters()]

    def function(state, data, given):
        with torch.enable_grad():
            outputs = net(given["x"])
            loss = nn.functional.softplus(outputs).log().square().mean()
            gradients = torch.autograd.grad(loss, list(net.parameters()))
        for parameter, gradient in zip(net.parameters(), gradients, strict=True):
            parameter.detach().sub_(gradient)
        return state, {"outputs": outputs.detach()}

    wanted = torch.stack([function({}, {}, {"x": x})[1]["outputs"] for x in inputs])
    for parameter, value in zip(net.parameters(), first, strict=True):
        parameter.data.copy_(value)
    return Step(function, "it", compile=True, parts=lambda: Parts([net])), {"x": inputs}, wanted


@pytest.mark.slow
@pytest.mark.parametrize("runs", [1, 2])
def test_compiled_layers_train_as_eager_ones_do(runs, monkeypatch):
    monkeypatch.setattr(products, "suits_this_cpu", lambda: True)
    finishes, plan = set(), products._plan_product
    monkeypatch.setattr(products, "_plan_product", lambda *x: finishes.add(x[-1]) or plan(*x))
    cases = [descent(seed) for seed in range(runs)]
    programs = [stage(step.run, {}, by_step=inputs, count=3) for step, inputs, _ in cases]
    got = run_together(programs) if runs > 1 else [cases[0][0].run({}, {}, cases[0][1], 3)]
    for outcome, (*_, wanted) in zip(got, cases, strict=True):
        assert_close(outcome.results["outputs"], wanted)
    assert finishes == set(range(len(products.FINISHES)))
