"""An audit's figures, against a linear model whose smallest changes are known."""

import json
import math

import numpy as np
import pytest
import torch

import advnoise
from advnoise.auditing import figures, pictures
from advnoise.auditing.gate import Gate
from tests.helpers import Counting, Wrapped, linear_problem, loader_of, sizes

DUAL = {"linf": 1, "l2": 2}


def smallest_changes(model, images, norm="linf"):
    with torch.no_grad():
        gaps = model(images).diff()[:, 0].abs()
        return gaps / model[1].weight.diff(dim=0).norm(DUAL[norm])


@pytest.fixture
def linear():
    """With an eps that breaks 24 of the 32 images."""
    model, images, labels = linear_problem(count=32)
    return model, images, labels, smallest_changes(model, images).sort()[0][23:25].mean().item()


def quick(model, loader, eps, out, **settings):
    attack = advnoise.WorstCase(eps=eps, effort=0.02)
    return advnoise.audit(model, loader, attack, out=out, **{"budget": 0} | settings)


@pytest.mark.parametrize("norm", DUAL)
def test_the_verdict_is_exact_and_no_rung_is_too_low(linear, norm, tmp_path):
    model, images, labels, _ = linear
    needed = smallest_changes(model, images, norm)
    eps = needed.sort()[0][23:25].mean().item()
    found = advnoise.audit(
        model, loader_of(images, labels, batch_size=32), eps=eps, norm=norm, budget=0, out=tmp_path
    )
    assert found.report.per_image["robust"].tolist() == (needed > eps).tolist()
    assert found.passed and not found.doubts and len(found.curve) == 9
    for radius, report in found.curve.items():
        exact = int((needed > radius).sum())
        assert exact <= report.robust_accuracy[1].hits <= exact + 1
    assert advnoise.io.load_report(tmp_path)[eps] == found.report


def test_the_examples_are_real_failures_and_among_the_weakest(linear, tmp_path):
    model, images, labels, eps = linear
    found = quick(model, loader_of(images, labels), eps, tmp_path)
    examples = found.examples
    index, distance = examples.per_image["index"], examples.per_image["distance"]
    assert len(index) == 6 and torch.equal(examples.originals(), images[index])
    assert (model(examples.images()).argmax(1) != labels[index]).all()
    assert sizes(examples.images() - images[index]).tolist() == pytest.approx(distance, rel=1e-3)
    sixth = smallest_changes(model, images).sort()[0][5]
    assert distance.max() == pytest.approx(min(r for r in found.curve if r > sixth), rel=1e-3)


@pytest.mark.parametrize("kind", ["shuffled", "list"])
def test_the_noise_is_rated_on_images_that_its_fit_never_saw(linear, kind, tmp_path, monkeypatch):
    model, images, labels, eps = linear
    images, labels = images.repeat(2, 1, 1, 1), labels.repeat(2)  # a copy must not leak either
    loader = loader_of(images, labels, shuffle=True) if kind == "shuffled" else [(images, labels)]
    seen, fit = [], advnoise.UniversalNoise.fit

    def spy(self, model, loader, **options):
        seen.extend(batch[0] for batch in loader)
        return fit(self, model, loader, **options)

    monkeypatch.setattr(advnoise.UniversalNoise, "fit", spy)
    trial = quick(model, loader, eps, tmp_path, budget=64).universal
    fitted = advnoise.evaluate(model, seen).per_image["fingerprint"]
    rated = trial.report.per_image["fingerprint"]
    assert len(fitted) == len(rated) == 32 and not np.isin(rated, fitted).any()
    assert np.array_equal(rated, trial.control_report.per_image["fingerprint"])
    assert torch.equal(trial.control.abs(), trial.noise.abs()) and trial.noise.abs().max() <= eps
    assert trial.score.success > trial.score.random_success
    assert "32 are copies of others" in (tmp_path / "report.html").read_text()


def test_an_image_that_only_a_noise_breaks_is_not_robust(linear, tmp_path, monkeypatch):
    model, images, labels, eps = linear
    monkeypatch.setattr("advnoise.auditing.ladder.RUNGS", ())
    idle = advnoise.Custom(lambda model, images, labels: images, eps=eps)
    found = advnoise.audit(model, loader_of(images, labels), idle, budget=64, out=tmp_path)
    reports = found.noise_reports.values()
    broken = {index for report in reports for index in report.failures().per_image["index"]}
    assert broken and set(found.report.failures().per_image["index"]) == broken
    assert found.report.survivors[-1] == ("universal noise", 32 - len(broken))


def test_a_second_call_resumes_and_another_eps_is_refused(linear, tmp_path):
    model, images, labels, eps = linear
    model, loader = Counting(model), loader_of(images, labels)
    first = quick(model, loader, eps, tmp_path, budget=32)
    page, model.with_gradient = (tmp_path / "report.html").read_text(), 0
    second = quick(model, loader, eps, tmp_path, budget=32)
    assert model.with_gradient == 0 and second.records() == first.records()
    with pytest.raises(ValueError, match="other attack"):
        quick(model, loader, eps / 2, tmp_path)
    assert (tmp_path / "report.html").read_text() == page


def test_the_gate_is_met_exactly_at_the_figure(linear):
    model, images, labels, eps = linear
    report = advnoise.evaluate(model, [(images, labels)], advnoise.FGSM(eps=eps))
    assert [Gate.of(report, least).outcome for least in (0.25, 0.2501)] == ["passed", "below"]


@pytest.mark.filterwarnings("ignore::advnoise.AdvnoiseWarning")
@pytest.mark.parametrize("code", ["weak_attack", "unlabelled", "masked_gradients", "randomised"])
def test_a_doubtful_figure_does_not_pass(linear, code, tmp_path):
    model, images, labels, eps = linear
    before = {
        "masked_gradients": torch.Tensor.detach,
        "randomised": lambda images: images + 1e-3 * torch.randn_like(images),
    }.get(code, lambda images: images)
    loader = [images] if code == "unlabelled" else [(images, labels)]
    found = quick(Wrapped(model, before), loader, eps, tmp_path, fail_under=0, budget=16)
    assert code in [doubt.code for doubt in found.doubts] and found.gate.outcome == "doubtful"
    page = (tmp_path / "report.html").read_text()
    assert "Do not rely" in page and f"<code>{code}</code>" in page and ">Failed<" in page
    assert (
        json.loads((tmp_path / "report.json").read_text())["summary"]["verdict"]["passed"] is False
    )


def test_classes_that_tie_are_ordered_by_the_change_that_they_took(linear, tmp_path):
    model, images, labels, _ = linear
    needed = smallest_changes(model, images)
    for weak in (0, 1):
        kept = torch.where(labels == weak, needed < needed.median(), needed > needed.median())
        eps, out = 1.01 * needed.max().item(), tmp_path / str(weak)
        report = quick(model, [(images[kept], labels[kept])], eps, out).report
        (first, one), (_, other) = figures.by_class(report)
        assert first == weak and one.robust == other.robust == 0
        assert needed[kept & (labels == weak)].median() <= one.halved_at < other.halved_at


@pytest.mark.filterwarnings("ignore::advnoise.AdvnoiseWarning")
@pytest.mark.parametrize(
    ("shape", "settings"),
    [
        ((1, 6, 6), {"norm": "l0", "eps": 3}),
        ((1, 6, 6), {"norm": "l1", "eps": 0.2}),
        ((1, 6, 6), {"eps": 0.1, "bounds": (-math.inf, math.inf)}),
        ((1, 6, 6), {"eps": 0.1, "mask": torch.eye(6)}),
        ((3, 4, 6), {"eps": 0.02, "normalization": (0.5, 0.25)}),
        ((5, 4, 4), {"eps": 0.1}),
        ((12,), {"eps": 0.1}),
    ],
    ids=str,
)
def test_other_threats_and_shapes_get_their_page(shape, settings, tmp_path):
    model, images, labels = linear_problem(count=16, shape=shape)
    attack = advnoise.WorstCase(effort=0.02, **settings)
    found = advnoise.audit(model, [(images, labels)], attack, budget=16, out=tmp_path)
    assert found.report.per_image["distance"].max() <= 1.0001 * attack.eps
    page = (tmp_path / "report.html").read_text()
    assert page.count("<article>") == found.examples.count > 0
    assert ('alt="Attacked"' in page) == (len(shape) == 3 and shape[0] in (1, 3))


def test_a_function_that_gives_only_labels_is_audited(linear, tmp_path):
    model, images, labels, eps = linear
    attack = advnoise.RayS(eps=eps, budget=200)
    found = advnoise.audit(lambda x: model(x).argmax(1), [(images, labels)], attack, out=tmp_path)
    assert 8 <= found.robust_accuracy.hits < 32 and "gradients" in found.universal


@pytest.mark.filterwarnings("ignore::advnoise.AdvnoiseWarning")
@pytest.mark.parametrize(
    ("wrong", "eps", "words"),
    [(True, 0.1, "every image wrong"), (False, 0.1, "on every image."), (False, 1e-6, "did not")],
)
def test_the_verdict_at_the_extremes_without_matplotlib(wrong, eps, words, tmp_path, monkeypatch):
    model, images, labels = linear_problem()
    monkeypatch.setattr(pictures, "find_spec", lambda _: None)
    advnoise.audit(model, [(images, labels ^ wrong)], eps=eps, out=tmp_path)
    page = (tmp_path / "report.html").read_text()
    assert ("up to 0.1 " in page) == (eps == 0.1)  # not 25.5/255
    assert words in page and "adds a chart" in page and "takes 16 different images" in page


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "needs a bound"),
        ({"eps": 0}, "above zero"),
        ({"eps": 0.1, "fail_under": 50}, "such as 0.5"),
        ({"attack": advnoise.PGD(eps=0.1, target=1)}, "Leave out target"),
    ],
)
def test_bad_settings_are_refused_before_any_work(linear, settings, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        advnoise.audit(linear[0], [linear[1:3]], out=tmp_path / "out", **settings)
    assert not (tmp_path / "out").exists()


def test_someone_elses_report_is_not_overwritten(linear, tmp_path):
    (tmp_path / "report.html").write_text("mine")
    with pytest.raises(FileExistsError):
        advnoise.audit(linear[0], [linear[1:3]], eps=0.1, out=tmp_path)
    assert (tmp_path / "report.html").read_text() == "mine"


def test_a_model_that_always_answers_the_common_class_fails_the_gate(tmp_path):
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(16, 2))
    model[1].bias.data[0] += 100
    batches = [(torch.rand(40, 1, 4, 4), (torch.arange(40) < 4).long())]
    with pytest.warns(advnoise.AdvnoiseWarning, match="one answer"):
        found = advnoise.audit(model, batches, eps=0.1, budget=0, fail_under=0.5, out=tmp_path)
    assert found.robust_accuracy == 0.9 and not found.passed
