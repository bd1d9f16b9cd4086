"""A Hypothesis strategy for programs. Each move maps [n, WIDTH] values to another such value."""

import numpy as np
from hypothesis import strategies as st
from support import DOWNGRADE, UPSCALE

import graphdrop as gd
from graphdrop import layers, schedules

WIDTH = 8
ACTIVATIONS = [
    *(layers.relu, layers.tanh, layers.sigmoid, layers.gelu, layers.softmax, layers.abs),
    *(layers.leaky_relu, layers.silu, layers.negative, layers.identity, layers.stop_gradient),
]
SCHEDULE = schedules.Exponential("iteration", 0.4, 0.8)


class Builder:
    def __init__(self, draw, dtype):
        self.draw, self.dtype = draw, dtype
        self.values = [gd.data("x", ["n", WIDTH], dtype)]
        self.program = self.values[0].program

    def one_of(self, *choices):
        return self.draw(st.sampled_from(choices))

    def earlier(self):
        return self.one_of(*self.values[::-1])

    def weight(self, *shape):
        """One of two weights of this shape, so that they come to be shared."""
        name = f"w{self.one_of(0, 1)}_{'x'.join(map(str, shape))}"
        if name not in self.program.variables:
            value = self.program.weight_generator().normal(0, 0.4, shape)
            gd.parameter(name, value.astype(self.dtype))
        return self.program.var(name)

    def input(self, name, shape, dtype):
        known = self.program.variables
        return known[name] if name in known else gd.data(name, shape, dtype)

    def rate(self, *numbers):
        rate = self.one_of(*numbers, "fed", SCHEDULE)
        return self.input("rate", [], "float32") if rate == "fed" else rate

    def linear(self, x):
        weight = self.weight(WIDTH, WIDTH)
        return self.one_of(
            lambda: gd.ops.fc(x, weight, self.weight(WIDTH)),
            lambda: x @ weight,
            lambda: x @ weight.T,
            lambda: layers.matmul(x, weight, transpose_y=True, alpha=0.5),
            lambda: x @ layers.drop_connect(weight, 0.3, dropout_implementation=DOWNGRADE),
        )()

    def dropout(self, x):
        return layers.dropout(
            x,
            self.rate(0.3, 0.0, 1.0),
            is_test=self.one_of(None, True, False),
            seed=self.one_of(None, None, 0),
            dropout_implementation=self.one_of(DOWNGRADE, UPSCALE),
            axis=self.one_of(None, None, 0, 1),
        )

    def noise(self, x):
        layer = self.one_of(
            layers.alpha_dropout, layers.gaussian_dropout, layers.gaussian_noise, layers.drop_path
        )
        return layer(x, self.rate(0.2), is_test=self.one_of(None, True, False))

    def activation(self, x):
        return self.one_of(*ACTIVATIONS)(x)

    def scales(self, x):
        for _ in range(self.one_of(1, 2)):
            factor, bias = self.one_of(0.5, -2.0, 1.0, 0.0), self.one_of(0.0, 0.0, 0.25)
            x = layers.scale(x, factor, bias, self.one_of(True, False))
        return x

    def combination(self, x):
        return self.one_of(layers.add, layers.subtract, layers.multiply)(x, self.earlier())

    def duplicate(self, x):
        """The op that made `x` once more, which for a dropout is another draw."""
        op = x.producer
        if op is None or op.writes or len(op.outputs) > 1:
            return x * 1
        attrs = {key: None if key == "stream" else value for key, value in op.attrs.items()}
        return x + op.definition(*op.inputs, **attrs)

    def constants(self, x):
        row = gd.constant(np.linspace(-1, 1, WIDTH), self.dtype)
        return (
            x
            + self.one_of(
                lambda: layers.tanh(row * 2 + 1),
                lambda: layers.exp(self.weight(WIDTH)) * row,
                lambda: layers.dropout(row, self.rate(0.3)),
                lambda: layers.broadcast_to(row, x.shape),
                lambda: 0,
            )()
        )

    def rearrangement(self, x):
        perms = st.permutations(range(4))
        y = layers.reshape(layers.reshape(x, [0, 2, 4]), [0, 2, 2, 2])
        y = layers.transpose(layers.transpose(y, self.draw(perms)), self.draw(perms))
        return layers.reshape(y, x.shape)

    def slices(self, x):
        cut = self.one_of(3, 0, 4)
        return layers.concat([x[:, cut:], self.earlier()[:, ::-1][:, :cut]], axis=1)

    def reduction(self, x):
        reduce = self.one_of(layers.reduce_mean, layers.reduce_sum, layers.reduce_max)
        return x + 0.25 * reduce(self.earlier(), dim=self.one_of(0, 1, None), keep_dim=True)

    def normalization(self, x):
        return self.one_of(layers.layer_norm, layers.batch_norm)(x, epsilon=0.1)

    def convolution(self, x):
        y = layers.conv2d(layers.reshape(x, [0, 2, 2, 2]), 2, 3, 1, 1, groups=self.one_of(1, 2))
        for step in self.draw(st.lists(st.sampled_from(range(4)), max_size=3)):
            y = [
                lambda y: layers.batch_norm(y, epsilon=0.1),
                lambda y: layers.dropout(y, 0.3),
                lambda y: layers.spatial_dropout(y, 0.3),
                lambda y: layers.pool2d(y, 3, self.one_of("avg", "max"), 1, 1),
            ][step](y)
        return layers.reshape(y, x.shape)

    def attention(self, x):
        shape = self.one_of([-1, 2, 4], [1, -1, WIDTH])
        y = layers.multi_head_attention(
            layers.reshape(x, shape),
            num_heads=2,
            dropout_prob=0.2,
            causal=self.one_of(False, True),
            dropout_implementation=self.one_of(UPSCALE, DOWNGRADE),
        )
        return layers.reshape(y, x.shape)

    def lookup(self, x):
        return x + layers.gather(self.weight(WIDTH, WIDTH), self.input("ids", ["n"], "int64"))

    def loop(self, x):
        """Three turns, of moves that may read the carry, the row and what came before."""
        outer, moves = self.values, [m for m in MOVES if m not in NOT_IN_LOOPS]

        def turn(carry, row):
            self.values = [*outer, row, carry]
            for move in self.draw(st.lists(st.sampled_from(moves), min_size=1, max_size=4)):
                self.values.append(move(self, self.one_of(self.values[-1], carry, row)))
            return layers.tanh(self.values[-1]), self.earlier()

        rows = layers.concat([self.earlier()[None] for _ in range(3)])
        last, ys = layers.scan(turn, x, rows, reverse=self.one_of(False, True))
        self.values = outer
        return self.one_of(lambda: last, lambda: last + ys[1], lambda: layers.reduce_mean(ys, 0))()


NOT_IN_LOOPS = (Builder.normalization, Builder.convolution)  # Batch norm updates state.
MOVES = [
    *[Builder.linear, Builder.dropout] * 2,
    *(Builder.activation, Builder.scales, Builder.combination, Builder.duplicate, Builder.noise),
    *(Builder.constants, Builder.rearrangement, Builder.slices, Builder.reduction),
    *(Builder.normalization, Builder.convolution, Builder.attention, Builder.lookup),
    Builder.loop,
]


@st.composite
def programs(draw):
    """A training program with or without an optimizer, a test program, or a Monte Carlo one."""
    with gd.program_guard(gd.Program(seed=draw(st.integers(0, 3)))) as program:
        builder = Builder(draw, draw(st.sampled_from(["float32", "float64"])))
        for move in draw(st.lists(st.sampled_from(MOVES), min_size=3, max_size=10)):
            source = builder.one_of(builder.values[-1], builder.values[-1], None)
            builder.values.append(move(builder, builder.earlier() if source is None else source))
        outputs = [builder.values[-1], *(builder.earlier() for _ in range(builder.one_of(0, 1, 2)))]
        mode = builder.one_of("test", "optimizer", "monte carlo", "forward", "gradient")
        if mode == "optimizer":
            gd.optimizer.Momentum(0.1, 0.9).minimize(layers.mean(builder.linear(outputs[0]) ** 2))
        elif mode == "gradient":
            outputs += gd.gradients(layers.tanh(outputs[0]), builder.values[0])
    program.outputs = list(dict.fromkeys(outputs))
    generator = np.random.default_rng(0)
    for name, value in program.state.items():  # Biases of 0 and variances of 1 would hide faults.
        if value.dtype.kind == "f":
            noise = generator.uniform(0.05, 0.3, value.shape)
            program.state[name] = (value + noise).astype(value.dtype)
    program.state.iteration = builder.one_of(0, 3)
    if mode in ("test", "monte carlo"):
        return program.clone(for_test=True, keep_dropout=mode == "monte carlo")
    return program
