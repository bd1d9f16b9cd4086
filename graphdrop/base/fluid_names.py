"""What to write for each name of Paddle's `fluid` that graphdrop leaves out."""

from __future__ import annotations

from collections.abc import Mapping
from types import ModuleType
from typing import Any, NoReturn

PADDED = (
    "sequences are padded to [batch, steps, ...], with their lengths as another input; "
    "see layers.sequence_mask, and sequence_length in layers.lstm"
)
NO_STARTUP = "a parameter has its value once it is declared; to start over, build a new Program"

# Layers that are one expression, in terms of their own arguments.
_FORMULAS = {
    "addcmul": "input + value * tensor1 * tensor2",
    "addmm": "beta * input + alpha * x @ y",
    "affine_channel": "layers.elementwise_add(layers.elementwise_mul(x, scale, 1), bias, 1, act)",
    "argsort": "layers.topk(input, input.shape[axis], axis=axis, largest=descending)",
    "bmm": "x @ y",
    "brelu": "layers.clip(x, t_min, t_max)",
    "clamp": "layers.clip(input, min, max)",
    "clip_by_norm": "x * max_norm / layers.maximum(ops.reduce_norm(x), max_norm)",
    "dist": "layers.reduce_sum(abs(x - y) ** p) ** (1 / p)",
    "dot": "layers.reduce_sum(x * y, -1, keep_dim=True)",
    "elementwise_equal": "x == y",
    "elementwise_floordiv": "x // y",
    "elementwise_mod": "x % y",
    "expand": "layers.tile(x, expand_times)",
    "expand_as": "layers.broadcast_to(x, target_tensor.shape)",
    "fill_constant_batch_size_like": (
        "layers.fill_constant([input.shape[0], *shape[1:]], dtype, value)"
    ),
    "full": "layers.fill_constant(shape, dtype, fill_value)",
    "full_like": "layers.ones_like(input) * fill_value",
    "hard_shrink": "layers.where(abs(x) > threshold, x, 0)",
    "has_inf": "layers.reduce_any(abs(x) == float('inf'))",
    "has_nan": "layers.reduce_any(layers.isnan(x))",
    "index_sample": "layers.take_along_axis(x, index, 1)",
    "index_select": "layers.gather(input, index, axis=dim)",
    "isfinite": "layers.reduce_all(abs(x) < float('inf'))",
    "kldiv_loss": "layers.mean(layers.where(target > 0, target * (layers.log(target) - x), 0))",
    "l2_normalize": "x / layers.sqrt(layers.reduce_sum(x * x, axis, keep_dim=True) + epsilon)",
    "log_loss": "layers.binary_cross_entropy(input, label)",
    "logsumexp": "layers.reduce_max(x - layers.log_softmax(x, dim), dim, keepdim)",
    "margin_rank_loss": "layers.relu(margin - label * (left - right))",
    "mse_loss": "layers.mean(layers.square_error_cost(input, label))",
    "mul": "ops.fc(x, y, num_flatten_dims=x_num_col_dims)",
    "ones": "layers.fill_constant(shape, dtype, 1)",
    "range": "layers.arange(start, end, step, dtype)",
    "rank": "input.ndim",
    "rank_loss": "layers.sigmoid_cross_entropy_with_logits(left - right, label)",
    "reciprocal": "1 / x",
    "round": "layers.sign(x) * layers.floor(abs(x) + 0.5)",
    "rsqrt": "1 / layers.sqrt(x)",
    "shape": "input.shape",
    "size": "math.prod(input.shape)",
    "smooth_l1": "layers.reduce_sum(layers.flatten(layers.huber_loss(x, y, 1.0)), 1, True)",
    "soft_relu": "layers.softplus(layers.clip(x, -threshold, threshold))",
    "softshrink": "x - layers.clip(x, -alpha, alpha)",
    "stanh": "scale_b * layers.tanh(scale_a * x)",
    "sum": "sum(x)",
    "sums": "sum(input)",
    "t": "input.T",
    "tanh_shrink": "x - layers.tanh(x)",
    "thresholded_relu": "layers.where(x > threshold, x, 0)",
    "trace": "layers.einsum('ii', input)",
    "zeros": "layers.fill_constant(shape, dtype, 0)",
}

# In the tables from here on, a key lists the names that one piece of advice is for.
LAYERS = {name: f"write `{formula}`" for name, formula in _FORMULAS.items()} | {
    "assign create_tensor": "a value is assigned once; use it as it is, or constant(array)",
    "create_global_var": "use parameter(name, value, trainable=False), and program.state[name]",
    "increment autoincreased_step_counter": "program.state.iteration counts the steps",
    "diag eye linspace meshgrid tril triu": "use constant() of NumPy's, or compare layers.arange",
    "flip reverse": "slice it, as in x[:, ::-1]",
    "crop crop_tensor unstack": "slice it, as in x[:, 1:3], or use layers.split",
    "roll": "use layers.concat of two slices",
    "pad_constant_like": "use layers.pad",
    "multiplex": "use layers.take_along_axis of layers.stack",
    "reduce_prod": "for positive values, use layers.exp of layers.reduce_sum of layers.log",
    "pixel_shuffle shuffle_channel space_to_depth": "use layers.reshape and layers.transpose",
    "maxout": "use layers.reshape and layers.reduce_max",
    "bilinear_tensor_product cross kron fsp_matrix": "use layers.einsum",
    "conv3d": "use ops.conv3d(x, weight, bias), with layers.create_parameter",
    "conv3d_transpose": "use ops.conv3d_transpose(x, weight, bias), with layers.create_parameter",
    "pool3d": "use ops.pool3d",
    "adaptive_pool2d adaptive_pool3d": "use layers.pool2d or ops.pool3d, with global_pooling=True "
    "for one result, or else a window and stride of size // results",
    "interpolate resize_trilinear image_resize_short": "use layers.image_resize",
    "inplace_abn data_norm": "use layers.batch_norm",
    "uniform_random uniform_random_batch_size_like": "use ops.uniform_random(shape=...)",
    "gaussian_random gaussian_random_batch_size_like randn": "use ops.gaussian_random(shape=...)",
    "randint randperm sampling_id random_crop": "draw it with NumPy, and feed it",
    "nce hsigmoid sampled_softmax_with_cross_entropy": "use layers.softmax_with_cross_entropy",
    "auc mean_iou chunk_eval edit_distance allclose Print": "fetch the values, and use NumPy",
    "nonzero unique unique_with_counts is_empty": "no shape depends on values; use layers.where",
    "py_func": "write its formula as an op, with @graphdrop.op",
    "exponential_decay natural_exp_decay": "use schedules.Exponential('iteration', learning_rate, "
    "gamma), with gamma the factor of one step, or schedules.Step for a staircase",
    "inverse_time_decay": "use schedules.Inverse('iteration', learning_rate, "
    "decay_rate / decay_steps, 1)",
    "polynomial_decay": "use schedules.Linear('iteration', learning_rate, end_learning_rate, "
    "decay_steps), or feed the rate",
    "piecewise_decay": "use schedules.Map('iteration', dict(zip([0, *boundaries], values)))",
    "cosine_decay": "use schedules.Cosine('epoch', learning_rate, 0, epochs)",
    "linear_lr_warmup noam_decay": "use schedules.Ramp(schedule, warmup_steps), or feed the rate",
    "py_reader create_py_reader_by_data double_buffer read_file": "give the reader to fit",
    "load": "assign the array to program.state[name]",
    "cond case switch_case IfElse Switch": "compute both branches, and choose with layers.where",
    "While while_loop StaticRNN DynamicRNN rnn RNNCell create_array array_write array_read "
    "array_length tensor_array_to_tensor": "use layers.scan",
    "dynamic_lstm dynamic_lstmp lstm_unit LSTMCell": "use layers.lstm(x, hidden_size, "
    "sequence_length=lengths) on padded sequences. It includes the fc of its input",
    "dynamic_gru gru_unit GRUCell": "use layers.gru(x, hidden_size, sequence_length=lengths) on "
    "padded sequences. It includes the fc of its input",
    "beam_search beam_search_decode gather_tree dynamic_decode Decoder BasicDecoder "
    "BeamSearchDecoder DecodeHelper TrainingHelper GreedyEmbeddingHelper SampleEmbeddingHelper "
    "ctc_greedy_decoder crf_decoding": "decode in a Python loop, which runs a program for a step",
    "sequence_pool": f"reduce axis 1 of layers.where(mask, x, fill), since {PADDED}",
    "sequence_softmax": f"use layers.softmax of layers.where(mask, x, -1e9), since {PADDED}",
    "sequence_conv row_conv": f"use ops.conv1d with data_format='NLC', since {PADDED}",
    "sequence_first_step sequence_last_step": f"use layers.take_along_axis, since {PADDED}",
    "sequence_concat sequence_slice sequence_expand sequence_expand_as sequence_pad sequence_unpad "
    "sequence_reshape sequence_scatter sequence_enumerate sequence_reverse lod_reset lod_append "
    "im2sequence reorder_lod_tensor_by_rank": PADDED,
    "prior_box density_prior_box multi_box_head bipartite_match target_assign detection_output "
    "ssd_loss rpn_target_assign retinanet_target_assign anchor_generator generate_proposals "
    "roi_perspective_transform generate_proposal_labels generate_mask_labels iou_similarity "
    "box_coder polygon_box_transform yolov3_loss yolo_box box_clip multiclass_nms matrix_nms "
    "locality_aware_nms retinanet_detection_output distribute_fpn_proposals roi_pool roi_align "
    "box_decoder_and_assign collect_fpn_proposals psroi_pool prroi_pool deformable_roi_pooling": (
        "there are no detection ops; work out boxes and targets with NumPy, outside the program"
    ),
    "Uniform Normal Categorical MultivariateNormalDiag center_loss bpr_loss warpctc npair_loss "
    "teacher_student_sigmoid_loss sigmoid_focal_loss dice_loss linear_chain_crf spectral_norm "
    "diag_embed affine_grid grid_sampler similarity_focus hash add_position_encoding unfold "
    "merge_selected_rows get_tensor_from_selected_rows temporal_shift continuous_value_model "
    "deformable_conv filter_by_instag shard_index": (
        "nothing here is the same; build it from other layers, or as an op with @graphdrop.op"
    ),
}

NETS = {"sequence_conv_pool": LAYERS["sequence_conv row_conv"]}
INITIALIZERS = {"Bilinear BilinearInitializer": "give an array, or use layers.resize_bilinear"}
OPTIMIZERS = {
    "Adamax AdamaxOptimizer LambOptimizer": "the nearest are Adam and AdamW",
    "Adadelta AdadeltaOptimizer DecayedAdagrad DecayedAdagradOptimizer": "the nearest is RMSProp",
    "Ftrl FtrlOptimizer": "the nearest is Adagrad with regularization=regularizer.L1Decay(c)",
    "LarsMomentum LarsMomentumOptimizer DGCMomentumOptimizer": "the nearest is Momentum",
    "Dpsgd DpsgdOptimizer": "nothing here trains with differential privacy",
    "ModelAverage ExponentialMovingAverage LookaheadOptimizer": "average program.state's arrays",
    "RecomputeOptimizer PipelineOptimizer": "use the optimizer that it wraps",
}

_SAVING = (
    "save(program, path) and load(path) hold a program with its weights, which are program.state. "
    "For save_inference_model, save optimize_for_inference(program, targets). "
    "For a model that Paddle saved, use paddle2onnx and onnx.load"
)
_FEEDING = "give the reader to fit(executor, program, reader), or feed a dict of arrays"
TOP_LEVEL = {
    "CPUPlace cpu_places": "write Executor('cpu')",
    "CUDAPlace CUDAPinnedPlace cuda_places cuda_pinned_places is_compiled_with_cuda device_guard": (
        "write Executor('gpu'), or 'gpu:1' for the second"
    ),
    "default_startup_program": NO_STARTUP,
    "DataFeeder DataFeedDesc DatasetFactory InMemoryDataset QueueDataset dataset reader": _FEEDING,
    "io": f"{_SAVING}. For a DataLoader or batch, {_FEEDING}",
    "load_program_state set_program_state save_dygraph load_dygraph": _SAVING,
    "global_scope scope_guard Scope": "program.state[name] reads or assigns a weight",
    "CompiledProgram BuildStrategy ExecutionStrategy memory_optimize release_memory": (
        "run the program itself, since every run is compiled. For with_data_parallel, use "
        "distributed.data_parallel"
    ),
    "ParallelExecutor DistributeTranspiler DistributeTranspilerConfig transpiler fleet incubate": (
        "use distributed.data_parallel"
    ),
    "LoDTensor LoDTensorArray Tensor create_lod_tensor create_random_int_lodtensor": PADDED,
    "backward": "for append_backward, write gradients(loss, program.parameters())",
    "clip": "give the optimizer grad_clip=n, which is GradientClipByGlobalNorm(n)",
    "embedding one_hot": "use the one in layers, which replaces a last axis that is declared as 1",
    "param_attr": "write graphdrop.ParamAttr",
    "WeightNormParamAttr": "give the layer g * v / ops.reduce_norm(v, dim=0) as its param_attr",
    "framework executor core": "Program, Variable, Executor and program_guard are at the top level",
    "unique_name name_scope": "names are counted in each program, and every layer takes name=",
    "metrics average evaluator": "fit and evaluate average the metrics over the rows",
    "profiler": "use profile(executor, program, feed)",
    "load_op_library": "write the op's formula, with @graphdrop.op",
    "set_flags get_flags": "there are no flags; for FLAGS_check_nan_inf, use find_non_finite",
    "dygraph enable_dygraph disable_dygraph enable_imperative disable_imperative in_dygraph_mode "
    "enable_static": "every program is static",
}
PROGRAM = {
    "random_seed global_seed": "write Program(seed=n), or reset_default_program(seed=n)",
    "global_block current_block block blocks num_blocks list_vars": (
        "use program.ops, program.variables and program.var(name)"
    ),
    "all_parameters": "write program.parameters()",
    "to_string parse_from_string": "use str(program) and parse(text)",
}
VARIABLE = {
    "stop_gradient": "use the result of layers.stop_gradient(x), or minimize's no_grad_set. "
    "An input needs neither",
    "persistable": "any value can be fetched, and program.state holds those that last",
    "lod_level": PADDED,
}
EXECUTOR = {"close": "there is nothing to close", "train_from_dataset infer_from_dataset": _FEEDING}
OPTIMIZER = {"backward apply_gradients apply_optimize": "minimize(loss) does it all"}


def explain_absences(owner: ModuleType | type, advice: Mapping[str, str]) -> None:
    """Have these names of a module or a class raise an AttributeError with their advice."""
    errors = {
        name: f"{owner.__name__} leaves out Paddle's {name}: {text}"
        for names, text in advice.items()
        for name in names.split()
    }
    if isinstance(owner, type):
        for name, message in errors.items():

            def refuse(*_: object, message: str = message) -> NoReturn:
                raise AttributeError(message)

            setattr(owner, name, property(refuse, refuse))
        return
    own = vars(owner).get("__getattr__")

    def missing(name: str) -> Any:
        if own and name not in errors:
            return own(name)
        raise AttributeError(
            errors.get(name, f"module {owner.__name__!r} has no attribute {name!r}")
        )

    vars(owner)["__getattr__"] = missing
