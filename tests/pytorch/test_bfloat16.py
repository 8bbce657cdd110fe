"""PyTorch's bfloat16 tensors, against eager PyTorch."""

import copy

import numpy as np
import pytest

import nncompiler
from tests.compiled import run_bundle
from tests.pytorch.against_eager import compiled, torch, widened

nn, F = torch.nn, torch.nn.functional


def network():
    return nn.Sequential(nn.Conv2d(2, 8, 3), nn.GELU(), nn.Flatten(2), nn.LayerNorm(12), nn.Linear(12, 4))


def assert_as_near(ours, eager, exact):
    """Sums round differently in each implementation, so ours may be as far from float64 as twice eager's."""
    assert ours.dtype == eager.dtype
    assert (ours - exact).norm() <= 2 * (eager - exact).norm()


@pytest.mark.parametrize(("is_autocast", "precision"), [(True, "fp32"), (False, "fp32"), (True, "bf16")])
def test_training(is_autocast, precision):
    dtype = torch.float32 if is_autocast else torch.bfloat16
    model, x, labels = network().to(dtype), torch.randn(6, 2, 5, 6, dtype=dtype), torch.randint(8, (6, 4))

    def train(net, x):
        net.zero_grad()
        with torch.autocast("cpu", enabled=is_autocast):
            y = net(x)
            loss = F.cross_entropy(y, labels)
        loss.backward()
        return y.detach(), torch.cat([parameter.grad.flatten() for parameter in net.parameters()])

    ours = train(compiled(model, precision=precision), x)
    for results in zip(ours, train(model, x), train(widened(model), x.double()), strict=True):
        assert_as_near(*results)


def test_each_operator_rounds_as_in_pytorch():
    def function(x, y):
        z = x.bfloat16()
        return x - z.float(), (z * y + y).t(), y == 0.1, y < x[0, 0], y < x, (z + 300) - 300

    x, y = torch.randn(9, 16), torch.randn(16, 9).bfloat16().t()
    x[0, 0], x[1, :3], y[0, :2] = 0.10015, torch.tensor([torch.nan, torch.inf, 3.4e38]), 0.1
    for ours, eager in zip(compiled(function)(x, y), function(x, y), strict=True):
        torch.testing.assert_close(ours, eager, rtol=0, atol=0, equal_nan=True, check_stride=True)


@pytest.mark.parametrize("is_hooked", [False, True])
def test_a_saved_activation_equals_the_result_that_was_taken_from_it(is_hooked):
    """The gradient of a maximum looks for it among the operands. A hook takes those through the host."""

    def gradient(function):
        with torch.autograd.graph.saved_tensors_hooks(torch.clone if is_hooked else lambda x: x, lambda x: x):
            return torch.autograd.grad(function(x).sum(), x)

    def peak(x):
        return (x * 3).amax(1)

    x = torch.randn(5, 7, dtype=torch.bfloat16, requires_grad=True)
    torch.testing.assert_close(gradient(compiled(peak)), gradient(peak), rtol=0, atol=0)


def test_random_numbers_stay_below_one():
    assert 0.99 < compiled(torch.rand_like)(torch.zeros(8192, dtype=torch.bfloat16)).max() < 1


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_bundle_of_a_bfloat16_module(precision, tmp_path):
    model, x = network().bfloat16().eval(), torch.randn(6, 2, 5, 6)
    nncompiler.compile(model, tmp_path / "bundle", example_inputs=x.bfloat16(), precision=precision)
    (y,) = run_bundle(tmp_path / "bundle", {"input": x.numpy()}).values()
    assert y.dtype == np.float32
    with torch.no_grad():
        exact = copy.deepcopy(model).double()(x.bfloat16().double())
        assert_as_near(torch.tensor(y), model(x.bfloat16()).float(), exact)
