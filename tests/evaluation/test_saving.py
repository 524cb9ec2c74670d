"""Provenance, the file format, and tables for papers."""

import copy
import json
import pickle
import re
from dataclasses import fields
from datetime import UTC, datetime
from pathlib import Path

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

import advnoise
from advnoise.tables import Table, Tabular
from tests.contract.objects import over_objects
from tests.helpers import loader_of

ATTACK = advnoise.Cascade(advnoise.FGSM(eps=1 / 255), advnoise.PGD(eps=2 / 255, steps=3, seed=7))


def same(first, second):
    columns = [{k: (v.dtype, v.tolist()) for k, v in r.per_image.items()} for r in (first, second)]
    return vars(first) | {"per_image": columns[0]} == vars(second) | {"per_image": columns[1]}


def reloaded(result, folder):
    result.save(folder / "result.json")
    json.loads((folder / "result.json").read_text(), parse_constant=pytest.fail)
    loaded = advnoise.io.load_report(folder / "result.json")
    assert str(loaded) == str(result) and loaded.provenance == result.provenance
    return loaded


def test_a_report_says_what_it_is_about(problem):
    model, *batch = problem
    report = advnoise.evaluate(model, loader_of(*batch), ATTACK)
    about = report.provenance
    assert "Sequential under Cascade, linf eps=2/255: 12 images" in str(report)
    assert about["attack"]["stages"][1]["steps"] == 3 and (about["seed"], about["ranks"]) == (7, 1)
    assert about["versions"]["torch"] == torch.__version__ and about["device"] == "cpu"
    assert datetime.fromisoformat(about["started"]) <= datetime.now(UTC)
    assert about["data"]["count"] == 12 and about["seconds"] > 0
    twin = advnoise.evaluate(copy.deepcopy(model), loader_of(*batch, shuffle=True)).provenance
    assert twin["model"] == about["model"] and twin["data"] == about["data"]
    model[-1].weight.data[4, 99] += 1e-6
    other = advnoise.evaluate(model, [(batch[0].flip(-1), batch[1])], topk=9).provenance
    assert other["model"]["weights"] != about["model"]["weights"]
    assert other["data"]["hash"] != about["data"]["hash"]


@over_objects()
def test_every_attack_is_saved_with_all_its_settings(attack, problem, tmp_path):
    report = advnoise.evaluate(problem[0], [problem[1:]], attack, topk=1)
    loaded = reloaded(report, tmp_path)
    assert same(loaded, report) and (loaded + report).count == 24
    assert {field.name for field in fields(attack)} < loaded.provenance["attack"].keys()


def test_a_curve_and_a_matrix_load_as_they_were(problem, tmp_path):
    model, images, labels = problem
    model.class_names = [f"class {number}" for number in range(10)]
    radii = [0, 1 / 255, torch.inf]
    curve = advnoise.evaluate(model, [(images, labels)], advnoise.FMN(steps=3), eps=radii)
    loaded = reloaded(curve, tmp_path)
    assert [*loaded] == radii and all(map(same, loaded.values(), curve.values()))
    assert loaded[0].class_names[3] == "class 3" and same(
        pickle.loads(pickle.dumps(curve))[0], curve[0]
    )
    for attack in (ATTACK, {"z": 0.05 * images[0], "a": -0.05 * images[1]}):
        table = advnoise.transfer.matrix({"b": model, 1: model}, [(images, labels)], attack)
        loaded = reloaded(table, tmp_path)
        assert loaded.records() == table.records() and same(loaded.control[1], table.control[1])
        assert [*loaded.noises] == [*table.noises]
        assert all(map(torch.equal, loaded.noises.values(), table.noises.values()))


def test_format_1_still_opens_and_knows_its_images():
    stored = advnoise.io.load_report(Path(__file__).with_name("report-1.json"))
    images = torch.tensor([[0.75, 0.25], [0.5, 0.4375], [0.25, 0.5]])
    report = advnoise.evaluate(
        torch.nn.Identity(), [(images, [0, 0, 0])], advnoise.FGSM(eps=0.0625)
    )
    assert stored == report and stored.per_image["stage"].tolist() == ["", "FGSM", "clean"]
    assert advnoise.compare({"then": stored, "now": report}).tests[-1].p_value == 1


def test_a_file_that_is_no_report_is_refused(problem, tmp_path):
    advnoise.evaluate(problem[0], [problem[1:]]).save(file := tmp_path / "report.json")
    text = file.read_text()
    for content, message in (
        (text[:-20], "damaged"),
        ("[1]", "damaged"),
        (text.replace('"rank":[', '"rank":[0,'), "damaged"),
        (text.replace('"rank":', '"other":'), "damaged"),
        (text.replace('"advnoise_format":1', '"advnoise_format":2'), "newer"),
    ):
        file.write_text(content)
        with pytest.raises(ValueError, match=message):
            advnoise.io.load_report(file)


class Named(Tabular):
    """One name in every place that takes text."""

    def __init__(self, name):
        self.name = name

    notes = property(lambda self: [self.name])

    def records(self):
        return []

    def tables(self):
        return [Table(self.name, ["a", self.name], [["b", "1"], [self.name, "2"]])]


NAMES = st.text("ab1 \\`*_[]()<>|&;~$#!%^{}:/@.-+=é", min_size=1).filter(lambda s: s == s.strip())


@given(NAMES)
@example("<script>a</script> [a](b) | **b** &amp; \\|")
def test_markdown_shows_a_name_as_it_is(name):
    name = f"x{name}x"
    tokens = (
        MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse(Named(name).to_markdown())
    )
    inline = [token.children for token in tokens if token.type == "inline"]
    assert {part.type for parts in inline for part in parts} == {
        "text",
        "strong_open",
        "strong_close",
    }
    texts = ["".join(part.content for part in parts) for parts in inline]
    assert texts == [name, "a", name, "b", "1", name, "2", f"Note: {name}"]


@given(NAMES)
@example("[1] \\input{x}\n\n50% a_b & $")
def test_latex_gets_no_command_from_a_name(name):
    escapes = (
        r"\\text(backslash|asciitilde|bar)\{\}|\\\^\{\}|\\ensuremath\{[<>]\}|\\[&%$#_{}]|\{[][*]\}"
    )

    def markup(text):
        return re.findall(r"[][\\&%$#_^~{}*|<>\n]", re.sub(escapes, "x", Named(text).to_latex()))

    assert markup(name) == markup("plain")


def test_every_result_exports_its_printed_figures(problem, tmp_path):
    model, loader = problem[0], [problem[1:]]
    curve = advnoise.evaluate(model, loader, ATTACK, eps=[0, 0.01])
    table = advnoise.transfer.matrix({"net": model}, loader, ATTACK)
    for result in (curve, curve[0.01], table, advnoise.compare(curve)):
        cells = [row[-1] for one in result.tables() for row in one.rows]
        latex, markdown = result.to_latex(tmp_path / "t.tex"), result.to_markdown()
        assert all(f"& {cell} \\\\" in latex and f"{cell} |" in markdown for cell in cells)
        assert (tmp_path / "t.tex").read_text() == latex
