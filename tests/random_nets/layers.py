"""Layers that are fused, and their near misses. Each maker draws a module that keeps the channels' number.

Sequences are [batch, time, WIDTH] and images [batch, WIDTH, height, width], of any sizes.
"""

import math

import torch
from torch import nn
from torch.nn import functional as F

WIDTH, HEADS = 8, 2
LOWEST = torch.finfo(torch.float32).min


class Layer(nn.Module):
    """`function(x, *parts)`, or `function(x, mask, *parts)`. A part is a module, or the shape of a weight."""

    def __init__(self, function, *parts, reads_mask=False):
        super().__init__()
        self.function, self.reads_mask, self.count = function, reads_mask, len(parts)
        for index, part in enumerate(parts):
            made = part if isinstance(part, nn.Module) else nn.Parameter(1 + 0.5 * torch.randn(part))
            setattr(self, f"part{index}", made)

    def forward(self, x, mask=None):
        parts = [getattr(self, f"part{index}") for index in range(self.count)]
        return self.function(x, *[mask] * self.reads_mask, *parts)


def dense(outputs=WIDTH):
    return nn.Linear(WIDTH, outputs)


def conv(kernel=3, **options):
    return nn.Conv2d(WIDTH, WIDTH, kernel, padding=kernel // 2, **options)


def square(x):
    return x.pow(2).mean(-1, keepdim=True)


def centred(x, axis=-1):
    return x - x.mean(axis, keepdim=True)


def gelu_tanh(x, cubic=0.044715):
    return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + cubic * x * x * x)))


def read_twice(x):
    gate = torch.sigmoid(x)
    return x * gate + gate


def deviation_read_twice(x):
    deviation = torch.sqrt(square(centred(x)) + 1e-5)
    return centred(x) / deviation + torch.tanh(deviation)


ACTIVATIONS = {
    "silu": lambda x: x * torch.sigmoid(x),
    "silu by tanh": lambda x: x * (torch.tanh(x / 2) + 1) / 2,
    "quick gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "gelu": lambda x: x * 0.5 * (1 + torch.erf(x / math.sqrt(2))),
    "gelu by tanh": gelu_tanh,
    "hard swish": lambda x: x * F.relu6(x + 3) / 6,
    "hard swish by clamps": lambda x: x * ((x + 3).clamp(min=0).clamp(max=6) / 6),
    "hard swish by a centred clamp": lambda x: x * (x.clamp(-3, 3) / 6 + 0.5),
}
ACTIVATION_MISSES = {
    "silu with another slope": lambda x: x * torch.sigmoid(1.01 * x),
    "silu with a floor": lambda x: x * torch.sigmoid(x).clamp(min=0.01),
    "silu of a clamp": lambda x: x * torch.sigmoid(x.clamp(-4, 4)),
    "silu with a ceiling": lambda x: x.clamp(max=500) * torch.sigmoid(x),
    "silu with a shift": lambda x: x * torch.sigmoid(x + 0.02),
    "silu with a notch": lambda x: x * torch.sigmoid(x) * ((x - 40) * (x - 40) / 400).clamp(max=1),
    "silu with a detached gate": lambda x: x * torch.sigmoid(x).detach(),
    "silu whose gate is read twice": read_twice,
    "gelu without the root": lambda x: x * 0.5 * (1 + torch.erf(x)),
    "gelu with another cubic": lambda x: gelu_tanh(x, 0.05),
    "hard swish with another ramp": lambda x: x * (x + 3).clamp(0, 5) / 6,
    "hard swish of Keras 2": lambda x: x * (0.2 * x + 0.5).clamp(0, 1),
}
NORMS = {
    "rms": lambda x: x * torch.rsqrt(square(x) + 1e-6),
    "rms by a division": lambda x: x / (1e-3 + (x * x).mean(-1, keepdim=True)).sqrt(),
    "rms by a power": lambda x: x * (square(x) + 1e-5) ** -0.5,
    "layer norm": lambda x: centred(x) / torch.sqrt(square(centred(x)) + 1e-5),
    "norm along axis 1": lambda x: centred(x, 1) / (centred(x, 1).pow(2).mean(1, keepdim=True) + 0.1).sqrt(),
}
NORM_MISSES = {
    "rms with a least gain": lambda x: x * torch.rsqrt(square(x) + 1e-5).clamp(min=0.01),
    "rms with a least gain by a maximum": lambda x: (
        x * torch.rsqrt(square(x) + 1e-5).maximum(torch.tensor(0.01))
    ),
    "rms with a largest gain": lambda x: x * torch.rsqrt(square(x) + 1e-8).clamp(max=100),
    "rms with a largest power": lambda x: x * torch.rsqrt(square(x).clamp(max=1e4) + 1e-5),
    "rms of a clamp": lambda x: x * torch.rsqrt(square(x.clamp(min=-200)) + 1e-5),
    "rms with a floor for epsilon": lambda x: x * torch.rsqrt(square(x).clamp(min=0.5)),
    "rms with epsilon outside": lambda x: x / (square(x).sqrt() + 1e-3),
    "rms with epsilon inside": lambda x: x * torch.rsqrt(square(x + 1e-3)),
    "rms with two epsilons": lambda x: x / ((square(x) + 1e-5).sqrt() + 1e-3),
    "rms of a sum": lambda x: x * torch.rsqrt(x.pow(2).sum(-1, keepdim=True) + 1e-5),
    "rms with a detached gain": lambda x: x * torch.rsqrt(square(x) + 1e-5).detach(),
    "norm that is not centred": lambda x: x / torch.sqrt(square(centred(x)) + 1e-5),
    "norm by the raw power": lambda x: centred(x) / torch.sqrt(square(x) + 1e-5),
    "norm centred on another axis": lambda x: centred(x, 1) / torch.sqrt(square(centred(x, 1)) + 0.1),
    "norm without bias": lambda x: centred(x) / torch.sqrt(square(centred(x)) * (8 / 7) + 1e-5),
    "norm over two axes": lambda x: x * torch.rsqrt(x.pow(2).mean((-2, -1), keepdim=True) + 1e-5),
    "norm whose deviation is read twice": deviation_read_twice,
}
LOGARITHMS = {
    "logsigmoid": F.logsigmoid,
    "softplus": F.softplus,
    "mish": F.mish,
    "mish, spelt out": lambda x: x * torch.tanh(F.softplus(x)),
    "mish with a shift": lambda x: x * torch.tanh(F.softplus(x + 0.02)),
    "log1p of exp": lambda x: torch.log1p(x.exp()),
    "log of softmax": lambda x: x.softmax(-1).log(),
    "log of two exps": lambda x: (x.exp() + (-0.5 * x).exp()).log(),
    "log of a sigmoid with epsilon": lambda x: (x.sigmoid() + 1e-12).log(),
    "log of a clamped sigmoid": lambda x: x.sigmoid().clamp(min=1e-10).log(),
    "binary cross-entropy": lambda x: F.binary_cross_entropy_with_logits(x, 0 * x + 0.3, reduction="none"),
}
CURVES = ACTIVATIONS | ACTIVATION_MISSES | NORMS | NORM_MISSES | LOGARITHMS


def curve(name):
    """At several scales at once, since a clamp or an epsilon shows only at some."""

    def at(x, gain):
        return CURVES[name](x * (3 * gain)) / (1 if name in NORMS | NORM_MISSES else gain)

    def make(random):
        gains = [1, random.choice([15, 40])] if name in LOGARITHMS else [random.choice([1e-3, 1, 15]), 500]
        if name == "norm along axis 1":
            # Attention can leave that axis almost even. Any fused norm, PyTorch's too, then rounds badly.
            gains[1] = 5
        return Layer(lambda x: sum(at(torch.tanh(x), gain) for gain in gains))

    return make


def after_norm(random, is_image):
    """Scales, sums and activations, which may move into the norm's node."""
    if is_image:
        norm = random.choice([nn.BatchNorm2d(WIDTH), nn.GroupNorm(2, WIDTH), nn.InstanceNorm2d(WIDTH)])
    else:
        norm = random.choice([nn.LayerNorm(WIDTH), Layer(NORMS["rms"]), Layer(NORMS["layer norm"])])
    activation = random.choice(
        [F.relu, F.relu6, F.silu, F.gelu, F.hardswish, F.leaky_relu, F.mish, torch.tanh]
    )
    shape = random.choice([(WIDTH, 1, 1) if is_image else (WIDTH,)] * 2 + [(1,)])
    function = random.choice(
        [
            lambda x, norm, w, b: activation(norm(x) * w + b),
            lambda x, norm, w, b: activation((norm(x) + b) * w),
            lambda x, norm, w, b: activation(norm(x) + x) * w + b,
            lambda x, norm, w, b: activation(norm(x) + x.mean(2, keepdim=True)) * w + b,
            lambda x, norm, w, b: activation(norm(x)) + x * w + b,
            lambda x, norm, w, b: activation(y := norm(x) + x) + y * w + b,
            lambda x, norm, w, b: activation(y := norm(x)) * (y * w + b),
            lambda x, norm, w, b: activation(x) * (norm(x) * w + b).mean(1, keepdim=True),
        ]
    )
    return Layer(function, norm, shape, shape)


def split_heads(x, heads=HEADS):
    return x.reshape(x.shape[0], x.shape[1], heads, -1).transpose(1, 2)


def later(scores):
    places = torch.arange(scores.shape[-1])
    return places > places[:, None]


def guarded(weights):
    return torch.where(weights.isnan(), 0, weights)


MASKINGS = {
    "no mask": lambda s, seen: s.softmax(-1),
    "filled with -1e9": lambda s, seen: s.masked_fill(~seen, -1e9).softmax(-1),
    "filled with -1e4": lambda s, seen: s.masked_fill(~seen, -1e4).softmax(-1),
    "filled with the lowest": lambda s, seen: torch.where(seen, s, LOWEST).softmax(-1),
    "filled with -inf": lambda s, seen: s.masked_fill(later(s), -math.inf).softmax(-1),
    "filled and then scaled": lambda s, seen: (s.masked_fill(~seen, -1e9) / 3).softmax(-1),
    "filled twice": lambda s, seen: s.masked_fill(~seen, -1e9).masked_fill(later(s), -1e9).softmax(-1),
    "filled with little": lambda s, seen: s.masked_fill(~seen, -2).softmax(-1),
    "filled and then biased": lambda s, seen: (s.masked_fill(~seen, -30) + later(s) * 2).softmax(-1),
    "biased": lambda s, seen: (s - 20 * later(s)).softmax(-1),
    "capped": lambda s, seen: (2 * torch.tanh(s / 2)).softmax(-1),
    "capped and filled": lambda s, seen: (2 * torch.tanh(s / 2)).masked_fill(~seen, -1e9).softmax(-1),
    "biased and then capped": lambda s, seen: (2 * torch.tanh(s / 2 - later(s).to(s.dtype))).softmax(-1),
    "in a window": lambda s, seen: (s + torch.where(later(s) | later(s).T.tril(-2), LOWEST, 0)).softmax(-1),
    "clamped": lambda s, seen: s.clamp(max=1).softmax(-1),
    "negated": lambda s, seen: (s * -2).softmax(-1),
    "across queries": lambda s, seen: s.softmax(-2),
    "masked afterwards": lambda s, seen: s.softmax(-1) * seen,
}


def attention(name):
    def make(random):
        key_heads = random.choice([1, HEADS])
        # Padding holds whatever it likes. Its keys are huge here, and count for nothing.
        boost = 1e12 if name.startswith(("filled with -1e", "filled with the")) else 0

        def attend(x, mask, query, key, value):
            q, v = split_heads(query(x)), split_heads(value(x), key_heads)
            k = split_heads(key(x) * (1 + boost * (1 - mask[..., None])), key_heads)
            weights = MASKINGS[name](q @ k.transpose(-1, -2) * 0.7, mask[:, None, None] > 0)
            return (weights @ v).transpose(1, 2).flatten(2) + x

        narrow = WIDTH // HEADS * key_heads
        return Layer(attend, dense(), dense(narrow), dense(narrow), reads_mask=True)

    return make


BIASINGS = {
    "added": lambda s, bias, seen: s + bias,
    "with a mask": lambda s, bias, seen: s + (bias - 30 * ~seen),
    "behind a mask": lambda s, bias, seen: s + torch.where(seen | ~later(s), bias, LOWEST),
    "and then filled": lambda s, bias, seen: (s + bias).masked_fill(~seen, -1e9),
    "after a cap": lambda s, bias, seen: 2 * torch.tanh(s) + bias,
    "before a cap": lambda s, bias, seen: 2 * torch.tanh(s + bias),
    "as a factor": lambda s, bias, seen: s * bias,
    "in a stack": lambda s, bias, seen: (s.flatten(0, 1) + bias.expand_as(s).flatten(0, 1)).view(s.shape),
    "across the stack": lambda s, bias, seen: (s.reshape(HEADS, -1, *s.shape[2:]) + bias[:1, :1]).view(
        s.shape
    ),
}


def biased_attention(name):
    def make(random):
        bias_of = random.choice(
            [
                lambda x: x @ x.transpose(-1, -2) / 4,
                lambda x: x[..., :1].transpose(-1, -2),
                lambda x: x[:1, :1, :, :1] * x[:1, :1, :, 1:2].transpose(-1, -2),
            ]
        )

        def attend(x, mask, packed):
            q, k, v, source = map(split_heads, packed(x).chunk(4, -1))
            scores = BIASINGS[name](q @ k.transpose(-1, -2) * 0.7, bias_of(source), mask[:, None, None] > 0)
            return (scores.softmax(-1) @ v).transpose(1, 2).flatten(2) + x

        return Layer(attend, dense(4 * WIDTH), reads_mask=True)

    return make


def halves(x):
    return x[..., : WIDTH // HEADS // 2], x[..., WIDTH // HEADS // 2 :]


TURNS = {
    "rotary": lambda x, cos, sin: x * cos + torch.cat([-halves(x)[1], halves(x)[0]], -1) * sin,
    "rotary, unswapped": lambda x, cos, sin: x * cos + torch.cat([-halves(x)[0], halves(x)[1]], -1) * sin,
    "rotary, other sign": lambda x, cos, sin: x * cos + torch.cat([halves(x)[1], -halves(x)[0]], -1) * sin,
    "rotary by the data": lambda x, cos, sin: (
        x * cos + torch.cat([-halves(x)[1], halves(x)[0]], -1) * x.sin()
    ),
}


def rotary_attention(name):
    def attend(x, mask, packed):
        q, k, v = (
            y.reshape(*x.shape[:2], HEADS, WIDTH // HEADS).transpose(1, 2) for y in packed(x).chunk(3, -1)
        )
        angles = mask.cumsum(1)[:, None, :, None] * torch.linspace(1, 0.1, WIDTH // HEADS).to(x.dtype)
        q, k = (TURNS[name](y, angles.cos(), angles.sin()) for y in (q, k))
        return F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2) + x

    return lambda random: Layer(attend, dense(3 * WIDTH), reads_mask=True)


def stock_attention(random):
    kind = random.choice(["plain", "causal", "masked"])

    def attend(x, mask, packed):
        # Each query sees itself: for a row that sees nothing, the dynamo exporter departs from PyTorch.
        seen = (mask[:, None, None] > 0) | ((places := torch.arange(x.shape[1])) == places[:, None])
        options = {"attn_mask": seen} if kind == "masked" else {}
        operands = map(split_heads, packed(x).chunk(3, -1))
        y = F.scaled_dot_product_attention(*operands, is_causal=kind == "causal", **options)
        return y.transpose(1, 2).flatten(2) + x

    return Layer(attend, dense(3 * WIDTH), reads_mask=True)


def shuffle(order, groups=2):
    def shuffled(x, after):
        batch, _, height, width = x.shape
        grouped = x.reshape(batch, groups, WIDTH // groups, height, width)
        return after(grouped.permute(order).reshape(batch, WIDTH, height, width))

    return lambda random: Layer(shuffled, conv())


def groups_with_sides_swapped(x):
    ones = torch.ones(2, dtype=x.dtype)
    y = F.instance_norm(x.reshape(x.shape[0], 2, -1), weight=ones, bias=0 * ones)
    return y.reshape(x.shape[0], WIDTH, x.shape[3], x.shape[2])


def resize(random):
    mode = random.choice(["nearest", "bilinear", "bicubic", "bicubic"])
    amount = random.choice(
        [{"scale_factor": s} for s in (0.5, 2.0, (1.0, 2.0), (0.5, 1.5))] + [{"size": (5, 7)}]
    )
    corners = None if mode == "nearest" else "size" in amount and random.random() < 0.5
    return Layer(lambda x, after: after(F.interpolate(x, mode=mode, align_corners=corners, **amount)), conv())


def reduction(random):
    axes = random.choice([(2, 3), (2, 3), (0, 2, 3), (1,), (2,), (3,), (1, 2, 3)])
    reduce = random.choice([torch.mean, torch.amax, torch.logsumexp, lambda *given: torch.sum(*given) / 50])
    return Layer(lambda x, after: after(x * torch.tanh(reduce(x, axes, True))), conv())


def padding(random):
    mode = random.choice(["constant", "reflect", "replicate"])
    pads = random.choice([(1, 0, 0, 1), (0, 0, 0, 0), (2, -1, -1, 0) if mode == "constant" else (2, 1, 1, 2)])
    return Layer(lambda x, after: after(F.pad(x, pads, mode)), conv())


def pool(random):
    chosen = random.choice(
        [
            nn.MaxPool2d(3, 1, 1),
            nn.AvgPool2d(3, 1, 1),
            nn.AvgPool2d(3, 1, 1, count_include_pad=False),
            Layer(lambda x: x * F.adaptive_avg_pool2d(x, 1)),
        ]
    )
    return Layer(lambda x, pool, after: after(pool(x)), chosen, conv())


def fixed(function, *makers):
    return lambda random: Layer(function, *(make() if callable(make) else make for make in makers))


def broadcast(random, is_image):
    """Element-wise chains on operands that repeat along some axes, whose gradients end in sums."""
    one, other = (random.sample(range(3 + is_image), random.randint(1, 3)) for _ in range(2))
    curve = random.choice([torch.tanh, torch.erf, torch.sigmoid, F.elu, F.softsign, F.hardsigmoid, F.mish])
    function = random.choice(
        [
            lambda x, a, b, w: curve(x * a + w) * b,
            lambda x, a, b, w: torch.where(x > a, x * w, curve(b).expand_as(x)),
            lambda x, a, b, w: curve(a * b * w) + x / (1 + a * a),
            lambda x, a, b, w: (y := curve(x * w)) * y.mean(one, keepdim=True) + torch.maximum(y, b),
            lambda x, a, b, w: (y := curve(x - a)) * torch.sin(y * w) - b.expand_as(x),
            lambda x, a, b, w: curve(x * w).sum(other).sum() / 1000 + (x * a).clamp(-1, 1),
        ]
    )

    def layer(x, w):
        return function(x, x.mean(one, keepdim=True) + 0.3, x.cos().mean(other, keepdim=True), w)

    return Layer(layer, random.choice([(WIDTH, 1, 1) if is_image else (WIDTH,), (1,), ()]))


SEQUENCE_LAYERS = {
    "broadcast": lambda random: broadcast(random, is_image=False),
    **{name: curve(name) for name in CURVES},
    **{f"attention, {name}": attention(name) for name in MASKINGS},
    **{f"attention, bias {name}": biased_attention(name) for name in BIASINGS},
    **{f"attention, {name}": rotary_attention(name) for name in TURNS},
    "stock attention": stock_attention,
    "after a norm": lambda random: after_norm(random, is_image=False),
    "gated": fixed(lambda x, a, b: F.silu(a(x)) * b(x), dense, dense),
    "gated by one number": fixed(lambda x, a, b: F.gelu(a(x)) * b(x), dense, lambda: dense(1)),
    "one number plus a vector": fixed(lambda x, a, b: torch.sin(a(x) + b), lambda: dense(1), (WIDTH,)),
    "residual": fixed(lambda x, a, b: a(x) + b(x) + x, dense, dense),
    "plus a mean": fixed(lambda x, a: a(x.mean(1, keepdim=True)) + x, dense),
    "halves": fixed(lambda x: torch.cat([-x[..., 4:], x[..., :4]], -1) * x),
    "overlapping halves": fixed(lambda x: torch.cat([x[..., 3:], x[..., :3] * x[..., 2:5]], -1)),
}
IMAGE_LAYERS = {
    "broadcast": lambda random: broadcast(random, is_image=True),
    **{name: curve(name) for name in CURVES},
    "after a norm": lambda random: after_norm(random, is_image=True),
    "shuffle": shuffle((0, 2, 1, 3, 4)),
    "shuffle in four groups": shuffle((0, 2, 1, 3, 4), groups=4),
    "shuffle that also turns": shuffle((0, 2, 1, 4, 3)),
    "shuffle of groups and rows": shuffle((0, 3, 2, 1, 4)),
    "sides swapped": fixed(lambda x, a: a(x.reshape(x.shape[0], WIDTH, x.shape[3], x.shape[2])), conv),
    "cropped": fixed(lambda x, a: a(x[:, :, 1:, :-1]), conv),
    "turned": fixed(lambda x, a: a(x.transpose(2, 3)), conv),
    "rows by columns": fixed(lambda x, a: a(x.mean(2, keepdim=True) * x.mean(3, keepdim=True) + x), conv),
    "groups of a view": fixed(groups_with_sides_swapped),
    "resize": resize,
    "reduction": reduction,
    "padding": padding,
    "pool": pool,
    "residual": fixed(lambda x, a, b: F.relu(a(x) + b(x) + x), conv, lambda: conv(groups=WIDTH)),
    "one channel plus a vector": fixed(
        lambda x, a, b: a(x) + b, lambda: nn.Conv2d(WIDTH, 1, 1), (WIDTH, 1, 1)
    ),
    "dense block": fixed(
        lambda x, a, b: b(torch.cat([x, y := a(x), torch.cat([x, y], 1)[:, 4:12]], 1)),
        conv,
        lambda: nn.Conv2d(3 * WIDTH, WIDTH, 1),
    ),
    "transposed": fixed(lambda x, a: a(x), lambda: nn.ConvTranspose2d(WIDTH, WIDTH, (2, 1), (2, 1))),
    "softmax": fixed(lambda x, a: a(x.softmax(1) + x.softmax(3)), conv),
}
