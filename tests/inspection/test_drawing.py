import sys
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest
from support import classifier

import graphdrop as gd
from graphdrop import layers, passes
from graphdrop.inspection import drawing
from graphdrop.testing import diff

SVG = "{http://www.w3.org/2000/svg}"
NAMES = [
    "<b>\"a\" &amp; 'b'</b>",
    "<script>x</script>",
    r"\N \G \\ \l" + "\\",
    "веса 重み 😀",
    "]]>",
]


def texts(path):
    return [text.text for text in ElementTree.parse(path).iter(f"{SVG}text")]


def chain(length, rates=lambda number: 0.1 + number / 1e4):
    with gd.program_guard(gd.Program()) as program:
        h = gd.data("x", [None, 4])
        for number in range(length // 3):
            h = h + layers.tanh(layers.dropout(h, rates(number)))
    return program


def transformer(rates):
    with gd.program_guard(gd.Program(seed=1)) as program:
        ids = gd.data("ids", ["batch", "length"], "int64")
        h, padding = layers.embedding(ids, [9, 4]), ids == 0
        for number, rate in enumerate(rates):
            seen = layers.multi_head_attention(h, None, None, 2, 0.1, key_padding_mask=padding)
            h = layers.layer_norm(h + seen, begin_norm_axis=-1)
            wide = layers.fc(h, 8, 2, act="gelu", name=f"wide{number}")
            h = layers.layer_norm(
                h + layers.dropout(layers.fc(wide, 4, 2), rate), begin_norm_axis=-1
            )
        layers.fc(h, 3, 2, name="logits")
    return program


def size_of(path):
    return tuple(map(float, ElementTree.parse(path).getroot().get("viewBox").split()[2:]))


def fits_a_screen(path):
    width, height = size_of(path)
    return width < 1920 and height < 1080


def counts(path):
    return [int(text.split()[0]) for text in texts(path) if text.endswith(" times")]


class Page(HTMLParser):
    def __init__(self, markup):
        super().__init__()
        self.tags, self.text = set(), ""
        self.feed(markup)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)

    def handle_data(self, data):
        self.text += data


def test_a_picture_shows_ops_weights_modes_and_an_arrow_per_operand(tmp_path):
    classifier().draw(path := tmp_path / "g.svg")
    shown = texts(path)
    assert (shown.count("fc"), shown.count("dropout"), shown.count("is_test=False")) == (2, 2, 2)
    assert {"hidden.w: f32[20,33]", "input x: f32[n0,20]", "output loss"} <= set(shown)
    assert path.read_text().count('class="edge"') == 9
    assert "support.py" in path.read_text()
    assert "/support.py" not in path.read_text()


@pytest.mark.parametrize(("name", "start"), [("g.png", b"\x89PNG"), ("g.PDF", b"%PDF")])
def test_the_suffix_picks_the_format(tmp_path, name, start):
    classifier(gd.optimizer.Adam()).draw(tmp_path / name)
    assert (tmp_path / name).read_bytes().startswith(start)


def test_a_diffs_picture_marks_its_ops(tmp_path):
    before = classifier().clone(for_test=True)
    diff(before, passes.simplify_dropout(before)).draw(path := tmp_path / "d.svg")
    shown = texts(path)
    assert [shown.count(text) for text in ("\N{MINUS SIGN} dropout", "+ scale", "fc")] == [2, 2, 4]


def test_programs_without_ops_can_be_drawn(tmp_path):
    bare = gd.parse("input %x: f32[2]\nparameter %w: f32[2]\noutput %w")
    diff(gd.Program(), bare).draw(path := tmp_path / "d.svg")
    assert {"input x: f32[2]", "parameter w: f32[2]", "output w"} <= set(texts(path))


def test_600_ops_make_a_page_not_a_ribbon(tmp_path):
    chain(600).draw(path := tmp_path / "g.svg")
    width, height = size_of(path)
    assert 0.4 < width / height < 2.5
    shown = texts(path)
    assert shown.count("tanh") == 200
    assert sum(" to " in text for text in shown) == sum(" from " in text for text in shown) > 0


@pytest.mark.parametrize("name", NAMES)
def test_names_stay_text(tmp_path, program, name):
    layers.dropout(gd.data("x", [name]), 0.5, name=name)
    program.draw(path := tmp_path / "g.svg")
    assert f"output {name}" in texts(path)
    trace = passes.trace_inference(program)
    for shown in (program, diff(program, trace.after), trace):
        page = Page(shown._repr_html_())
        assert not page.tags & {"b", "script"}
        assert ("svg" in page.tags) == (shown is not trace)
        assert repr(program.ops[0]) in page.text


def test_control_characters_are_spelt_out_and_other_scripts_are_not(tmp_path, program):
    layers.relu(gd.data("вес\n\x00\x1b[2J", [1]))
    program.draw(path := tmp_path / "g.svg")
    assert r"input вес\n\u0000\u001b[2J: f32[1]" in texts(path)
    assert r'%"вес\n\u0000\u001b[2J"' in str(program)


def test_what_cannot_be_drawn_is_refused_and_still_displays_as_text(tmp_path, monkeypatch):
    with pytest.raises(ValueError, match=r"must end in \.svg, \.png or \.pdf"):
        chain(3).draw(tmp_path / "g.txt")
    huge = chain(drawing.MAX_OPS + 3)
    with pytest.raises(ValueError, match="cannot draw 5,001 ops"):
        huge.draw(tmp_path / "g.svg")
    assert "svg" not in Page(huge._repr_html_()).tags
    monkeypatch.setitem(sys.modules, "pygraphviz", None)
    with pytest.raises(ImportError, match=r"\[draw\]"):
        chain(3).draw(tmp_path / "g.svg")
    assert "tanh(" in Page(chain(3)._repr_html_()).text
    assert not list(tmp_path.iterdir())


def test_twelve_layers_are_drawn_once_and_fit_a_screen(tmp_path):
    (program := transformer([0.2] * 12)).draw(path := tmp_path / "g.svg")
    assert (set(counts(path)), texts(path).count("gelu")) == ({12}, 1)
    assert {"embedding", "output logits", "dropout_prob=0.2"} <= set(texts(path))
    assert fits_a_screen(path)
    program.draw(path, whole=True)
    assert (counts(path), texts(path).count("gelu")) == ([], 12)


def test_each_gradient_of_a_large_training_graph_is_one_box(tmp_path):
    with gd.program_guard(program := transformer([0.2] * 12)):
        gd.optimizer.Adam().minimize(layers.mean(program.var("logits")))
    program.draw(path := tmp_path / "g.svg")
    shown = texts(path)
    assert fits_a_screen(path)
    assert set(counts(path)) == {12}
    once = {"gelu": 1, "gelu gradient": 1, "dropout gradient": 2, "adam update": 1, "reshape": 0}
    assert {text: shown.count(text) for text in once} == once
    assert "after reshape, transpose" in shown
    assert f"{len(program.parameters())} adam" in path.read_text()


@pytest.mark.parametrize("dtype", ["float32", "int64"])
def test_arithmetic_on_indices_joins_its_reader_unless_that_is_all_there_is(
    tmp_path, program, dtype
):
    index = gd.data("index", [3], "int64")
    for number in range(50):
        index = index + number
    layers.gather(gd.data("table", [9], dtype), index)
    program.draw(path := tmp_path / "g.svg")
    assert texts(path).count("add") == (0 if dtype == "float32" else 50)
    assert ("after 50 ops" in texts(path)) == (dtype == "float32")


def test_a_changed_number_marks_the_box_that_it_is_written_in(tmp_path):
    def build(number):
        with gd.program_guard(program := chain(90)):
            layers.sin(layers.elementwise_max(program.outputs[0], gd.constant(number)))
        return program

    diff(build(2.0), build(3.0)).draw(path := tmp_path / "d.svg")
    assert {"~ maximum", "(·, 2.0)", "(·, 3.0)", "sin"} <= set(texts(path))


def test_a_layer_that_differs_is_not_folded_away(tmp_path):
    transformer([0.2] * 3 + [0.5] + [0.2] * 4).draw(path := tmp_path / "g.svg")
    assert "dropout_prob=0.5" in texts(path)
    assert set(counts(path)) == {3, 4}


def test_nor_is_one_that_is_wired_otherwise(tmp_path, program):
    h = gd.data("x", [2])
    for number in range(20):
        a, b = layers.sin(h), layers.cos(h)
        h = b - a if number == 12 else a - b
    program.draw(path := tmp_path / "g.svg")
    assert counts(path) == [12, 7]


def test_a_large_diff_shows_each_change_once_with_its_context(tmp_path):
    before = transformer([0.2] * 12).clone(for_test=True)
    change = diff(before, passes.simplify_dropout(before))
    change.draw(path := tmp_path / "d.svg")
    assert set(counts(path)) == {12}
    assert [texts(path).count(text) for text in ("\N{MINUS SIGN} dropout", "+ scale")] == [2, 1]
    assert str(change).count("dropout(") == 2
    assert "lines come 12 times in all" in str(change)
    assert sum("dropout(" in line for line in change.lines) == 24


def test_a_lone_change_is_drawn_without_the_rest(tmp_path):
    diff(transformer([0.2] * 6), transformer([0.2] * 3 + [0.5] + [0.2] * 2)).draw(
        path := tmp_path / "d.svg"
    )
    assert {"~ dropout", "dropout_prob=0.5"} <= set(texts(path))
    assert "gelu" not in texts(path)
    assert counts(path) == []


def test_around_shows_a_values_neighbourhood_in_a_graph_of_any_size(tmp_path, monkeypatch):
    program, path = transformer([0.2] * 4), tmp_path / "g.svg"
    monkeypatch.setattr(drawing, "MAX_OPS", 10)

    def boxes(*arguments):
        program.draw(path, *arguments)
        return sorted(text for text in texts(path) if text.isidentifier())

    assert boxes("wide2", 1) == ["fc", "gelu"]
    assert boxes(program.var("wide2"), 2) == ["dropout", "fc", "fc", "gelu"]
    assert boxes("wide2.w", 1) == ["fc"]
    assert "parameter wide2.w: f32[4,8]" in texts(path)
    with pytest.raises(ValueError, match=r"no value named 'wide9'; the closest are \['wide"):
        program.draw(path, "wide9")


def test_around_finds_a_value_inside_a_loop(tmp_path, program):
    layers.scan(
        lambda c, x: (layers.tanh(c + x, name="h"), ()), gd.constant(0.0), gd.data("x", [3])
    )
    program.draw(path := tmp_path / "g.svg", around="h")
    assert "tanh" in texts(path)
    assert "scan" not in texts(path)
