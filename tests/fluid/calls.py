"""Calls in fluid's own words, which `record.py` makes in Paddle and the tests make here."""

import numpy as np


def wave(*shape, phase=0):
    return np.sin(phase + 1.7 * np.arange(np.prod(shape))).reshape(shape).astype("float32")


FEED = {
    "x": wave(4, 6) * 2,
    "y": wave(4, 6, phase=1),
    "p": (wave(4, 6, phase=2) + 1.1) / 2.2,
    "u": (wave(4, 1, phase=3) + 1.1) / 2.2,
    "v": wave(4, 1, phase=4),
    "row": wave(1, 6, phase=5),
    "two": np.array([2.5], "float32"),
    "c": wave(4, phase=6),
    "seq": wave(4, 3, 6),
    "image": wave(2, 4, 6, 5),
    "ids": np.array([[2], [0], [3], [2]]),
    "pairs": np.array([[2, 1], [0, 5], [3, 3], [2, 1]]),
    "n": np.array([1, 3, 0, 2]),
    "a": wave(4, 6) > 0,
    "b": wave(4, 6, phase=1) > 0,
}

OF_X = """abs sign ceil floor square exp erf sin cos atan relu tanh sigmoid mean logsigmoid softplus
    softsign mish gelu leaky_relu relu6 elu selu swish hard_sigmoid hard_swish cumsum argmax argmin
    zeros_like ones_like reciprocal round tanh_shrink stanh brelu soft_relu has_inf has_nan
    isfinite"""
OF_X_AND_Y = """equal not_equal less_than less_equal greater_than greater_equal elementwise_add
    elementwise_sub elementwise_mul elementwise_div elementwise_max elementwise_min
    elementwise_equal dot dist smooth_l1"""
OF_INPUT = "softmax log_softmax reduce_sum reduce_mean reduce_max reduce_min t rank shape size"
CALLS = [
    *(f"layers.{name}(x=x)" for name in OF_X.split()),
    *(f"layers.{name}(x=p)" for name in ("log", "log1p", "sqrt", "asin", "acos", "rsqrt")),
    *(f"layers.{name}(x=x, y=y)" for name in OF_X_AND_Y.split()),
    *(f"layers.logical_{name}(x=a, y=b, out=None)" for name in ("and", "or", "xor")),
    *(f"layers.{name}(input=x)" for name in OF_INPUT.split()),
    "layers.relu(x, 'named')",
    "layers.logical_not(x=a)",
    "layers.less_than(x, y, True)",
    "layers.selu(x, None, 2.0)",
    "layers.log_softmax(x, 0, 'float64')",
    "layers.prelu(image, 'channel', None, 'named')",
    "layers.prelu(image, 'all')",
    "layers.elementwise_add(seq, c, 0, 'relu')",
    "layers.elementwise_mul(seq, u, axis=0)",
    "layers.elementwise_pow(p, y)",
    "layers.reduce_sum(seq, [0, -1], True)",
    "layers.reduce_any(a, 1)",
    "layers.reduce_all(a, 0, True)",
    "layers.scale(x, 2.0, 1.0, False, 'tanh')",
    "layers.scale(x, two, 1.0)",
    "layers.scale(x, two, 1.0, False)",
    "layers.pow(p, 1.5)",
    "layers.clip(x, -0.5, 1.0)",
    "layers.cast(x, 'int32')",
    "layers.matmul(seq, y, False, True, 0.5)",
    "layers.cumsum(x, 0, True, True)",
    "layers.reshape(x=seq, shape=[0, -1], act='softmax', inplace=True)",
    "layers.flatten(image, 2)",
    "layers.squeeze(u, [1])",
    "layers.unsqueeze(x, [0, 2])",
    "layers.transpose(seq, [2, 0, 1])",
    "layers.slice(seq, [1, 2], [1, -4], [100, -1])",
    "layers.strided_slice(x, [1], [0], [6], [2])",
    "layers.concat([x, u], 1)",
    "layers.split(x, [1, -1, 2])",
    "layers.stack([x, y], -1)",
    "layers.pad(x, [0, 1, 2, 0], 0.5)",
    "layers.pad2d(image, [1, 0, 2, 1], 'reflect')",
    "layers.fill_constant([2, 3], 'float32', 1.5, force_cpu=True)",
    "layers.arange(1, 9, 3, 'int64')",
    "layers.gather(x, n, False)",
    "layers.gather(x, ids)",
    "layers.gather_nd(x, pairs)",
    "layers.scatter(x, n, y, None, False)",
    "layers.scatter_nd_add(x, pairs, c)",
    "layers.scatter_nd(pairs, c, [4, 6])",
    "layers.topk(x, 2)",
    "layers.one_hot(ids, 5)",
    "layers.one_hot(ids, 3, allow_out_of_range=True)",
    "layers.label_smooth(p, None, 0.2, 'float32')",
    "layers.sequence_mask(n, 4, 'float32')",
    "layers.sequence_mask(ids, maxlen=2)",
    "layers.cos_sim(X=x, Y=y)",
    "layers.cos_sim(x, row)",
    "layers.huber_loss(u, v, 0.5)",
    "layers.square_error_cost(x, y)",
    "layers.cross_entropy(p, ids, False, 0)",
    "layers.cross_entropy(p, p, True)",
    "layers.softmax_with_cross_entropy(x, ids, return_softmax=True)",
    "layers.sigmoid_cross_entropy_with_logits(x, p, -100, None, True)",
    "layers.accuracy(x, ids, 3, None, None)",
    "layers.dropout(x, 0.25, True)",
    "layers.fc(seq, 2, act='tanh')",
    "layers.fc(seq, 2, -1, None, False)",
    "layers.fc([x, seq, u], 2, act='tanh')",
    "layers.fc([x, y], 2, param_attr=['tied', 'tied'])",
    "layers.embedding(ids, [5, 3], True, False, 3)",
    "layers.conv2d(image, 6, [3, 2], 2, [1, 0], 1, 2, act='relu')",
    "layers.conv2d(image, 2, 2, 2, 'SAME')",
    "layers.conv2d(image, 2, 3, padding=[[0, 0], [0, 0], [1, 0], [2, 1]])",
    "layers.conv2d_transpose(image, 2, None, 3, 1, 2)",
    "layers.conv2d_transpose(image, 2, [12, 10], stride=2)",
    "layers.pool2d(image, 3, 'avg', 2, 1, ceil_mode=False)",
    "layers.pool2d(image, 2, 'max', 2, ceil_mode=True)",
    "layers.pool2d(image, 2, pool_padding=[[0, 0], [1, 0], [0, 1], [0, 0]], data_format='NHWC')",
    "layers.pool2d(image, pool_type='avg', global_pooling=True)",
    "layers.batch_norm(image, 'relu')",
    "layers.layer_norm(seq, True, False, 1)",
    "layers.instance_norm(image)",
    "layers.group_norm(image, 2, 0.1, 'scale', 'shift', 'tanh')",
    "layers.lrn(image, 3, 2.0, 0.1)",
    "layers.resize_bilinear(image, [4, 7])",
    "layers.resize_nearest(image, scale=2.0, align_corners=False)",
    "layers.image_resize(image, [9, 4], align_corners=False, align_mode=0)",
    "layers.create_parameter([2, 3], 'float32')",
    "nets.simple_img_conv_pool(image, 3, 3, 2, 2, act='relu')",
    "nets.img_conv_group(image, [3, 2], 2, [1, 0], 3, 'relu', None, [True, False], [0.3, 0.5], 2)",
    "nets.glu(x)",
    "nets.scaled_dot_product_attention(seq, seq, seq, 1, 0.25)",
    "nets.scaled_dot_product_attention(seq, seq, seq, num_heads=2, dropout_rate=0.25)",
    # The layers that are left out, and whose errors give a formula.
    "layers.addcmul(x, y, p, 0.5)",
    "layers.addmm(layers.matmul(x, y, True), layers.transpose(x, [1, 0]), p, 0.5, 2.0)",
    "layers.affine_channel(image, c, c, act='relu')",
    "layers.argsort(x, 0, True)",
    "layers.bmm(seq, layers.transpose(seq, [0, 2, 1]))",
    "layers.clamp(x, -0.5, 1.0)",
    "layers.clip_by_norm(x, 2.0)",
    "layers.elementwise_floordiv(pairs + 4, ids + 1)",
    "layers.elementwise_mod(pairs + 4, ids + 1)",
    "layers.expand(x, [2, 3])",
    "layers.expand_as(u, x)",
    "layers.fill_constant_batch_size_like(x, [-1, 2], 'float32', 1.5)",
    "layers.full([2, 3], 1.5, dtype='float32')",
    "layers.full_like(x, 1.5)",
    "layers.hard_shrink(x, 0.7)",
    "layers.index_sample(x, pairs)",
    "layers.index_select(x, n, 1)",
    "layers.kldiv_loss(x, y)",
    "layers.l2_normalize(x, 1)",
    "layers.log_loss(u, 1 - u, 0.0)",
    "layers.logsumexp(x, 1)",
    "layers.margin_rank_loss(v, u, v)",
    "layers.mse_loss(x, y)",
    "layers.mul(seq, layers.transpose(x, [1, 0]), 2)",
    "layers.ones([2], 'int64')",
    "layers.range(1, 9, 3, 'int32')",
    "layers.rank_loss(u, v, u)",
    "layers.softshrink(x, 0.7)",
    "layers.sum([x, y])",
    "layers.sums([x, y, p])",
    "layers.thresholded_relu(x, 0.7)",
    "layers.trace(layers.matmul(x, y, True))",
    "layers.zeros([2], 'float32')",
]

# Each trains `regression` for five steps.
OPTIMIZERS = [
    "optimizer.SGDOptimizer(0.1, name='named')",
    "optimizer.SGD(0.1, regularization=regularizer.L1DecayRegularizer(0.3))",
    "optimizer.Momentum(0.1, 0.8, use_nesterov=True, regularization=regularizer.L2Decay(0.3))",
    "optimizer.Adam(0.1, 0.8, 0.9, lazy_mode=False, regularization=regularizer.L2Decay(0.3))",
    "optimizer.Adagrad(0.1)",
    "optimizer.Adagrad(0.1, 0.5, initial_accumulator_value=2.0)",
    "optimizer.RMSProp(0.01)",
    "optimizer.RMSPropOptimizer(0.1, 0.8, 0.5, 0.7, True)",
]
INITIALIZERS = ["initializer.Constant(2.0, True)", "initializer.Uniform(0.0, 1e-9, 7, 3, 3, 5.0)"]


def regression(fluid, x, y):
    """Its three weights have a rate of their own, a penalty of their own, and neither."""
    slow = fluid.ParamAttr(learning_rate=0.25)
    sparse = fluid.ParamAttr(None, None, 1.0, fluid.regularizer.L1Decay(0.1), True)
    fitted = fluid.layers.fc([x, y], 6, param_attr=[slow, sparse])
    return fluid.layers.mean(fluid.layers.square_error_cost(fitted, y))


def digest(array):
    """The shape, in which one number counts as [1], and three sums that tell its entries apart."""
    array = np.atleast_1d(np.asarray(array, "float64"))
    waves = np.cos(np.outer([0.3, 1.1, 2.9], 1 + np.arange(array.size)))
    return [list(array.shape), [float(f"{value:.7g}") for value in waves @ array.ravel()]]
