"""Fake quantisation against eager PyTorch in float32, since float64 would put some values on other levels."""

import copy
from math import inf, nan

import pytest

import nncompiler
from tests.pytorch.against_eager import assert_all_close, compiled, run_both_ways, torch, variable


def assert_matches(function, *inputs):
    ours = compiled(function, target="auto,has_double=false")
    assert_all_close(run_both_ways(ours, inputs), run_both_ways(function, inputs))


def test_fixed_grids():
    def function(x, scales, zeros):
        """Per channel, eager PyTorch overflows an integer on the first row."""
        return (
            torch.fake_quantize_per_tensor_affine(x, 0.25, 3, -8, 7),
            torch.fake_quantize_per_tensor_affine(x, scales[0], zeros[0], 0, 255),
            torch.fake_quantize_per_channel_affine(x[1:], scales, zeros, 1, 0, 15),
            torch.fake_quantize_per_channel_affine(x[1:], scales, zeros + 0.3, 1, 0, 15),
        )

    x = torch.randn(4, 3, 9)
    x[0, 0] = torch.tensor([0.125, 0.375, -0.125, 1.125, -2.875, 1e30, inf, -inf, nan])  # Ties go to the even.
    assert_matches(function, x.requires_grad_(), torch.tensor([0.01, 0.1, 0.3]), torch.tensor([9, 0, 15]).int())


def test_learnable_grids():
    def function(x, scales, zeros):
        return (
            torch._fake_quantize_learnable_per_tensor_affine(x, scales[:1], zeros[:1], -8, 7, 0.5),
            torch._fake_quantize_learnable_per_channel_affine(x, scales, zeros, 1, -8, 7),
        )

    scales, zeros = torch.tensor([[0.2, 0.1, 0.3], [-2.7, 1.2, 6.8]])
    assert_matches(function, variable(4, 3, 9), scales.requires_grad_(), zeros.requires_grad_())


class Observers(torch.nn.Module):
    """Those of torch.ao's QAT for activations and for weights, and one that gives each channel its own zero point."""

    def __init__(self):
        super().__init__()
        ao = torch.ao.quantization
        self.each = torch.nn.ModuleList(
            [
                ao.default_fused_act_fake_quant(),
                ao.fake_quantize.fused_wt_fake_quant_range_neg_127_to_127(),
                ao.default_fused_per_channel_wt_fake_quant(),
                ao.FusedMovingAvgObsFakeQuantize(ao.MovingAveragePerChannelMinMaxObserver, averaging_constant=0.3),
            ]
        )

    @torch._dynamo.dont_skip_tracing
    def forward(self, x):
        return [observer(x) for observer in self.each]


def test_observers_follow_the_data_and_their_switches():
    def batch():
        x = torch.randn(6, 5, 4)
        return torch.stack([x[0], x[1].abs(), -x[2].abs(), x[3] * 0, x[4] * 1e-4, x[5].sign()]).requires_grad_()

    model = Observers()
    for observer in model.each[2:]:
        observer(batch())  # Sizes its buffers.
    reference, ours = copy.deepcopy(model), compiled(model, target="auto,has_double=false")
    for observes, quantises in (1, 1), (1, 1), (1, 0), (0, 1):
        for observer in *model.each, *reference.each:
            observer.enable_observer(observes), observer.enable_fake_quant(quantises)
        x = batch()
        assert_all_close(run_both_ways(ours, [x]), run_both_ways(reference, [x]))


def test_refusals():
    with pytest.raises(nncompiler.CompileError, match="run the model once"):
        compiled(Observers())(torch.randn(3, 4))
    with pytest.raises(RuntimeError, match="zero_point must lie between"):
        compiled(lambda x, zeros: torch.fake_quantize_per_channel_affine(x, x, zeros, 0, 0, 15))(
            torch.ones(2), torch.tensor([3, 16]).int()
        )
