"""Whole networks against eager PyTorch: outputs, gradients, buffers, and weights after training."""

import pytest

from tests.compiled import hopper_target
from tests.pytorch.against_eager import (
    assert_all_close,
    assert_matches_eager,
    compiled,
    run_both_ways,
    torch,
    variable,
    widened,
)

nn = torch.nn
modules = pytest.importorskip("benchmarks.modules")


def encoder_layer():
    return nn.TransformerEncoderLayer(64, 4, 128, dropout=0, activation=nn.ReLU(), batch_first=True)


NETWORKS = {
    "resnet18": (lambda: modules.MODULES["resnet18"](classes=10), (4, 3, 48, 48)),
    "mobilenet_block": (lambda: modules.inverted_residual(16, 16, 1), (4, 16, 14, 14)),
    "strided_mobilenet_block": (lambda: modules.inverted_residual(8, 24, 2), (3, 8, 15, 14)),
    "encoder_layer": (encoder_layer, (3, 20, 64)),
}


def build(name):
    """With no bias, a batch norm ahead of a ReLU and a depthwise layer would have next to no gradient."""
    make, shape = NETWORKS[name]
    model = make()
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d | nn.LayerNorm):
            nn.init.uniform_(layer.weight, 0.5, 1.5)
            nn.init.normal_(layer.bias, std=0.3)
    return model, shape


def draw_smooth(reference, shape, margin=1e-5):
    """An input that takes no ReLU to within rounding of its kink, where no two implementations need agree."""
    model, distances = widened(reference), []
    for layer in model.modules():
        if isinstance(layer, nn.ReLU | nn.ReLU6):
            layer.register_forward_pre_hook(lambda _, given: distances.append(given[0].abs().min()))
    with torch.no_grad():
        while not distances or min(distances) < margin:
            distances.clear()
            model((x := variable(*shape)).double())
    return x


@pytest.mark.parametrize("name", NETWORKS)
def test_one_pass_and_then_several_steps(name):
    model, shape = build(name)
    reference, ours, x = widened(model), compiled(model), draw_smooth(model, shape)
    assert_all_close(run_both_ways(ours, [x]), run_both_ways(reference, [widened(x)]))

    before = widened(model).state_dict()
    optimisers = [torch.optim.SGD(net.parameters(), lr=1e-3, momentum=0.9) for net in (model, reference)]
    for step in range(3):
        x = draw_smooth(reference, shape)
        for net, optimiser, given in zip((ours, reference), optimisers, (x, widened(x)), strict=True):
            optimiser.zero_grad()
            y = net(given)
            (y - torch.randn(y.shape, generator=torch.Generator().manual_seed(step))).square().mean().backward()
            optimiser.step()
    assert_all_close(model.state_dict(), reference.state_dict())
    assert not any(torch.equal(x.double(), before[name]) for name, x in model.named_parameters() if x.ndim > 1)


@pytest.mark.parametrize("name", ["strided_mobilenet_block", "encoder_layer"])
def test_with_the_kernels_and_the_memory_of_a_gpu(name, tmp_path, separate_memory):
    model, shape = build(name)
    assert_matches_eager(model, draw_smooth(model, shape), target=str(hopper_target(tmp_path)))


@pytest.mark.parametrize(("precision", "tolerance"), [("tf32", 5e-3), ("fp16", 2e-2)])
def test_lower_precisions_keep_tiny_gradients(precision, tolerance, tmp_path):
    model = nn.Sequential(nn.Conv2d(16, 32, 3, padding=1), nn.Tanh(), nn.Conv2d(32, 16, 3, stride=2), nn.Tanh())
    model.register_forward_hook(lambda _, inputs, y: y * 1e-9)
    target = str(hopper_target(tmp_path))
    assert_matches_eager(model, variable(2, 16, 8, 8), tolerance=tolerance, precision=precision, target=target)


def test_fine_tuning_with_frozen_batch_norm_and_channels_last():
    model = modules.inverted_residual(8, 8, 1).to(memory_format=torch.channels_last)
    x = torch.randn(2, 8, 9, 7).to(memory_format=torch.channels_last)
    model(x)
    model.branch[0].requires_grad_(False)
    assert_matches_eager(model.eval(), x.requires_grad_())
    with torch.no_grad():
        assert_matches_eager(model, x.detach())
        assert compiled(model)(x.detach()).stride() == model(x).stride()


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1, padding_mode="reflect"), nn.GroupNorm(2, 8), nn.SiLU())
        self.middle = nn.Sequential(nn.MaxPool2d(2), nn.Conv2d(8, 8, 3, padding=1), nn.InstanceNorm2d(8, affine=True))
        self.ups = nn.ModuleList([nn.ConvTranspose2d(8, 4, 2, 2), nn.Upsample(scale_factor=2, mode="bilinear")])
        self.head = nn.Conv2d(20, 5, 1)

    def forward(self, x, labels):
        skip = self.down(x)
        middle = self.middle(skip)
        return nn.functional.cross_entropy(self.head(torch.cat([skip, *(up(middle) for up in self.ups)], 1)), labels)


class LanguageModel(nn.Module):
    """Its head shares the embedding's weights."""

    def __init__(self):
        super().__init__()
        self.words, self.norm, self.mix = nn.Embedding(50, 32, padding_idx=0), nn.RMSNorm(32, 1e-5), nn.Linear(32, 96)

    def forward(self, tokens):
        x = self.words(tokens[:, :-1])
        heads = (part.unflatten(-1, (2, 16)).transpose(1, 2) for part in self.mix(self.norm(x)).chunk(3, -1))
        x = x + nn.functional.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2)
        logits = nn.functional.gelu(x) @ self.words.weight.T
        return nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten(), ignore_index=0)


def test_a_u_net():
    assert_matches_eager(UNet(), variable(2, 3, 12, 10), torch.randint(5, (2, 12, 10)))


def test_a_language_model():
    assert_matches_eager(LanguageModel(), torch.randint(50, (3, 12)))


@torch._dynamo.config.patch(allow_rnn=True)
def test_an_lstm():
    model = nn.LSTM(8, 16, bidirectional=True)
    model.register_forward_hook(lambda _, inputs, result: (result[0], *result[1]))
    assert_matches_eager(model, variable(3, 2, 8))


@pytest.mark.parametrize("options", [{}, {"norm_first": True, "activation": "gelu"}])
def test_the_fused_path_of_an_encoder_layer_in_inference(options):
    model, x = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True, **options).eval(), torch.randn(2, 5, 16)
    future, padding = torch.ones(5, 5, dtype=torch.bool).triu(1), torch.arange(5) > torch.tensor([[4], [2]])
    with torch.no_grad():
        assert_matches_eager(model, x, *((future, None) if options else (None, padding)))


def test_weight_norm():
    assert_matches_eager(nn.utils.parametrizations.weight_norm(nn.Conv1d(3, 4, 3)), variable(2, 3, 6))


@pytest.mark.sweep
def test_the_gradients_of_wide_layers_whose_left_matrix_is_copied_first():
    model = nn.Sequential(nn.Conv2d(8, 128, 3, padding=1), nn.Tanh(), nn.Flatten(2), nn.Linear(135, 128))
    assert_matches_eager(model, variable(3, 8, 9, 15))
