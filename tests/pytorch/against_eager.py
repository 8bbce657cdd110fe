"""Run a model through the backend, and through eager PyTorch in float64. Without torch, importing this skips."""

import copy

import pytest

torch = pytest.importorskip("torch", reason="PyTorch is not installed: run `make test-torch`")

TOLERANCE = 1e-4


def compiled(model, dynamic=None, **options):
    return torch.compile(model, backend="nncompiler", fullgraph=True, dynamic=dynamic, options=options)


def widened(value):
    """A copy in float64."""
    if isinstance(value, torch.nn.Module):
        return copy.deepcopy(value).double()
    if not isinstance(value, torch.Tensor):
        return value
    return (
        value.detach()
        .to(torch.float64 if value.is_floating_point() else None, copy=True)
        .requires_grad_(value.requires_grad)
    )


def assert_close(actual, expected, what="", tolerance=TOLERANCE, scale=0.0):
    """A tensor that should vanish by cancelling is held to the tolerance of one whose norm is `scale`."""
    assert actual.shape == expected.shape, what
    if not expected.is_floating_point():
        assert actual.dtype == expected.dtype, what
        assert torch.equal(actual, expected), what
        return
    actual, expected = actual.detach().double(), expected.detach().double()
    is_finite = expected.isfinite()
    torch.testing.assert_close(actual[~is_finite], expected[~is_finite], equal_nan=True, msg=what)
    norm = expected[is_finite].norm()
    error, norm = (actual - expected)[is_finite].norm(), scale if norm < 1e-9 * scale else norm
    assert error <= tolerance * norm, f"{what} has an error of {error / norm:.1e}"


def assert_all_close(actual, expected, tolerance=TOLERANCE):
    assert actual.keys() == expected.keys()
    scale = max(float(x.detach().nan_to_num(0, 0, 0).norm()) for x in expected.values() if x.is_floating_point())
    for name in expected:
        assert_close(actual[name], expected[name], name, tolerance, scale)


def run_both_ways(model, inputs):
    """Outputs, gradients and buffers by name, for output gradients that are the same on every call."""
    is_module = isinstance(model, torch.nn.Module)
    result = model(*inputs)
    outputs = list(result) if isinstance(result, tuple | list) else [result]
    found = {f"output {number}": y for number, y in enumerate(outputs)}
    named = [(f"input {number}", x) for number, x in enumerate(inputs) if isinstance(x, torch.Tensor)]
    named += [(name.removeprefix("_orig_mod."), x) for name, x in model.named_parameters()] if is_module else []
    leaves = {name: x for name, x in named if x.requires_grad}
    if roots := [y for y in outputs if y.requires_grad]:
        random = torch.Generator().manual_seed(1)
        seeds = [torch.randn(y.shape, generator=random).to(y.dtype) for y in roots]
        gradients = torch.autograd.grad(roots, list(leaves.values()), seeds, materialize_grads=True)
        found |= {f"gradient of {name}": gradient for name, gradient in zip(leaves, gradients, strict=True)}
    return found | ({name.removeprefix("_orig_mod."): x for name, x in model.named_buffers()} if is_module else {})


def assert_matches_eager(model, *inputs, tolerance=TOLERANCE, **options):
    expected = run_both_ways(widened(model), list(map(widened, inputs)))
    assert_all_close(run_both_ways(compiled(model, **options), inputs), expected, tolerance)


def variable(*shape):
    return torch.randn(shape, requires_grad=True)
