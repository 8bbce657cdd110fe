"""`nncompiler.train_step` beside the same loop in eager PyTorch, in float64."""

import copy
import io
import pickle
import signal
import warnings
from math import prod

import pyopencl as cl
import pytest

import nncompiler
from nncompiler.ir.ops import GradientMatMul, MatMul
from nncompiler.ir.sizes import high
from tests.compiled import hopper_target
from tests.pytorch.against_eager import assert_all_close, assert_close, torch, widened

nn, F, optim = torch.nn, torch.nn.functional, torch.optim


def cnn():
    return nn.Sequential(
        *(nn.Conv2d(3, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(8, 16, 1, bias=False), nn.BatchNorm2d(16), nn.SiLU()),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 5)),
    )


def images(batch=8):
    return torch.randn(batch, 3, 8, 8), torch.randint(5, (batch,))


class Transformer(nn.Module):
    """It has no biases in attention: that of the keys has no gradient but noise, which Adam would follow."""

    def __init__(self, pool=lambda x: x.mean(1)):
        super().__init__()
        self.pool = pool
        self.words, self.places = nn.Embedding(20, 16), nn.Embedding(32, 16)
        self.layer = nn.TransformerEncoderLayer(16, 2, 32, 0, "gelu", batch_first=True, bias=False)
        self.head = nn.Linear(16, 20)
        self.head.weight = self.words.weight

    def forward(self, ids, is_padding):
        x = self.words(ids) + self.places(torch.arange(ids.shape[1]))
        return self.head(self.pool(self.layer(x, src_key_padding_mask=is_padding)))


def texts(batch=4, length=6):
    is_padding = torch.arange(length) > torch.randint(length, (batch, 1))
    return torch.randint(20, (batch, length)), is_padding, torch.randint(20, (batch,))


def dense():
    return nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 3))


def rows(batch=8):
    return torch.randn(batch, 6), torch.randint(3, (batch,))


OPTIMISERS = {
    "sgd": lambda given: optim.SGD(given, 0.02, momentum=0.9, weight_decay=0.01),
    "adam": lambda given: optim.Adam(given, 0.003, weight_decay=0.01),
    "adamw": lambda given: optim.AdamW(given, 0.003, weight_decay=0.1),
}


class Twins:
    """A model that `train_step` trains, and a copy that eager PyTorch does."""

    def __init__(self, model, make=OPTIMISERS["adamw"], loss=F.cross_entropy, tolerance=1e-4, **options):
        self.model, self.reference, self.loss, self.tolerance = model, widened(model), loss, tolerance
        self.models, self.clip_norm = (self.model, self.reference), options.get("clip_norm")
        self.optimisers = self.optimiser, self.eager = [make(list(x.parameters())) for x in self.models]
        self.step = nncompiler.train_step(model, loss, self.optimiser, **options)

    def eager_step(self, *batch):
        *inputs, target = map(widened, batch)
        self.eager.zero_grad()
        loss = self.loss(self.reference(*inputs), target)
        loss.backward()
        if self.clip_norm:
            nn.utils.clip_grad_norm_(self.reference.parameters(), self.clip_norm)
        self.eager.step()
        return loss

    def train(self, *batches):
        for batch in batches:
            assert_close(self.step(*batch), self.eager_step(*batch), "the loss", self.tolerance)

    def assert_equal(self):
        assert_all_close(self.model.state_dict(), self.reference.state_dict(), self.tolerance)
        ours, theirs = (x.state_dict()["state"] for x in self.optimisers)
        assert ours.keys() == theirs.keys()
        for number in theirs:
            assert ours[number].keys() == theirs[number].keys()
            for name, expected in theirs[number].items():
                assert_close(ours[number][name], expected, name, 10 * self.tolerance)


@pytest.fixture
def programs(monkeypatch):
    """The graphs that are compiled during a test."""
    from nncompiler.torch_backend.training import compiled

    made, make = [], compiled.Program
    monkeypatch.setattr(compiled, "Program", lambda graph, *rest: made.append(graph) or make(graph, *rest))
    return made


@pytest.mark.parametrize(
    ("network", "optimiser"),
    [
        pytest.param(network, name, marks=() if name == quick else pytest.mark.sweep)
        for network, quick in (("cnn", "sgd"), ("transformer", "adamw"))
        for name in OPTIMISERS
    ],
)
def test_twenty_steps_follow_eager(network, optimiser):
    model, draw, clip_norm = (cnn(), images, None) if network == "cnn" else (Transformer(), texts, 1.0)
    twins = Twins(model, OPTIMISERS[optimiser], clip_norm=clip_norm)
    before = copy.deepcopy(model)
    twins.train(*(draw() for _ in range(20)))
    twins.assert_equal()
    assert not any(map(torch.equal, before.state_dict().values(), model.state_dict().values()))


@pytest.mark.parametrize(
    "make",
    [
        lambda x: optim.SGD(
            [{"params": x[:1], "nesterov": True}, {"params": x[1:2], "dampening": 0.5, "maximize": True},
             {"params": x[2:], "momentum": 0, "weight_decay": 0.1}], 0.05, momentum=0.8),
        lambda x: optim.Adam(
            [{"params": x[:2], "amsgrad": True, "betas": (0.5, 0.6), "weight_decay": 0.1},
             {"params": x[2:], "maximize": True, "eps": 0.01, "lr": torch.tensor(0.02)}], 0.01),
    ],
    ids=["sgd", "adam"],
)  # fmt: skip
def test_each_group_has_its_own_options(make):
    twins = Twins(dense(), make, clip_norm=0.3)
    twins.train(*(rows() for _ in range(6)))
    twins.assert_equal()


@pytest.mark.parametrize(
    ("pool", "shapes"),
    [
        pytest.param(lambda x: x[:, 0], [(4, 12)], id="first"),
        pytest.param(lambda x: x[:, -1], [(4, 12), (3, 9), (2, 2), (4, 16)], id="last", marks=pytest.mark.sweep),
        pytest.param(lambda x: x[:, 2:4].sum(1), [(4, 12), (3, 12)], id="two", marks=pytest.mark.sweep),
    ],
)
def test_tokens_that_the_loss_does_not_read_are_not_computed(pool, shapes, programs):
    """Only the hidden layer has an extent of 32. Its gradients are sums over the tokens."""
    twins = Twins(Transformer(pool), OPTIMISERS["sgd"])
    twins.train(*(texts(*shape) for shape in shapes))
    twins.assert_equal()
    for graph in programs:
        extents = [(*x.shape, x.inputs[0].shape[-1]) for x in graph.nodes if isinstance(x.op, MatMul)]
        rows = [high(prod(own)) // (16 * 32) for own in extents if 32 in own]
        assert len(rows) == 6
        assert max(rows) <= 2 * 4


@pytest.mark.parametrize("counts", [[160], pytest.param([160, 203, 131, 7], marks=pytest.mark.sweep)], ids=str)
def test_rows_with_no_gradient_are_skipped_and_lone_values_are_not(counts, programs):
    """Runs of rows have no gradient, as padding has none. Some rows among them have one in a single column."""
    twins = Twins(
        nn.Sequential(nn.Linear(130, 144), nn.Tanh(), nn.Linear(144, 136)),
        lambda x: optim.SGD(x, 1e-3, momentum=0.9),
        lambda y, weights: (y * weights).square().sum(),
    )
    for count in counts:
        weights = torch.randn(count, 136) * (torch.arange(count)[:, None] % 80 < 21)
        lone = torch.arange(3, count, 23)
        weights[lone, lone * 31 % 136] = 9.0
        twins.train((torch.randn(count, 130), weights))
    twins.assert_equal()
    kinds = [type(x.op) for x in programs[0].nodes if isinstance(x.op, MatMul)]
    assert kinds == [MatMul] * 2 + [GradientMatMul] * 3


def test_a_scheduler_needs_no_compile_and_no_transfer(programs):
    twins = Twins(dense())
    schedulers = [optim.lr_scheduler.OneCycleLR(x, 0.05, total_steps=8) for x in twins.optimisers]  # It moves beta too.
    memory, sent = twins.step._memory, []
    with warnings.catch_warnings(action="error"):
        warnings.simplefilter("ignore", cl.CompilerWarning)
        for _ in range(8):
            twins.train(rows())
            twins.optimiser.zero_grad()
            assert next(twins.model.parameters()).device.type == "cpu"
            sent.append(memory.uploaded_bytes)
            [scheduler.step() for scheduler in schedulers]
    twins.assert_equal()
    assert len(programs) == 1
    assert sent[-1] - sent[-2] <= sum(x.nbytes for x in rows()) + 64


@pytest.mark.sweep
def test_frozen_and_unused_parameters_stay_until_they_are_thawed():
    model = dense()
    model[0].requires_grad_(False)
    model.spare = nn.Parameter(torch.ones(3))
    twins, frozen = Twins(model), model[0].weight.clone()
    twins.train(rows(), rows())
    assert torch.equal(model[0].weight, frozen) and model.spare.tolist() == [1, 1, 1]
    twins.train(rows())
    for net in twins.models:
        net[0].requires_grad_(True)
    twins.train(rows(), rows())
    twins.assert_equal()


@pytest.mark.parametrize("name", ["sgd", "adamw"])
def test_checkpoints_resume_in_both_directions(name):
    def transfer(source, destination):
        torch.save([x.state_dict() for x in source], file := io.BytesIO())
        file.seek(0)
        for part, state in zip(destination, torch.load(file), strict=True):
            part.load_state_dict(state)

    twins, other = Twins(dense(), OPTIMISERS[name]), Twins(dense(), OPTIMISERS[name])
    twins.train(rows(), rows(), rows())
    other.train(rows())
    transfer((twins.optimiser, twins.model), (other.eager, other.reference))
    transfer((twins.eager, twins.reference), (other.optimiser, other.model))
    for batch in rows(), rows():
        other.train(batch)
        twins.eager_step(*batch)
    other.assert_equal()
    assert_all_close(other.model.state_dict(), twins.reference.state_dict())


def test_whatever_reads_or_writes_a_tensor_finds_its_latest_value():
    twins, x = Twins(dense()), torch.randn(2, 6)
    uses = (
        lambda net: net(x.to(net[0].weight.dtype)),
        lambda net: net[2].weight.norm(),
        lambda net: copy.deepcopy(net)[0].weight,
        lambda net: pickle.loads(pickle.dumps(net))[0].bias,
        lambda net: net[0].weight.data.mul_(0.5),
        lambda net: nn.init.constant_(net[2].bias, 0.1),
    )
    for use in uses:
        twins.train(rows(), rows())
        ours, theirs = map(use, twins.models)
        assert type(ours) is type(theirs)
        assert_close(ours, theirs)
    twins.train(rows())
    twins.optimiser.state_dict()
    assert {type(x) for x in twins.model.parameters()} == {nn.Parameter}
    for optimiser in twins.optimisers:
        optimiser.state.clear()
    twins.train(rows())
    twins.assert_equal()


def test_a_model_under_torch_compile_syncs_too():
    twins, x = Twins(dense()), torch.randn(2, 6)
    wrapped = torch.compile(twins.model, backend="eager", fullgraph=True)
    twins.step = nncompiler.train_step(wrapped, twins.loss, twins.optimiser)
    for _ in range(2):
        twins.train(rows())
        assert_close(wrapped(x), twins.reference(x.double()))


def test_a_write_through_an_old_alias_is_kept_and_announced():
    twins = Twins(dense())
    aliases = [net.state_dict()["2.bias"] for net in twins.models]
    twins.train(rows())
    [alias.fill_(0.25) for alias in aliases]
    with pytest.warns(UserWarning, match="old alias"):
        twins.train(rows())
    twins.assert_equal()


@pytest.mark.sweep
def test_modes_and_captured_tensors_may_change_between_steps():
    def loss(y, target):
        mine = parameters[y.dtype]
        return F.cross_entropy(y / temperature, target) + 0.1 * sum(x.square().sum() for x in mine)

    temperature, twins = torch.tensor(2.0), Twins(nn.Sequential(nn.BatchNorm1d(6), nn.Linear(6, 3)), loss=loss)
    parameters = {net[1].weight.dtype: list(net.parameters()) for net in twins.models}
    twins.train(rows(), rows())
    temperature.data.fill_(0.5)
    twins.train(rows())
    [net.eval() for net in twins.models]
    twins.train(rows(), rows())
    twins.assert_equal()


def test_two_steps_share_a_model():
    twins = Twins(dense(), OPTIMISERS["sgd"])
    second = nncompiler.train_step(twins.model, twins.loss, twins.optimiser)
    for step in twins.step, second, second, twins.step:
        assert_close(step(*(batch := rows())), twins.eager_step(*batch))
    twins.assert_equal()


def test_a_refused_or_interrupted_step_loses_nothing(monkeypatch):
    from nncompiler.torch_backend.program import Program

    def interrupted(program, *arguments):
        launch(program, *arguments)
        signal.raise_signal(signal.SIGINT)

    twins, launch = Twins(dense()), Program.launch
    for _ in range(2):  # Before the first step, and after others.
        x, labels = rows()
        with pytest.raises(IndexError, match="out of range"):
            twins.step(x, labels + 3)
        with pytest.raises(nncompiler.CompileError, match="cannot trace"):
            twins.step(x[:, :5], labels)
        with pytest.raises(nncompiler.InputError, match="ndarray"):
            twins.step(x.numpy(), labels)
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(Program, "launch", interrupted)
            twins.step(x, labels)
        twins.train(rows(), rows())
    twins.assert_equal()


def test_an_interrupted_sync_is_completed(monkeypatch):
    from nncompiler.torch_backend.training import residence

    twins, array = Twins(dense()), residence.array
    twins.train(rows(), rows())
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(residence, "array", lambda x: signal.raise_signal(signal.SIGINT) or array(x))
        twins.step.sync()
    twins.train(rows())
    twins.assert_equal()


def test_dropout_follows_the_seed_and_differs_from_step_to_step():
    model, batch = nn.Sequential(nn.Dropout(), nn.Linear(6, 3)), rows()
    step = nncompiler.train_step(model, F.cross_entropy, optim.SGD(model.parameters(), 0))

    def losses(seed):
        torch.manual_seed(seed)
        return [step(*batch).item() for _ in range(3)]

    assert losses(1) == losses(1) and len({*losses(1), *losses(2)}) == 6
    model.eval()
    before = torch.get_rng_state()
    step(*batch)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_a_checkpointed_dropout_has_one_mask_in_both_passes(is_reentrant):
    from torch.utils.checkpoint import checkpoint

    class Dropped(nn.Linear):
        def forward(self, x):
            return checkpoint(lambda w: F.dropout(w * x) * w, self.weight, use_reentrant=is_reentrant)

    model, x = Dropped(64, 1, bias=False), torch.arange(64.0)
    nn.init.ones_(model.weight)
    loss = nncompiler.train_step(model, lambda y, _: y.sum(), optim.SGD(model.parameters(), 1))(x, None)
    assert loss > 0
    assert_close((1 - model.weight).sum(), 2 * loss)  # The loss is of the second degree in the weights.


@pytest.mark.parametrize(
    ("make", "draw", "shapes", "counts"),
    [
        (dense, rows, [(8,), (5,), (2,), (8,), (7,), (9,), (16,), (3,)], [1, 2, 2, 2, 2, 3, 3, 3]),
        pytest.param(cnn, images, [(8,), (5,), (3,), (7,)], [1, 2, 2, 2], marks=pytest.mark.sweep),
        pytest.param(
            *(Transformer, texts, [(4, 6), (3, 9), (4, 16), (2, 2), (4, 32), (3, 21)], [1, 2, 2, 2, 3, 3]),
            marks=pytest.mark.sweep,
        ),
    ],
)
def test_a_size_is_compiled_again_only_when_it_first_varies_or_passes_its_bound(make, draw, shapes, counts, programs):
    twins, found = Twins(make()), []
    for shape in shapes:
        twins.train(draw(*shape))
        found.append(len(programs))
    twins.assert_equal()
    assert found == counts


@pytest.mark.parametrize(
    "count", [pytest.param(lambda x: x.shape[0], marks=pytest.mark.sweep), len], ids=["symbolic", "specialised"]
)
def test_a_model_that_branches_on_a_size_gets_each_branch(count):
    class Branching(nn.Linear):
        def forward(self, x):
            return super().forward(x) * (count(x) ** -0.5 if count(x) > 4 else 2)

    twins = Twins(Branching(6, 3))
    twins.train(rows(8), rows(6), rows(3), rows(7), rows(1))
    twins.assert_equal()


def test_another_step_finds_the_program_on_disk(monkeypatch, tmp_path):
    monkeypatch.setenv("NNCOMPILER_CACHE", str(tmp_path))
    Twins(dense()).train(rows())
    (entry,) = tmp_path.glob("*.graph")
    with monkeypatch.context() as patch:
        patch.setattr("nncompiler.torch_backend.caching.run", None)
        Twins(dense()).train(rows())
    entry.write_bytes(entry.read_bytes().replace(b"+", b"-"))
    Twins(dense()).train(rows())


@pytest.mark.parametrize("precision", ["fp16", pytest.param("bf16", marks=pytest.mark.sweep)])
def test_halves_keep_a_float_master_and_tiny_gradients(precision):
    """Each change is far below what a half could add to its weight, and each gradient below float16's least."""
    twins = Twins(
        *(dense(), lambda x: optim.SGD(x, 1e4), lambda y, target: F.cross_entropy(y, target) * 1e-7),
        tolerance=2e-2,
        precision=precision,
    )
    before = widened(twins.model)[0].weight
    twins.train(*[rows()] * 3)
    assert_close(twins.model[0].weight - before, twins.reference[0].weight - before, tolerance=5e-2)


def test_float16_runs_a_step_again_if_it_overflows_and_refuses_one_that_always_does():
    twins = Twins(dense(), loss=lambda y, target: F.cross_entropy(y, target) * 1e3, tolerance=2e-2, precision="fp16")
    twins.train(rows())
    x, labels = rows()
    with pytest.raises(FloatingPointError, match="not taken"):
        twins.step(x * torch.inf, labels)
    twins.train(rows())
    twins.assert_equal()


def test_bfloat16_autocast():
    twins = Twins(dense(), OPTIMISERS["sgd"], tolerance=2e-2)
    eager = copy.deepcopy(twins.model)
    for number in range(4):
        x, labels = rows()
        with torch.autocast("cpu"):
            loss, expected = twins.step(x, labels), F.cross_entropy(eager(x), labels)
        assert_close(loss, twins.eager_step(x, labels), tolerance=2e-2)
        if not number:
            assert_close(loss, expected)  # It rounds where PyTorch does, which float64 is too far from.
    twins.assert_equal()


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (optim.RMSprop, {}, "SGD, Adam or AdamW of torch.optim, not RMSprop"),
        (type("Mine", (optim.Adam,), {}), {}, "not Mine"),
        (optim.Adam, {"precision": "int8"}, "precision must be one of"),
        (optim.Adam, {"clip_norm": -1}, "clip_norm must be a positive number"),
    ],
)
def test_options_are_refused_at_once(make, options, message):
    with pytest.raises(nncompiler.CompileError, match=message):
        nncompiler.train_step(model := dense(), F.cross_entropy, make(model.parameters()), **options)


@pytest.mark.parametrize(
    ("change", "loss", "message"),
    [
        (nn.Module.bfloat16, F.cross_entropy, "'0.weight': it is torch.bfloat16"),
        (lambda net: net[2].bias.register_hook(torch.neg), F.cross_entropy, "'2.bias': it has a hook"),
        (lambda net: net.requires_grad_(False), F.cross_entropy, "no parameter that requires a gradient"),
        (id, lambda y, _: y, "tensor of one element"),
        (id, lambda y, _: y.sum() if y.sum() > 0 else y.mean(), "cannot trace"),
        (id, lambda y, _: y.lgamma().sum(), "aten.lgamma"),
    ],
)
def test_what_the_device_cannot_do_is_refused_by_name(change, loss, message):
    change(model := dense())
    with pytest.raises(nncompiler.CompileError, match=message):
        nncompiler.train_step(model, loss, optim.Adam(model.parameters()))(*rows())
    assert {type(x) for x in model.parameters()} == {nn.Parameter}


@pytest.mark.sweep
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-4), ("tf32", 5e-3), ("fp16", 2e-2), ("bf16", 5e-2)])
def test_with_the_kernels_and_the_memory_of_a_gpu(precision, tolerance, tmp_path, monkeypatch):
    """A momentum is a sum of gradients, so it shows an error that the weights would hide."""
    from nncompiler.targets import find_target
    from nncompiler.torch_backend import memory, training

    monkeypatch.setattr(training, "memory_of", lambda device: memory.Memory(memory.memory_of(device).queue))
    hopper = find_target(str(hopper_target(tmp_path)), None)
    monkeypatch.setattr("nncompiler.targets._named_target", lambda *_: hopper)
    model = nn.Sequential(
        *(nn.Conv2d(3, 16, 3, padding=1), nn.Tanh(), nn.Conv2d(16, 32, 3, 2, 1, bias=False), nn.BatchNorm2d(32)),
        *(nn.Tanh(), nn.Conv2d(32, 16, 1), nn.Flatten(), nn.Linear(16 * 13 * 13, 8)),
    )
    twins = Twins(model, lambda x: optim.SGD(x, 1e-4, momentum=0.9), tolerance=tolerance, precision=precision)
    twins.train(*((torch.randn(n, 3, 26, 26), torch.randint(8, (n,))) for n in (10, 7, 3)))
    ours, theirs = ({n: x["momentum_buffer"] for n, x in y.state_dict()["state"].items()} for y in twins.optimisers)
    assert_all_close(ours, theirs, tolerance)
