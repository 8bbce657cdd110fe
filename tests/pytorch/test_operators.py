"""Operators and their gradients against eager PyTorch. Each case gathers several, since a compile takes seconds."""

from math import inf, nan

import pytest

from tests.pytorch.against_eager import (
    assert_all_close,
    assert_matches_eager,
    compiled,
    run_both_ways,
    torch,
    variable,
    widened,
)

F = torch.nn.functional


def activations(x, slope):
    names = "relu relu6 elu selu celu gelu silu mish hardswish hardsigmoid leaky_relu softplus logsigmoid tanh sigmoid"
    return *(getattr(F, name)(x * 3) for name in names.split()), F.gelu(x, approximate="tanh"), F.prelu(x, slope)


def arithmetic(x, y):
    size = x.abs() + 0.5
    return (
        *(size**exponent for exponent in (2, -0.5, 1.7, y)),
        *(torch.atan2(x, y), x % y, x.fmod(y), x.div(y, rounding_mode="floor"), x.sub(y, alpha=3), x.lerp(y, 0.3)),
        *(size.log2(), size.rsqrt(), x.clamp(-0.5, 0.7), x.maximum(y), x.trunc(), x.sign(), x.copysign(y), x > 0.5),
    )


def integers(a, b, x):
    mask = a > b
    return (
        *(a // b, a % b, a & b, ~a, a << 2, a / b, a < 0.5, a * x, mask.sum(), mask | (a == 2), mask.any(0)),
        *(a.to(torch.uint8) + 250, a.cumsum(1), torch.where(mask, a, -1), F.one_hot(a.abs(), 9), torch.arange(5) * a),
    )


def reductions(x):
    return (
        *(x.sum(), x.mean((0, 2)), x.prod(1), x.amax(1, keepdim=True), *x.min(2), x.argmax(), x.std(1), x.norm(dim=0)),
        *(x.logsumexp(1), x.softmax(1), x.log_softmax(-1), x.cumsum(1), *x.topk(2), *x.sort(1, descending=True)),
    )


def views(x):
    return (
        *(x[1, ::2] * 2, x.flip(0, 2), x.roll(2, 1), x.repeat(2, 1, 1, 2), x.unfold(2, 3, 2) + 1, x.triu(1)),
        *(x.diagonal(1, 1, 2) * 2, torch.stack(x.unbind(1), 0), F.pixel_shuffle(x, 2), F.unfold(x, 2, padding=1)),
        *(F.pad(x, (2, -1, 1, 1), mode) for mode in ("constant", "reflect", "replicate")),
        (x * 2).as_strided((3, 4), (5, 2), 1) * 2,
    )


def in_place(x, mask):
    y = x * 2
    y[1:, ::2] = x[:-1, 1::2].exp()
    y[0].mul_(3)
    y.view(-1)[5] = 7
    y[mask] = -1.0
    return y.t().add_(1).relu_()


def indexing(x, rows, columns):
    return (
        *(x[rows], x[:, -columns], x[rows, :, columns], x[rows[:, None], columns], x.index_select(1, rows)),
        *(x.index_put((rows, columns), x[0, 0], accumulate=True), x.index_add(0, rows, x[:3]), x.take(rows)),
        *(x[0].gather(1, rows[None]), x[0].scatter_add(0, rows[:, None], x[1, :3, :1]), x.masked_scatter(x > 0, x * 2)),
    )


def pooling(x):
    return (
        *F.max_pool2d(x, 3, 2, 1, return_indices=True),
        *(F.max_pool2d(x, 2, ceil_mode=True), F.max_pool2d(x, 2, 1, 1, dilation=2), F.max_pool2d(x, 5, 1, 2)),
        *(F.avg_pool2d(x, 3, 2, 1, ceil_mode=True), F.avg_pool2d(x, 3, 1, 1, count_include_pad=False)),
        *(F.adaptive_avg_pool2d(x, (4, 3)), F.adaptive_max_pool2d(x, (2, 3)), F.max_pool3d(x, 2)),
        F.max_pool2d(x.round().detach() + (x - x.detach()), 3, 2),  # Ties go to the first.
    )


def resizing(x):
    smoothed = [F.interpolate(x, (7, 2), mode=mode, antialias=True) for mode in ("bilinear", "bicubic")]
    return *(F.interpolate(x, (9, 4), mode=mode) for mode in ("nearest", "bilinear", "bicubic")), *smoothed


def sampling(x, grid, points):
    return (
        F.grid_sample(x, grid, "bilinear", "reflection", align_corners=False),
        F.grid_sample(x, grid, "bicubic", "zeros", align_corners=True),
        F.grid_sample(x[:, None], points.clamp(-1, 1), "bilinear", "border", align_corners=True),
    )


def bags(table, indices, offsets, weights):
    return (
        F.embedding_bag(indices, table, offsets, mode="sum", per_sample_weights=weights, include_last_offset=True),
        *(F.embedding_bag(indices, table, offsets, mode=mode, padding_idx=2) for mode in ("mean", "max")),
    )


def orders(x, repeats):
    return (
        *(*x.cummax(1), *x.median(1), *x.kthvalue(2, 0), torch.searchsorted(x[0].sort()[0], x, right=True)),
        x.repeat_interleave(repeats, 0, output_size=5),
    )


def losses(x, y, labels):
    classes = y[0].detach().abs()
    return (
        *(F.cross_entropy(x, labels, classes, ignore_index=1, label_smoothing=0.1), F.cross_entropy(x, y.softmax(1))),
        *(F.mse_loss(x, y), F.l1_loss(x, y), F.smooth_l1_loss(x, y), F.huber_loss(x, y, reduction="none")),
        *(
            F.binary_cross_entropy_with_logits(x, y.sigmoid()),
            F.binary_cross_entropy(x.sigmoid(), y.detach().sigmoid()),
        ),
        *(F.kl_div(x.log_softmax(1), y.softmax(1), reduction="batchmean"), F.cosine_similarity(x, y)),
    )


def products(a, b, w):
    return a @ b.mT, torch.addmm(b[0, 0], a[0], w[0], beta=2, alpha=3), F.bilinear(a, a, w), torch.cdist(a, b, 3)


def convolutions(x, w):
    return (
        F.conv2d(x, w[:, :3], w[:, 0, 0, 0], stride=(2, 1), padding=(0, 2), dilation=(1, 2), groups=2),
        F.conv2d(x, w[..., :1, :1], stride=2),
        F.conv1d(x[0].transpose(0, 1), w[:, :1, 0], padding=1, groups=6),
        F.conv_transpose2d(x, w[:, :2], stride=3, padding=(0, 2), output_padding=(2, 1), groups=3),
    )


def attention(query, key, value, mask):
    shared = F.scaled_dot_product_attention(query, key[:, :2], value[:, :2], is_causal=True, enable_gqa=True)
    return shared, F.scaled_dot_product_attention(query, key, value, mask, scale=0.3)


def special_values(x):
    return (
        x.relu(),
        x.sign(),
        x.amax(1),
        x.isinf(),
        x.nan_to_num(1, 2, 3),
        *F.max_pool1d(x, 3, 2, 1, return_indices=True),
    )


def whole(low, high, *shape):
    return torch.randint(low, high, shape)


CASES = {
    activations: lambda: (variable(3, 5, 4), variable(5)),
    arithmetic: lambda: (variable(3, 8), variable(8)),
    integers: lambda: (whole(-8, 9, 4, 5), whole(1, 4, 5) * torch.tensor([1, -1, 1, -1, 1]), variable(4, 1)),
    reductions: lambda: (variable(3, 5, 4),),
    views: lambda: (variable(4, 5, 7),),
    in_place: lambda: (variable(4, 6), torch.randn(4, 6) > 1),
    indexing: lambda: (variable(4, 5, 6), torch.tensor([3, 0, 3]), torch.tensor([1, 4, 1])),
    pooling: lambda: (variable(2, 4, 9, 8),),
    resizing: lambda: (variable(2, 3, 5, 6),),
    sampling: lambda: (variable(2, 3, 5, 6), variable(2, 3, 4, 2), variable(2, 1, 2, 5, 3)),
    bags: lambda: (variable(5, 3), torch.tensor([1, 2, 4, 4, 0, 1, 2]), torch.tensor([0, 4, 4, 7]), variable(7)),
    orders: lambda: (variable(3, 6), torch.tensor([2, 0, 3])),
    losses: lambda: (variable(6, 5), variable(6, 5), torch.tensor([0, 1, 4, 2, 2, 3])),
    products: lambda: (variable(2, 3, 5), variable(2, 4, 5), variable(2, 5, 5)),
    convolutions: lambda: (variable(2, 6, 8, 7), variable(6, 6, 3, 3)),
    attention: lambda: (*(variable(2, 4, 6, 8) for _ in "qkv"), torch.ones(6, 6, dtype=torch.bool).tril(-1)),
    special_values: lambda: (torch.tensor([[-inf, -inf, 1, nan, 2], [0, inf, -1, -inf, -inf]]),),
}


@pytest.mark.parametrize("function", CASES, ids=lambda function: function.__name__)
def test_against_eager(function):
    assert_matches_eager(function, *CASES[function]())


def test_a_safe_softmax_gives_zeros_for_a_row_that_is_masked_out():
    mask = torch.tensor([[0, -inf, 0], [-inf] * 3])
    assert_matches_eager(lambda x, mask: torch.ops.aten._safe_softmax(x + mask, -1), variable(2, 3), mask)


def test_max_norm_shortens_the_rows_that_are_looked_up():
    def function(table, other, indices):
        return F.embedding(indices, table, max_norm=2.5), F.embedding_bag(indices, other, max_norm=4, norm_type=1)

    inputs = variable(7, 6), variable(7, 6), torch.tensor([[0, 2, 2], [5, 1, 2]])
    wide = list(map(widened, inputs))
    assert_all_close(run_both_ways(compiled(function), inputs), run_both_ways(function, wide))
    assert_all_close(*({"table": table, "other": other} for table, other, _ in (inputs, wide)))


def test_dropout_follows_the_seed_and_its_gradient_follows_the_mask():
    twice, x = compiled(lambda x: (F.dropout(x, 0.25), F.dropout(x, 0.25))), torch.ones(300, 400, requires_grad=True)

    def masks(seed=None):
        if seed is not None:
            torch.manual_seed(seed)
        return torch.stack(twice(x))

    first, following = masks(1), masks()
    assert torch.equal(masks(1), first)
    assert torch.equal(masks(), following)
    torch.testing.assert_close(first.unique(), torch.tensor([0, 4 / 3]))
    torch.testing.assert_close(torch.autograd.grad(first.sum(), x)[0], first.sum(0))
    samples = torch.cat([first, following, masks(2), first.roll(1, 1), first.roll(1, 2)]).detach().flatten(1)
    assert (samples.mean(1) - 1).abs().max() < 0.01
    assert (samples.corrcoef() - torch.eye(len(samples))).abs().max() < 0.015  # Five standard deviations.


def test_random_numbers_have_their_distributions():
    def draw(x):
        return torch.rand_like(x), torch.randn_like(x), x.clone().exponential_(2), torch.randint(3, 9, x.shape)

    def quantiles(sample):
        return sample.float().quantile(torch.tensor([0.02, 0.25, 0.6, 0.9, 0.98]))

    x = torch.zeros(200_000)
    for ours, theirs in zip(compiled(draw)(x), draw(x), strict=True):
        torch.testing.assert_close(quantiles(ours), quantiles(theirs), atol=0.04, rtol=0)


def test_classes_are_drawn_by_their_odds():
    def draw(odds):
        return torch.multinomial(odds.expand(20_000, 4), 2), torch.multinomial(odds, 20_000, replacement=True)

    odds = torch.tensor([1.0, 0, 6, 3])
    pairs, repeated = compiled(draw)(odds)
    assert (pairs[:, 0] != pairs[:, 1]).all()
    for sample in pairs[:, 0], repeated:
        torch.testing.assert_close(sample.bincount() / len(sample), odds / 10, atol=0.02, rtol=0)
