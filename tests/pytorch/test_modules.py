"""What `load` makes of a module's arguments, results, state, modes and sizes."""

import copy
import dataclasses
import random
import re
from collections import OrderedDict, namedtuple

import numpy as np
import pytest
import torch
from comparing import EXECUTOR, Function, assert_close, assert_same_function, dropouts_of
from support import onnx_runner, op_types
from torch import nn
from torch.export import Dim
from torch.utils.checkpoint import checkpoint

import graphdrop as gd


def run(program, **feed):
    return EXECUTOR.run(program.clone(for_test=True), feed)


@dataclasses.dataclass
class Answer:
    scores: torch.Tensor
    nothing: None
    parts: dict


Pair = namedtuple("Pair", "left right")


class Nested(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(3, 2)

    def forward(self, input, extras, twice=False, *, mask):
        h = self.linear(input + extras["shift"]).masked_fill(mask, 0) * (2 if twice else 1)
        return Answer(h, None, {"pair": Pair(h, input), "list": [h.sum(), object()]})


def test_inputs_and_outputs_are_named_and_flattened_in_order():
    x, mask = torch.randn(1, 3), torch.tensor([[True, False]])
    module = Nested()
    program = gd.torch.load(module, (x, {"shift": x}, True), {"mask": mask})
    assert [x.name for x in program.inputs] == ["input", "extras_shift", "mask"]
    names = ["scores", "parts_pair_left", "parts_pair_right", "parts_list_0"]
    assert [y.name for y in program.outputs] == names
    x, shift, mask = torch.randn(4, 3), torch.randn(4, 3), torch.randn(4, 2) > 0
    h = module(x, {"shift": shift}, True, mask=mask).scores
    found = run(program, input=x, extras_shift=shift, mask=mask)
    for actual, expected in zip(found, (h, h, x, h.sum()), strict=True):
        assert_close(actual, expected)


def test_names_ties_buffers_and_frozen_weights_survive_a_file(tmp_path):
    module = Function(
        lambda self, ids: self.head(self.frozen(self.table(ids)) * self.gain + self.shift),
        table=nn.Embedding(5, 4),
        frozen=nn.Linear(4, 4).requires_grad_(False),
        head=nn.Linear(4, 5, bias=False),
        unused=nn.Linear(2, 2),
    )
    module.head.weight = module.table.weight
    module.register_buffer("gain", torch.rand(4))
    module.register_buffer("shift", torch.rand(4), persistent=False)
    ids = torch.tensor([[1, 2]])
    program = gd.torch.load(module, ids)
    assert set(program.state) == module.state_dict().keys() - {"head.weight"}
    assert_same_function(program, module, (ids.repeat(3, 1),))
    with gd.program_guard(program):
        gd.optimizer.SGD(0.1).minimize(gd.layers.mean(program.outputs[0] ** 2))
    EXECUTOR.run(program, {"x_0": ids})
    gd.save(program, tmp_path / "model.safetensors")
    saved = gd.torch.state_dict(gd.load(tmp_path / "model.safetensors"))

    module(ids).square().mean().backward()
    torch.optim.SGD([module.table.weight], 0.1).step()
    torch.testing.assert_close(saved, dict(module.state_dict()))
    module.load_state_dict(saved, strict=True)


def test_buffers_that_forward_writes_move_with_each_step():
    def function(self, x):
        if self.training:
            self.average.lerp_(x.mean(0).detach(), 0.5)
            self.calls = self.calls + 1
            self.total.data = self.total + x.sum()
            self.total.data.mul_(0.9)
        return x.tanh()

    module = Function(function)
    module.register_buffer("average", torch.zeros(3))
    module.register_buffer("total", torch.zeros(()))
    module.register_buffer("calls", torch.tensor(0), persistent=False)
    program = gd.torch.load(module, torch.randn(1, 3))
    for rows in (2, 5):
        assert_same_function(program, module, (torch.randn(rows, 3),))
    torch.testing.assert_close(gd.torch.state_dict(program), dict(module.state_dict()))
    assert program.state["calls"] == 2


def test_a_weight_trains_however_it_is_reached():
    first, second = nn.Parameter(torch.randn(3)), nn.Parameter(torch.randn(3))
    module = Function(lambda self, x: x * first + self.plain[0], a=first, b=second, plain=[second])
    assert_same_function(gd.torch.load(module, torch.randn(1, 3)), module, (torch.randn(4, 3),))


def test_bfloat16_comes_in_as_float32_and_goes_back():
    module = nn.Sequential(nn.Linear(3, 4), nn.LayerNorm(4)).bfloat16()
    program = gd.torch.load(module, (torch.randn(2, 3).bfloat16(),))
    assert {x.dtype for x in program.declarations} == {np.dtype("float32")}
    assert module[0].weight.dtype == torch.bfloat16
    assert_same_function(program, copy.deepcopy(module).float(), (torch.randn(5, 3),))
    before = copy.deepcopy(module.state_dict())
    module.load_state_dict(gd.torch.state_dict(program))
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)


class Restless(nn.Module):
    def __init__(self, fails):
        super().__init__()
        self.norm, self.drop, self.fails = nn.BatchNorm1d(3), nn.Dropout(), fails
        self.register_buffer("calls", torch.zeros(()))
        self.log = []

    def forward(self, x):
        self.calls += 1
        self.log.append("called")
        self.last = x.mul_(2)
        return self.drop(self.norm(x)).nonzero() if self.fails else self.drop(self.norm(x))


@pytest.mark.parametrize("fails", [False, True])
def test_the_module_the_example_and_the_generator_are_left_as_they_were(fails):
    module, x = Restless(fails).eval(), torch.ones(2, 3)
    module.drop.train()
    state, weight, draws = (
        copy.deepcopy(module.state_dict()),
        module.norm.weight,
        torch.get_rng_state(),
    )
    attributes = [{name: id(value) for name, value in vars(m).items()} for m in module.modules()]
    if fails:
        with pytest.raises(ValueError, match="nonzero"):
            gd.torch.load(module, (x,))
    else:
        with torch.inference_mode():
            EXECUTOR.run(gd.torch.load(module, (x,)), {"x": x})
    assert attributes == [{k: id(v) for k, v in vars(m).items()} for m in module.modules()]
    torch.testing.assert_close(module.state_dict(), state, rtol=0, atol=0)
    assert module.norm.weight is weight
    assert (module.log, len(module._forward_hooks), x.max()) == ([], 0, 1)
    assert torch.equal(torch.get_rng_state(), draws)


@pytest.mark.parametrize(
    "function",
    [lambda self, x: self.norm(x), lambda self, x: self.norm(x) + self.norm(x * x)],
    ids=["once", "twice"],
)
def test_batch_norm_trains_and_keeps_pytorchs_statistics(function):
    module = Function(function, norm=nn.BatchNorm1d(3, momentum=0.3))
    program = gd.torch.load(module.eval(), (torch.randn(1, 3),))
    for rows in (4, 7):
        assert_same_function(program, module.train(), (torch.randn(rows, 3) + 2,))
    torch.testing.assert_close(gd.torch.state_dict(program), dict(module.state_dict()))
    assert_same_function(program.clone(for_test=True), module.eval(), (torch.randn(1, 3),))
    torch.testing.assert_close(gd.torch.state_dict(program), dict(module.state_dict()))


def test_parts_of_a_training_module_that_are_in_eval_mode_stay_so():
    module = nn.Sequential(nn.BatchNorm1d(3), nn.Dropout(0.2), nn.Dropout(0.4))
    module[:2].eval()
    program = gd.torch.load(module, (x := torch.randn(4, 3),))
    assert [op.attrs["dropout_prob"] for op in dropouts_of(program)] == [0.4]
    assert_close(
        EXECUTOR.run(program, {"input": x}, dropouts_of(program)[0].inputs)[0], module[0](x)
    )
    torch.testing.assert_close(gd.torch.state_dict(program), dict(module.state_dict()))


def test_it_trains_compiled_and_deploys_without_dropout_or_batch_norm(tmp_path):
    layers = nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Dropout(0.1), nn.Flatten()
    module = nn.Sequential(*layers, nn.Linear(36, 2))
    x = torch.randn(64, 1, 5, 5)
    program = gd.torch.load(module, (x[:1],))
    (logits,), program.seed = program.outputs, 0
    with gd.program_guard(program):
        losses = gd.layers.softmax_with_cross_entropy(logits, gd.data("y", [None], "int64"))
        gd.optimizer.Adam(0.05).minimize(gd.layers.mean(losses))
    y = (x.mean((1, 2, 3)) > 0).long()
    gd.fit(gd.Executor(), program, {"input": x, "y": y}, epochs=15, batch_size=32, progress=False)
    module.load_state_dict(gd.torch.state_dict(program))
    assert (module.eval()(x).argmax(1) == y).float().mean() > 0.9
    model = gd.optimize_for_inference(program, [logits])
    assert op_types(model) == ["conv2d", "relu", "reshape", "fc"]
    assert_close(onnx_runner(model, tmp_path / "m.onnx")({"input": x.numpy()})[0], module(x))
    with pytest.raises(ValueError, match="lacks .* of the module's tensors"):
        gd.torch.state_dict(model)
    with pytest.raises(ValueError, match="does not come from gd.torch.load"):
        gd.torch.state_dict(gd.Program())


def test_no_grad_and_detach_stop_gradients():
    def function(self, x):
        with torch.no_grad():
            teacher = self.linear(x).tanh()
        return self.linear(x) * teacher + self.linear(x).detach() * x

    module = Function(function, linear=nn.Linear(3, 3))
    assert_same_function(gd.torch.load(module, (torch.randn(2, 3),)), module, (torch.randn(4, 3),))


def test_a_checkpointed_part_has_its_gradient():
    def function(self, x):
        return checkpoint(self.second, self.first(x), use_reentrant=True)

    module = Function(function, first=nn.Linear(3, 3), second=nn.Linear(3, 3))
    plain = nn.Sequential(OrderedDict(module.named_children()))
    assert_same_function(gd.torch.load(module, torch.randn(1, 3)), plain, (torch.randn(4, 3),))


def test_training_may_give_more_results():
    module = Function(lambda self, x: (x.sin(), x.cos()) if self.training else x.sin())
    assert_same_function(gd.torch.load(module, torch.randn(1, 3)), module, (torch.randn(4, 3),))


# Sizes.


class Counting(nn.Module):
    def forward(self, x):
        return (x.view(len(x), -1).sum(1, keepdim=True) / len(x)).squeeze()


def test_len_and_squeeze_leave_the_batch_free():
    program = gd.torch.load(Counting(), torch.randn(1, 2, 3))
    assert_same_function(program, Counting(), (torch.randn(4, 2, 3),))
    assert "len" not in globals()


def test_first_axes_that_the_model_fixes_stay_fixed():
    module = Function(lambda self, x, weight, table: x @ weight + table.view(1, 3))
    example = torch.randn(1, 4), torch.randn(4, 3), torch.randn(1, 3)
    program = gd.torch.load(module, example)
    assert [isinstance(x.shape[0], int) for x in program.inputs] == [False, True, True]
    assert_same_function(program, module, (torch.randn(5, 4), *example[1:]))


def test_dynamic_shapes_frees_other_axes_under_their_names():
    def function(self, x):
        return (x + self.positions[: x.shape[1]])[:, 1:].sum(1) / x.shape[1] ** 0.5

    module = Function(function, positions=nn.Parameter(torch.randn(9, 3)))
    shapes = [{0: Dim("rows"), 1: Dim("length", max=9)}]
    program = gd.torch.load(module, (torch.randn(1, 5, 3),), dynamic_shapes=shapes)
    assert str(program.inputs[0].type) == "f32[rows,length,3]"
    for length in (1, 9):
        assert_same_function(program, module, (torch.randn(4, length, 3),))
    with pytest.raises(gd.ShapeError, match="length <= 9"):
        run(program, x_0=torch.randn(4, 10, 3))
    with pytest.raises(ValueError, match="axis 2 of 'x_0'.* fixes it at 3"):
        gd.torch.load(module, (torch.randn(1, 5, 3),), dynamic_shapes=[{2: Dim("width")}])


@pytest.mark.parametrize(
    ("condition", "same", "other"),
    [(lambda n: n > 3, 9, 3), (lambda n: n % 2, 7, 4), (lambda n: n != 1, 2, 1)],
)
def test_a_size_that_would_take_another_branch_is_refused(condition, same, other):
    module = Function(lambda self, x: x * 2 if condition(x.shape[0]) else -x)
    program = gd.torch.load(module, (torch.randn(5, 3),))
    assert_same_function(program, module, (torch.randn(same, 3),))
    with pytest.raises(gd.ShapeError, match="the module .* where .*batch"):
        run(program, x_0=torch.randn(other, 3))


def test_an_example_of_one_row_on_a_branch_of_its_own_keeps_that_size():
    module = Function(lambda self, x: x * 2 if x.shape[0] == 1 else -x)
    program = gd.torch.load(module, (torch.randn(1, 3),))
    assert program.inputs[0].shape == (1, 3)
    assert_same_function(program, module, (torch.randn(1, 3),))


# Errors.


def test_all_that_cannot_be_read_is_in_one_error_with_paths_and_lines():
    module = nn.Sequential(
        Function(lambda self, x: torch.linalg.inv(x)),
        nn.Sequential(nn.ReLU(), Function(lambda self, x: torch.lgamma(x)[x > 0])),
    )
    with pytest.raises(ValueError, match="cannot read Sequential") as caught:
        gd.torch.load(module, (torch.randn(2, 3, 3),))
    assert re.search(r"linalg_inv.*\n +in '0' at \S+\.py:\d+", str(caught.value))
    assert re.search(r"lgamma.*\n +in '1.1' at ", str(caught.value))


class Branching(nn.Module):
    def forward(self, x):
        return x if x.sum() > 0 else -x


def line_of(module, offset=1):
    code = type(module).forward.__code__
    return f"{code.co_filename}:{code.co_firstlineno + offset}"


def test_a_branch_on_values_is_refused_at_its_line():
    with pytest.raises(ValueError, match="depends on a tensor's values") as caught:
        gd.torch.load(nn.Sequential(nn.ReLU(), Branching()), (torch.randn(2, 3),))
    assert f"'1' at {line_of(Branching())}" in str(caught.value)


class Moody(nn.Module):
    def forward(self, x):
        return x * (2 if self.training else 3)


def test_a_module_that_differs_in_eval_mode_is_refused_where_they_part():
    with pytest.raises(ValueError, match="the output 'output' differs") as caught:
        gd.torch.load(nn.Sequential(nn.Tanh(), Moody(), nn.Tanh()), (torch.randn(2, 3),))
    assert f"parted by '1' at {line_of(Moody())}" in str(caught.value)
    assert "last agree at '0'" in str(caught.value)


def test_ops_point_to_the_models_lines():
    module = Nested()
    x, mask = torch.randn(2, 3), torch.ones(2, 2, dtype=bool)
    program = gd.torch.load(module, (x, {"shift": x}), {"mask": mask})
    assert program.var("linear").producer.location == line_of(module)


def test_draws_that_a_trace_would_freeze_are_refused():
    module = Function(lambda self, x: x * 0 if self.training and random.random() < 1e-9 else x)
    with pytest.raises(ValueError, match="Python's or NumPy's generator"):
        gd.torch.load(module, (torch.randn(2, 3),))


def by_a_function(x, slope):
    class Same(torch.autograd.Function):
        forward = staticmethod(lambda context, x: x.clone())
        backward = staticmethod(lambda context, g: g * slope)

    return Same.apply(x)


def by_a_function_with_a_setup(x, slope):
    class Same(torch.autograd.Function):
        forward = staticmethod(lambda x: x.clone())
        setup_context = staticmethod(lambda context, inputs, output: None)
        backward = staticmethod(lambda context, g: g * slope)

    return Same.apply(x)


def by_a_hook(x, slope):
    if x.requires_grad:
        x.register_hook(lambda g: g * slope)
    return x


def by_a_modules_hook(x, slope):
    (same := nn.Identity()).register_full_backward_hook(lambda _, ins, outs: (ins[0] * slope,))
    return same(x)


@pytest.mark.parametrize(
    "scaled", [by_a_function, by_a_function_with_a_setup, by_a_hook, by_a_modules_hook]
)
@pytest.mark.parametrize("in_eval_too", [False, True])
def test_a_backward_of_ones_own_must_be_the_derivative(scaled, in_eval_too):
    def module(slope):
        def function(self, x):
            return 2 * scaled(self.linear(x), slope if self.training or in_eval_too else 1)

        return Function(function, linear=nn.Linear(3, 3))

    right, x = module(1), torch.randn(1, 3)
    assert_same_function(gd.torch.load(right, x), right, (torch.randn(4, 3),))
    with pytest.raises(ValueError, match="gradient of 'linear.weight'.*(backward of Same|hook)"):
        gd.torch.load(module(-1).eval(), x)


def test_a_right_backward_may_draw_and_write_in_place():
    class MaskedSoftmax(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            y, mask = x.softmax(1), torch.rand_like(x) < 0.25
            context.save_for_backward(y.clone(), mask)
            return y.masked_fill_(mask, 0).div_(0.75)

        @staticmethod
        def backward(context, g):
            y, mask = context.saved_tensors
            g = g.masked_fill(mask, 0) / 0.75
            return y * (g - (g * y).sum(1, keepdim=True))

    def function(self, x):
        h = self.linear(x)
        return MaskedSoftmax.apply(h) if self.training else h.softmax(1)

    module = Function(function, linear=nn.Linear(3, 3)).eval()
    program = gd.torch.load(module, torch.randn(1, 3))
    assert_same_function(program.clone(for_test=True), module, (torch.randn(4, 3),))


def test_a_straight_through_write_is_refused():
    def function(self, x):
        (y := self.linear(x) + 1).data.round_()
        return y

    with pytest.raises(ValueError, match="a write that autograd does not see"):
        gd.torch.load(Function(function, linear=nn.Linear(3, 3)), torch.randn(1, 3))


def test_such_a_write_is_refused_in_training_alone_but_a_read_is_not():
    def function(self, x):
        y = self.linear(x)
        if self.training:
            self.use(y.data)
        return y

    def loaded(use):
        return gd.torch.load(Function(function, linear=nn.Linear(3, 3), use=use), torch.randn(2, 3))

    assert loaded(lambda data: data.mean(0).mul_(2)).parameters()
    with pytest.raises(ValueError, match="in training it makes a write that autograd does not see"):
        loaded(lambda data: data.clamp_(-99, 99))


def test_ops_without_grad_keep_their_lines():
    def function(self, x):
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            y = self.act(x)
        return self.linear(y)

    module = Function(function, linear=nn.Linear(3, 3), act=Function(lambda _, x: x.sin()))
    (op,) = [op for op in gd.torch.load(module, torch.randn(2, 3)).ops if op.type == "sin"]
    assert "comparing.py" in op.location


def test_an_overflow_check_fails_the_run_that_it_would_have_caught():
    module = Function(lambda self, x: y if torch.isfinite(y := x.exp()).all() else y.clamp(max=9))
    program = gd.torch.load(module, (torch.randn(2, 3),))
    assert_same_function(program, module, (torch.randn(4, 3),))
    with pytest.raises(ValueError, match="tests for overflow"):
        run(program, x_0=torch.full((1, 3), 99.0))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((len, ()), TypeError, "expected a torch.nn.Module"),
        ((nn.ReLU(), {"input": torch.ones(1)}), TypeError, "args must be a tuple"),
        ((nn.ReLU(), ()), TypeError, "does not fit ReLU.forward"),
        ((nn.ReLU(), torch.ones(1), None, {"x": {}}), ValueError, "no argument named 'x'"),
        ((nn.ReLU(), torch.ones(1), None, [{3: Dim.AUTO}]), ValueError, "the axis 3"),
        ((nn.Linear(2, 2), torch.ones(1, 3)), ValueError, "(?s)fails on the example.*1x3 and 2x2"),
    ],
)
def test_bad_arguments_are_named(arguments, error, message):
    with pytest.raises(error, match=message):
        gd.torch.load(*arguments)
