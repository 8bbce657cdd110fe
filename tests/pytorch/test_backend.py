"""The backend as autograd, optimisers and dynamo meet it."""

import gc
import pickle
import re
import subprocess
import sys

import pytest

import nncompiler
from tests.pytorch.against_eager import (
    assert_all_close,
    assert_close,
    assert_matches_eager,
    compiled,
    run_both_ways,
    torch,
    variable,
    widened,
)

nn, F = torch.nn, torch.nn.functional


def small():
    return nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Tanh(), nn.Linear(16, 4), nn.Sigmoid())


def gradients(model):
    return {name: x.grad for name, x in model.named_parameters()}


@pytest.fixture(params=["shared", "separate"])
def either_memory(request):
    if request.param == "separate":
        request.getfixturevalue("separate_memory")


@pytest.fixture
def programs(monkeypatch):
    """Those that are compiled during a test."""
    from nncompiler.torch_backend import function

    made, make = [], function.Program
    monkeypatch.setattr(function, "Program", lambda *given: made.append(make(*given)) or made[-1])
    return made


@pytest.mark.parametrize("dynamic", [None, True])
def test_a_batch_size_is_compiled_again_only_when_it_first_varies_or_passes_its_bound(programs, dynamic, either_memory):
    model = small()
    reference, ours, counts = widened(model), compiled(model, dynamic), []
    for batch in (6, 5, 3, 6, 8, 4, 17, 30, 4):
        x = variable(batch, 8)
        assert_all_close(run_both_ways(ours, [x]), run_both_ways(reference, [widened(x)]))
        counts.append(len(programs))
    assert counts == [2, 4, 4, 4, 4, 4, 6, 6, 6]


@pytest.mark.sweep
def test_a_backward_pass_keeps_to_the_range_of_its_forward_pass():
    model, batches = small(), [torch.randn(size, 8) for size in (6, 5, 40)]
    reference, ours = widened(model), compiled(model, True)
    sum(ours(x).square().sum() for x in batches).backward()
    sum(reference(x.double()).square().sum() for x in batches).backward()
    assert_all_close(gradients(model), gradients(reference))


@pytest.mark.sweep
def test_one_program_serves_a_transformer_at_many_lengths(programs):
    model = nn.TransformerEncoderLayer(16, 2, 32, dropout=0, activation="gelu", batch_first=True)
    reference, ours = widened(model), compiled(model)
    for shape in (4, 6), (3, 9), (5, 2), (2, 16), (7, 11):
        x = variable(*shape, 16)
        assert_all_close(run_both_ways(ours, [x]), run_both_ways(reference, [widened(x)]))
    assert len(programs) == 4


def test_an_operator_that_needs_fixed_sizes_is_compiled_for_each_and_says_so():
    def function(x):
        return x.unfold(0, 2, 1).exp()

    ours = compiled(function, True)
    with pytest.warns(UserWarning, match="again for each new shape: aten.unfold"):
        for x in variable(5), variable(7), variable(4):
            assert_all_close(run_both_ways(ours, [x]), run_both_ways(function, [widened(x)]))


def test_it_runs_a_plan_without_writing_a_bundle(monkeypatch):
    monkeypatch.setattr("nncompiler.driver.output.staged", None)
    model, x = torch.nn.Linear(5, 3), torch.randn(4, 5)
    torch.testing.assert_close(torch.compile(model, backend="nncompiler")(x), model(x), rtol=1e-4, atol=1e-5)


def test_sizes_and_numbers_that_change():
    def function(x, factor):
        return (x.flatten(1)[:, : x.shape[1] // 2] * factor / x.shape[0] ** 0.5).exp() + torch.arange(x.shape[1] // 2)

    ours = compiled(function, dynamic=True)
    for shape, factor in ((2, 6, 3), 0.5), ((3, 8, 2), 0.25), ((4, 7, 3), 0.25):
        x = variable(*shape)
        assert_all_close(run_both_ways(ours, [x, factor]), run_both_ways(function, [widened(x), factor]))


def test_a_changing_float_needs_no_float64_on_the_device(programs):
    def function(x, rate, temperature):
        return (x / temperature).tanh() * (1 - rate * rate) + (x > temperature) * x * (1 - rate)

    ours, counts = compiled(function, target="auto,has_double=false"), []
    for rate, temperature in (0.5, 0.5), (0.9, 0.7), (1 - 1e-9, 0.3):  # That last rate is one, in float32.
        x = variable(6, 8)
        expected = run_both_ways(function, [widened(x), rate, temperature])
        assert_all_close(run_both_ways(ours, [x, rate, temperature]), expected)
        counts.append(len(programs))
    assert counts[2] == counts[1]


def test_a_float64_scalar_is_computed_and_updated_on_the_host(programs):
    step = torch.tensor(2.0, dtype=torch.float64)
    assert compiled(lambda step: 1 - 0.5 ** step.add_(1))(step).item() == 0.875
    assert step.item() == 3 and not programs


def test_resizing_to_a_size_that_changes():
    def function(x):
        return F.interpolate(x, (x.shape[3], x.shape[2]), mode="bilinear", align_corners=True)

    assert_matches_eager(function, variable(2, 3, 4, 7), dynamic=True)


def test_two_forward_passes_accumulation_and_a_retained_graph(either_memory):
    model, batches = small(), torch.randn(3, 6, 8)
    reference = widened(model)
    for net, (a, b, c) in (compiled(model), batches), (reference, batches.double()):
        net(a).square().sum().backward()
        loss = (net(b) * net(c)).sum()
        loss.backward(retain_graph=True)
        net(a)
        loss.backward()
    assert_all_close(gradients(model), gradients(reference))


def test_checkpointing_inside_and_outside():
    from torch.utils.checkpoint import checkpoint

    model, x = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8), nn.Tanh()), torch.randn(6, 8)
    reference = widened(model)
    checkpoint(compiled(model), x, use_reentrant=False).sum().backward()
    compiled(lambda x: checkpoint(model, x, use_reentrant=False))(x).sum().backward()
    (2 * reference(x.double())).sum().backward()
    assert_all_close(gradients(model), gradients(reference))


def test_a_checkpoint_keeps_its_random_numbers_and_its_statistics():
    from torch.utils.checkpoint import checkpoint

    def function(ones, x):
        return checkpoint(lambda: (F.dropout(ones) * ones, norm(x)), use_reentrant=False)

    norm, ones, x = nn.BatchNorm1d(3), torch.ones(40, requires_grad=True), variable(6, 3)
    expected = run_both_ways(widened(norm), [widened(x)])
    dropped, normal = compiled(function)(ones, x)
    (dropped.sum() + normal.mul(torch.randn(6, 3, generator=torch.Generator().manual_seed(1))).sum()).backward()
    assert_close(ones.grad, 2 * dropped)
    assert_close(x.grad, expected["gradient of input 0"])
    assert_close(norm.running_var, expected["running_var"])


def test_hooks_may_copy_what_is_saved():
    model, x = nn.Sequential(nn.Conv2d(2, 4, 3), nn.Tanh(), nn.Conv2d(4, 2, 1), nn.Sigmoid()), variable(2, 2, 5, 6)
    ours, expected = compiled(model), run_both_ways(widened(model), [widened(x)])
    for pack, unpack in (
        (lambda saved: saved.double(), lambda wide: wide.float()),
        (lambda saved: saved.detach().numpy(), torch.from_numpy),
        (pickle.dumps, pickle.loads),
    ):
        with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
            assert_all_close(run_both_ways(ours, [x]), expected)


@pytest.mark.filterwarnings("ignore:torch.compile leaves code")  # The call of `backward` itself.
def test_compiled_autograd(programs):
    def step(model, x):
        model(x).square().sum().backward()

    model = small()
    reference = widened(model)
    with torch._dynamo.config.patch(compiled_autograd=True):
        ours = torch.compile(step, backend="nncompiler")
        for x in torch.randn(2, 6, 8):  # The second step adds to the first one's gradients.
            ours(model, x)
            step(reference, x.double())
    assert_all_close(gradients(model), gradients(reference))
    assert len(programs) == 3  # One forward pass, and a backward one that sets gradients and one that adds to them.


def test_compiled_autograd_of_another_backend():
    model, x = small(), torch.randn(6, 8)
    reference = widened(model)
    loss = compiled(model)(x).square().sum()
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager", fullgraph=True)):
        loss.backward()
    reference(x.double()).square().sum().backward()
    assert_all_close(gradients(model), gradients(reference))


def test_compiled_autograd_after_an_eager_forward_pass_keeps_small_gradients():
    x, a, b = variable(8, 16), torch.randn(16, 16), torch.randn(16, 16)
    loss = (x @ a @ b * 1e-10).sum()  # The number is saved as a float64 scalar, and a half would hold zero.
    (expected,) = torch.autograd.grad(loss, x, retain_graph=True)
    options = {"precision": "fp16", "target": "auto,has_double=false"}
    with torch._dynamo.compiled_autograd._enable(lambda graph: compiled(graph, **options)):
        loss.backward()
    assert_close(x.grad, expected, tolerance=5e-3)  # That of tf32.


def test_float16_autocast_with_a_scaled_loss():
    """Halves round differently in each implementation, so ours may be as far from float64 as twice eager's."""
    model = nn.Sequential(nn.Conv2d(2, 8, 3), nn.GELU(), nn.Flatten(2), nn.LayerNorm(12), nn.Linear(12, 4))
    x, labels = torch.randn(6, 2, 5, 6), torch.randint(8, (6, 4))

    def train(net, x):
        scaler, optimiser = torch.amp.GradScaler("cpu", 256), torch.optim.SGD(net.parameters())
        optimiser.zero_grad()
        with torch.autocast("cpu", torch.float16):
            y = net(x)
            loss = F.cross_entropy(y, labels)
        scaler.scale(loss).backward()
        scaler.unscale_(optimiser)
        return y.detach(), torch.cat([parameter.grad.flatten() for parameter in net.parameters()])

    results = zip(train(compiled(model), x), train(model, x), train(widened(model), x.double()), strict=True)
    for (ours, eager, exact), dtype in zip(results, (torch.float16, torch.float32), strict=True):
        assert ours.dtype == eager.dtype == dtype
        assert (ours - exact).norm() <= 2 * (eager - exact).norm()


def test_a_second_derivative_is_refused():
    x = variable(5)

    def penalise():
        (slope,) = torch.autograd.grad(compiled(lambda x: (2 * x).sin())(x).sum(), x, create_graph=True)
        (slope + x).sum().backward()

    with pytest.raises((nncompiler.CompileError, RuntimeError), match=r"create_graph|double backward"):
        penalise()


def test_a_changed_parameter_is_never_stale(either_memory):
    model, x = nn.Linear(8, 4), torch.randn(6, 8)
    ours = compiled(model)
    changes = (
        lambda: model.weight.data.mul_(2),
        lambda: model.weight.detach().numpy().__setitem__((3, 7), 5),
        lambda: setattr(model.weight, "data", torch.randn(4, 8)),
        lambda: model.load_state_dict(nn.Linear(8, 4).state_dict()),
        torch.optim.SGD(model.parameters(), 0.1, foreach=True).step,
        torch.optim.AdamW(model.parameters(), 0.1, fused=True).step,
    )
    for change in changes:
        ours(x).sum().backward()
        change()
        assert_close(ours(x), model(x))


def test_unchanged_parameters_and_saved_activations_are_not_uploaded(separate_memory):
    model, x = nn.Sequential(nn.Linear(8, 256), nn.Tanh(), nn.Linear(256, 4)), torch.randn(6, 8)
    ours = compiled(model)

    def uploaded():
        before = separate_memory.uploaded_bytes
        ours(x).backward(torch.ones(6, 4))
        return separate_memory.uploaded_bytes - before

    data = 2 * x.nbytes + 6 * 4 * 4  # The input for each pass, and the output's gradient.
    assert uploaded() == data + sum(parameter.nbytes for parameter in model.parameters())
    assert uploaded() == data
    model[2].weight.data += 1
    assert uploaded() == data + model[2].weight.nbytes


def test_device_memory_is_flat_over_500_steps(separate_memory):
    model, held = small(), []
    ours, optimiser = compiled(model), torch.optim.SGD(model.parameters(), 0.01)
    gc.disable()  # Memory must come back at once, and not when a cycle is collected.
    try:
        for step in range(500):
            optimiser.zero_grad()
            ours(torch.randn(6, 8))  # Never goes backward.
            ours(torch.randn(5 if step % 10 == 9 else 6, 8)).sum().backward()
            optimiser.step()
            held.append(separate_memory.pool.held_bytes)
    finally:
        gc.enable()
    assert 0 < max(held[50:]) <= max(held[:50])


def test_inputs_of_any_strides(either_memory):
    whole = torch.randn(7, 12, 5)
    inputs = whole[1:4, 1:9:2].mT, whole.flatten()[1:61].view(3, 5, 4), whole[0, :4, 0].expand(3, 5, 4), whole[:0]
    assert_matches_eager(lambda a, b, c, d: ((a * b + c).sin(), d + 1), *(x.requires_grad_() for x in inputs))


def test_tensors_stay_resizable(either_memory):
    model, x = nn.Linear(8, 4), variable(6, 8)
    y = compiled(model)(x)
    y.backward(seed := torch.ones(6, 4))
    for tensor in x, y, seed, x.grad, model.weight, model.weight.grad:
        before = tensor.detach().flatten().clone()
        assert torch.equal(tensor.detach().resize_(1000)[: len(before)].sort()[0], before.sort()[0])


def test_a_lazily_negated_input(either_memory):
    x = torch.tensor([1 + 2j]).conj().imag
    assert compiled(lambda x: x + 1)(x).tolist() == [-1]


def test_views_share_storage_and_inputs_are_changed_in_place(either_memory):
    def function(x, counter):
        counter[1:] += 1
        y = x.exp().t()
        return x[1:].t(), y, y[2]

    x, counter = torch.randn(3, 4), torch.zeros(3)
    of_input, y, of_output = compiled(function)(x, counter)
    assert counter.tolist() == [0, 1, 1]
    assert_close(y, x.exp().t())
    of_input.zero_(), of_output.zero_()
    assert not x[1:].any() and x[0].all()
    assert not y[2].any() and y[1].all()


def test_changing_what_the_backward_pass_needs_is_an_error():
    model = nn.Linear(8, 4)
    loss = compiled(model)(variable(6, 8)).sum()
    with torch.no_grad():
        model.weight += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_graph_break_is_announced():
    def function(x):
        y = x.exp()
        return y.sin() if y.sum() > 0 else y

    x = variable(5)
    with pytest.warns(UserWarning, match=r"leaves code to PyTorch \(.*[Dd]ata.dependent"):
        actual = run_both_ways(torch.compile(function, backend="nncompiler"), [x])
    assert_all_close(actual, run_both_ways(function, [widened(x)]))


@pytest.mark.parametrize("index", [-1, 5])
def test_an_index_out_of_range_is_an_error(index):
    with pytest.raises(IndexError, match=r"aten\.embedding.*out of range for an axis of 5"):
        compiled(nn.Embedding(5, 4))(torch.tensor([0, index]))
    with pytest.raises(IndexError, match="out of range for an axis of 5"):
        compiled(F.cross_entropy)(torch.randn(2, 5), torch.tensor([0, index]))


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (lambda x: x.lgamma() + x.digamma(), {}, "not supported: aten.lgamma.default, aten.digamma.default"),
        (lambda x: x.to(torch.float8_e5m2), {}, "torch.float8_e5m2 are not supported"),
        (torch.sin, {"fuse": False}, "unknown option 'fuse'"),
        (torch.sin, {"precision": "int8"}, "precision must be one of"),
        (torch.sin, {"device": "no such device"}, "no such device"),
    ],
)
def test_refusals_name_their_cause(function, options, message):
    with pytest.raises((nncompiler.CompileError, torch._dynamo.exc.BackendCompilerFailed), match=message):
        compiled(function, **options)(torch.rand(3))


def test_pytorch_finds_the_backend_with_no_import_and_a_model_that_it_gives_up_is_announced(tmp_path):
    script = """if True:
        import torch
        torch.compile(torch.nn.LSTM(2, 2), backend="nncompiler")(torch.ones(3, 2))
        print(torch.compile(lambda x: x * 2, backend="nncompiler")(torch.ones(2)).tolist())
    """
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, text=True, capture_output=True)
    assert done.stdout == "[2.0, 2.0]\n"
    assert re.search(r"leaves code to PyTorch \(.*LSTM", done.stderr)
