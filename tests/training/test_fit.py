"""`fit`, `evaluate`, and resuming to the bit."""

import io
import sys

import numpy as np
import pytest
from support import ROOT, assert_same_state, batch, classifier, run_python

import graphdrop as gd
from graphdrop import layers, schedules
from graphdrop.optimizer import SGD, Adam

DATA, HELD_OUT = batch(50), batch(23, seed=1)
EXE = gd.Executor()


def resumable(seed=5):
    """A network with all the state there is: Adam, batch norm, schedules and masks."""
    with gd.program_guard(gd.Program(seed=seed)) as program:
        x, y = gd.data("x", [None, 20]), gd.data("y", [None], "int64")
        h = layers.batch_norm(layers.fc(x, 16), act="relu")
        logits = layers.fc(
            layers.dropout(h, schedules.Linear("epoch", 0.1, 0.4, 3)), 5, name="logits"
        )
        loss = layers.mean(layers.softmax_with_cross_entropy(logits, y), name="loss")
        layers.accuracy(logits, y, name="accuracy")
        Adam(schedules.Exponential("iteration", 0.05, 0.97)).minimize(loss)
    return program


def counter():
    """A program whose weight `seen` is the running count of each row number that it is fed."""
    with gd.program_guard(gd.Program(seed=1)) as program:
        picked = layers.gather(gd.parameter("seen", np.zeros(10)), gd.data("row", [None], "int64"))
        SGD(1.0).minimize(-layers.reduce_sum(picked))
    return program


def walker(step=1.0):
    """Its weight is `step` times the number of steps taken; "distance" is from the fed `goal`."""
    with gd.program_guard(gd.Program(seed=1)) as program:
        w = gd.parameter("w", 0.0)
        distance = layers.mean(abs(gd.data("goal", [None]) - w), name="distance")
        layers.negative(distance, name="nearness")
        SGD(step).minimize(layers.negative(w, name="loss"))
    return program


class Spy:
    """Records the rows that each step is fed."""

    def __init__(self, monkeypatch):
        self.feeds, call = [], gd.runtime.executor.CompiledProgram.__call__

        def recording(compiled, **feed):
            self.feeds.append(feed["row"].tolist())
            return call(compiled, **feed)

        monkeypatch.setattr(gd.runtime.executor.CompiledProgram, "__call__", recording)


def test_fit_is_the_plain_loop(exe):
    fitted, by_hand = resumable(), resumable()
    history = gd.fit(exe, fitted, DATA, epochs=2, batch_size=16, shuffle=False, validation=HELD_OUT)
    for epoch in range(2):
        by_hand.state.epoch = epoch
        feeds = [{name: a[i : i + 16] for name, a in DATA.items()} for i in range(0, 50, 16)]
        steps = [exe.run(by_hand, feed) for feed in feeds[:3]]
        statistics = {n: a for n, a in by_hand.state.items() if n.endswith(("mean", "variance"))}
        found = np.average([*steps, exe.run(by_hand, feeds[3])], 0, [16, 16, 16, 2])
        by_hand.state.update(statistics)  # The short batch does not move them.
        held_out = exe.run(by_hand.clone(for_test=True), HELD_OUT)
        np.testing.assert_allclose([v[epoch] for v in history.values()], [*found, *held_out], 1e-6)
    by_hand.state.epoch = 2
    assert list(history) == ["loss", "accuracy", "val_loss", "val_accuracy"]
    assert_same_state(fitted.state.snapshot(), by_hand.state.snapshot())
    assert str(fitted) == str(by_hand)


def test_each_epoch_has_every_row_once_in_an_order_that_the_seed_fixes(monkeypatch):
    spy, programs = Spy(monkeypatch), [counter(), counter(), counter()]
    programs[2].seed = 2
    for program in programs:
        gd.fit(EXE, program, {"row": np.arange(10)}, epochs=2, batch_size=4)
        assert program.state["seen"].tolist() == [2] * 10
    first, again, other = spy.feeds[:6], spy.feeds[6:12], spy.feeds[12:]
    assert [len(rows) for rows in first] == [4, 4, 2, 4, 4, 2]
    assert first[:3] != first[3:]
    assert again == first != other


ROWS = np.arange(10)


@pytest.mark.parametrize(
    "data",
    [
        ROWS,
        (ROWS,),
        (ROWS.tolist(),),
        {"row": ROWS.tolist()},
        [ROWS[:3], ROWS[3:3], ROWS[3:]],
        [{"row": ROWS[:3]}, [ROWS[3:]]],
        ({"row": ROWS[:3]}, (ROWS[3:],)),
        lambda epoch: ((np.roll(ROWS, epoch)[i::2],) for i in range(2)),
    ],
)
def test_data_may_be_arrays_or_batches(data):
    program = counter()
    assert gd.fit(EXE, program, data, epochs=2).epochs == [0, 1]
    assert program.state["seen"].tolist() == [2] * 10


def test_an_input_without_rows_is_fed_whole(program):
    rate = gd.data("rate", [])
    SGD(rate).minimize(layers.reduce_sum(gd.data("x", [None]) * gd.parameter("w", 0.0)))
    gd.fit(EXE, program, {"x": [1, 2, 3], rate: 0.5}, batch_size=2)
    assert program.state["w"] == -3


def test_a_second_fit_goes_on_from_the_first():
    straight, in_two = resumable(), resumable()
    gd.fit(EXE, in_two, DATA, epochs=1)
    assert gd.fit(EXE, in_two, DATA, epochs=3) == gd.fit(EXE, straight, DATA, epochs=3)
    assert_same_state(in_two.state.snapshot(), straight.state.snapshot())
    with pytest.warns(UserWarning, match=r"state\.epoch is already 3"):
        gd.fit(EXE, in_two, DATA, epochs=3)
    in_two.state.epoch = 0
    assert gd.fit(EXE, in_two, DATA).epochs == [0]


def test_evaluate_weighs_a_short_batch_and_changes_nothing(exe):
    program = resumable()
    gd.fit(exe, program, DATA)
    before = program.state.snapshot()
    loss, accuracy = map(float, exe.run(program.clone(for_test=True), HELD_OUT))
    found = gd.evaluate(exe, program, HELD_OUT, batch_size=10)
    assert found == pytest.approx({"loss": loss, "accuracy": accuracy}, rel=1e-6)
    assert list(gd.evaluate(exe, program, [HELD_OUT], {"hits": "accuracy"})) == ["loss", "hits"]
    model = gd.optimize_for_inference(program, ["accuracy"])
    assert gd.evaluate(exe, model, HELD_OUT) == pytest.approx({"accuracy": accuracy})
    assert_same_state(program.state.snapshot(), before)


@pytest.mark.parametrize(
    "options",
    [
        {"monitor": "distance", "higher_is_better": False},
        {"monitor": "val_nearness", "higher_is_better": True},
    ],
)
@pytest.mark.parametrize(("epochs", "ran"), [(20, 5), (4, 4)])
def test_early_stopping_puts_back_the_best_weights(options, epochs, ran):
    program, goal = walker(), {"goal": [3.2]}
    options |= {"metrics": ["distance", "nearness"], "validation": goal, "patience": 2}
    history = gd.fit(EXE, program, goal, epochs=epochs, **options)
    assert history["val_distance"] == pytest.approx([2.2, 1.2, 0.2, 0.8, 1.8][:ran], abs=1e-6)
    assert (history.best_epoch, program.state["w"], program.state.epoch) == (2, 3, ran)


@pytest.mark.parametrize("counter", ["iteration", "epoch"])
def test_the_best_weights_keep_the_rate_that_they_were_judged_at(counter, program, tmp_path):
    x, w = gd.data("x", [None]), gd.parameter("w", 1.0)
    layers.mean(layers.dropout(x, schedules.Linear(counter, 0.1, 0.9, 4)), name="kept")
    SGD(1.0).minimize(w)
    ones, options = np.ones(1), {"monitor": "kept", "higher_is_better": True}
    history = gd.fit(EXE, program, ones, epochs=9, validation=ones, patience=2, **options)
    assert history["val_kept"] == pytest.approx([0.9, 0.7, 0.5])
    gd.save(program, tmp_path / "best")
    for best in (program, gd.load(tmp_path / "best"), gd.optimize_for_inference(program, "kept")):
        assert gd.evaluate(EXE, best, ones)["kept"] == pytest.approx(0.9)
    gd.fit(EXE, program, ones, epochs=4)
    assert gd.evaluate(EXE, program, ones)["kept"] == pytest.approx(0.3)


def test_a_second_fit_need_not_beat_a_score_on_other_data():
    program = walker()
    options = {"patience": 2, "monitor": "distance", "higher_is_better": False}
    options["metrics"] = ["distance"]
    for goal, epochs in [(1, 2), (3.5, 10)]:
        gd.fit(EXE, program, {"goal": [0]}, epochs=epochs, validation={"goal": [goal]}, **options)
    assert program.state["w"] == 3


def test_a_loss_that_turns_nan_stops_fit_and_spoils_nothing(exe, tmp_path):
    feeds = [batch(8, seed) for seed in range(6)]
    good, program, path = resumable(), resumable(), tmp_path / "run.safetensors"
    good.state.epoch = 0
    for feed in feeds[:4]:
        exe.run(good, feed)
    at_the_checkpoint = good.state.snapshot()
    exe.run(good, feeds[4])
    feeds[5]["x"][0, 0] = np.nan
    with pytest.raises(gd.DivergedError, match=r"loss is nan in step 5 \(batch 5 of epoch 0\)"):
        gd.fit(exe, program, feeds, checkpoint=path, checkpoint_every=2)
    assert_same_state(gd.load(path).state.snapshot(), at_the_checkpoint)
    assert_same_state(program.state.snapshot(), good.state.snapshot())


def test_a_weight_that_overflows_under_a_finite_loss_is_not_saved(program, tmp_path):
    SGD(1.0).minimize(layers.mean(layers.sqrt(gd.parameter("w", 1.0) * gd.data("x", [None]))))
    path = tmp_path / "run.safetensors"
    with pytest.raises(gd.DivergedError, match="gradient of 'w' is nan in step 1"):
        gd.fit(EXE, program, [([1],), ([0],)], checkpoint=path, checkpoint_every=1)
    assert gd.load(path).state["w"] == 0.5


def test_a_nan_that_is_assigned_after_the_last_step_is_not_saved(tmp_path):
    def batches(epoch):
        yield {"goal": [1]}
        program.state["w"] = np.nan

    program = walker()
    with pytest.raises(gd.DivergedError, match="'w' is no longer finite"):
        gd.fit(EXE, program, batches, checkpoint=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def in_a_new_process(code, *arguments):
    folders = [str(ROOT / "tests"), str(ROOT / "tests" / "training")]
    imports = f"import sys; sys.path[:0] = {folders!r}; from test_fit import *\n"
    return run_python(imports + code, *arguments)


def test_five_steps_and_five_in_a_new_process_are_ten(tmp_path):
    program, path = resumable(), tmp_path / "run.safetensors"
    program.state.epoch = 1
    losses = []
    for step in range(10):
        if step == 5:
            gd.save(program, path)
        losses.append(EXE.run(program, batch(seed=step))[0].item())
    code = """
program = gd.load(sys.argv[1])
print([EXE.run(program, batch(seed=step))[0].item() for step in range(5, 10)])
gd.save(program, sys.argv[1])
"""
    assert in_a_new_process(code, path).strip() == str(losses[5:])
    assert_same_state(gd.load(path).state.snapshot(), program.state.snapshot())


SETTINGS = {"epochs": 12, "batch_size": 8, "validation": HELD_OUT, "patience": 3}


def interrupt_after(steps, monkeypatch):
    """As a real Ctrl-C does, it comes when the step is done and its results are not yet back."""
    call = gd.runtime.executor.CompiledProgram.__call__

    def until_interrupted(compiled, **feed):
        results = call(compiled, **feed)
        if compiled._program.state.iteration == steps:
            raise KeyboardInterrupt
        return results

    monkeypatch.setattr(gd.runtime.executor.CompiledProgram, "__call__", until_interrupted)


def test_fit_resumes_from_the_middle_of_an_epoch_in_a_new_process(tmp_path, monkeypatch):
    straight, path = resumable(), tmp_path / "run.safetensors"
    history = gd.fit(EXE, straight, DATA, **SETTINGS)
    # After the best epoch, so that the checkpoint must hold its weights too.
    stop = 7 * (history.best_epoch + 2) + 4
    assert stop < straight.state.iteration
    interrupt_after(stop, monkeypatch)
    with pytest.raises(KeyboardInterrupt):
        gd.fit(EXE, resumable(), DATA, checkpoint=path, checkpoint_every=3, **SETTINGS)
    assert gd.load(path).state.iteration % 7 != 0
    code = """
loaded, rebuilt = gd.load(sys.argv[1]), resumable(seed=None)
print(gd.fit(EXE, loaded, DATA, **SETTINGS))
print(gd.fit(EXE, rebuilt, DATA, checkpoint=sys.argv[1], resume=True, **SETTINGS))
gd.save(loaded, sys.argv[1] + "0"), gd.save(rebuilt, sys.argv[1] + "1")
"""
    assert in_a_new_process(code, path).splitlines() == [str(history)] * 2
    for suffix in "01":
        assert_same_state(gd.load(f"{path}{suffix}").state.snapshot(), straight.state.snapshot())


@pytest.mark.parametrize("data", [{"row": ROWS}, [ROWS[i : i + 2] for i in range(0, 10, 2)]])
def test_an_interrupted_fit_takes_up_at_the_next_batch(data, monkeypatch):
    program = counter()
    with monkeypatch.context() as patch:
        interrupt_after(7, patch)
        with pytest.raises(KeyboardInterrupt):
            gd.fit(EXE, program, data, epochs=2, batch_size=2)
    assert program.state["seen"].sum() == 14
    gd.fit(EXE, program, data, epochs=2, batch_size=3)
    assert program.state["seen"].tolist() == [2] * 10


def test_another_runs_checkpoint_is_not_overwritten(tmp_path):
    path, program = tmp_path / "run.safetensors", resumable()
    gd.fit(EXE, program, DATA, checkpoint=path, resume=True)
    gd.fit(EXE, program, DATA, checkpoint=path, epochs=2)
    contents = path.read_bytes()
    with pytest.raises(FileExistsError, match="4 steps of another run.*resume=True"):
        gd.fit(EXE, resumable(), DATA, checkpoint=path)
    with pytest.raises(FileExistsError, match="holds another model"):
        gd.fit(EXE, classifier(SGD(0.1)), DATA, checkpoint=path, resume=True)
    assert path.read_bytes() == contents


@pytest.mark.parametrize(
    ("data", "options", "error", "message"),
    [
        ({"x": DATA["x"], "y": DATA["y"][1:]}, {}, gd.ShapeError, r"same number of rows.*\(49,\)"),
        ({"x": DATA["x"], "label": DATA["y"]}, {}, ValueError, "no input named 'label'"),
        ({"x": DATA["x"]}, {}, ValueError, "the input 'y'"),
        ([DATA["x"], DATA["y"]], {}, ValueError, "whole arrays go in a dict or a tuple"),
        (batch(0), {}, ValueError, "no rows"),
        ("digits.npz", {}, TypeError, "got str"),
        (iter([DATA]), {"epochs": 2}, ValueError, "an iterator lasts for one epoch"),
        (DATA, {"batch_size": 0}, ValueError, "batch_size must be at least 1"),
        (DATA, {"patience": 2}, ValueError, "patience has no effect without validation"),
        (DATA, {"resume": True}, ValueError, "resume has no effect without checkpoint"),
        (DATA, {"metrics": ["logits"]}, gd.ShapeError, "must be one number"),
        (DATA, {"validation": DATA, "patience": 1, "monitor": "acc"}, ValueError, "'acc'"),
        (DATA, {**SETTINGS, "monitor": "accuracy"}, ValueError, "say higher_is_better=True or"),
        (DATA, {"validation": {"x": DATA["x"]}}, ValueError, "the input 'y'"),
        (DATA, {"validation": (DATA["x"][:, 1:], DATA["y"])}, gd.ShapeError, r"\[32,19\]"),
        (DATA, {"checkpoint": "no/such/folder"}, FileNotFoundError, "there is no folder"),
    ],
)
def test_bad_arguments_are_refused_before_any_step(data, options, error, message):
    program = resumable()
    with pytest.raises(error, match=message):
        gd.fit(EXE, program, data, **options)
    assert program.state.iteration == 0


def test_fit_refuses_a_program_that_does_not_train():
    for program in (classifier(), classifier(SGD(0.1)).clone(for_test=True)):
        with pytest.raises(ValueError, match="minimize"):
            gd.fit(EXE, program, DATA)


def test_a_bad_batch_is_reported_with_its_step():
    with pytest.raises(ValueError, match=r"(?s)index 10 .*in step 1 \(batch 1 of epoch 0\)"):
        gd.fit(EXE, counter(), [ROWS, ROWS + 1])


@pytest.mark.parametrize(("is_terminal", "progress"), [(True, True), (True, False), (False, True)])
def test_the_progress_bar_shows_only_on_a_terminal(is_terminal, progress, monkeypatch, capsys):
    stream = io.StringIO()
    stream.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", stream)
    gd.fit(EXE, classifier(SGD(0.1)), DATA, epochs=2, progress=progress)
    if is_terminal and progress:
        assert all(part in stream.getvalue() for part in ("epoch 2/2", "4/4", "loss="))
    else:
        assert stream.getvalue() == ""
    assert capsys.readouterr().out == ""


def test_the_history_plots_each_metric(tmp_path):
    metrics = {"cost in $, or $_^": "accuracy"}
    history = gd.fit(EXE, resumable(), DATA, epochs=3, validation=HELD_OUT, metrics=metrics)
    panels = history.plot(tmp_path / "history.png").axes
    assert [panel.get_title() for panel in panels] == ["loss", *metrics]
    curves = [list(line.get_ydata()) for line in panels[0].lines]
    assert curves == [history["loss"], history["val_loss"]]
    assert (tmp_path / "history.png").read_bytes().startswith(b"\x89PNG")
