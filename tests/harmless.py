"""What optimizing must do to any ONNX file, judged by the onnx package and by ONNX Runtime."""

import copy

import onnx
from onnx_support import assert_agree, session

import graphdrop as gd


def nodes_in(model):
    """Those in bodies and functions too."""
    pending = [node for body in (model.graph, *model.functions) for node in body.node]
    for node in pending:
        pending += [inner for attribute in node.attribute for inner in attribute.g.node]
    return pending


def in_test_mode(model):
    model = copy.deepcopy(model)
    for node in nodes_in(model):
        if node.op_type == "Dropout":
            del node.input[1:]
        if node.op_type == "BatchNormalization":
            del node.output[1:]
            for attribute in node.attribute:
                if attribute.name == "training_mode":
                    attribute.i = 0
    return model


def optimized(program, path):
    gd.onnx.save(gd.optimize_for_inference(program), path)
    return onnx.load(path)


def is_valid(model):
    try:
        onnx.checker.check_model(model)
    except onnx.checker.ValidationError:
        return False
    return True


def assert_harmless(
    path, folder, *feeds, program=None, is_reused=True, reference=None, tolerance=1e-5
):
    """Returns the optimized model. Only a program that still knows its file `is_reused`."""
    original, first = onnx.load(path), folder / "first.onnx"
    model = optimized(program or gd.onnx.load(path), first)
    assert is_valid(model) or not is_valid(original)
    assert "Dropout" not in [node.op_type for node in nodes_in(model)]
    assert [y.name for y in model.graph.output] == [y.name for y in original.graph.output]
    if is_reused:
        assert len(nodes_in(model)) <= len(nodes_in(original))
        assert model.ByteSize() <= original.ByteSize()
        assert model.opset_import == original.opset_import
        assert optimized(gd.onnx.load(first), folder / "second.onnx") == model
    if feeds:
        # ONNX Runtime's own rewrites break some originals that have Identity nodes.
        before, after = session(reference or in_test_mode(original), rewrites=False), session(model)
        for feed in feeds:
            own = {x.name: feed[x.name] for x in after.get_inputs()}
            assert_agree(after.run(None, own), before.run(None, feed), tolerance)
    return model
