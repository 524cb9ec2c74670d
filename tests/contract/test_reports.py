"""A report calls robust only what an attack aimed at, and warnings reach the caller."""

import warnings
from dataclasses import replace

import pytest
import torch

import advnoise
from advnoise import AdvnoiseWarning
from advnoise.threat.labels import rank
from advnoise.threat.losses import margin
from tests.contract.entry_points import every_entry_point
from tests.contract.objects import over_objects
from tests.helpers import Wrapped, linear_problem, sizes, small_problem


@pytest.mark.parametrize(
    "attack",
    [
        advnoise.FMN(eps=0.3, norm="linf"),
        advnoise.DeepFool(eps=0.3, norm="linf"),
        advnoise.APGD(eps=0.3, steps=10, rivals=2),
        advnoise.PGD(eps=0.3),
        advnoise.Square(eps=0.3, steps=500),
        advnoise.WorstCase(eps=0.3),
    ],
    ids=lambda attack: attack.name,
)
@pytest.mark.parametrize("curve", [False, True])
def test_top_five_is_attacked_as_such(attack, curve):
    model, images, labels = linear_problem(classes=10)
    witness = advnoise.bim(model, images, labels, eps=0.3, k=5)
    assert (rank(model(witness), labels) >= 5).all()
    report = advnoise.evaluate(model, [(images, labels)], attack, eps=[0, 0.3] if curve else None)
    report = report[0.3] if curve else report
    assert report.robust_accuracy == {1: 0, 5: 0} and "robust accuracy, top-5" in str(report)


@pytest.mark.parametrize(
    ("attack", "aimed"),
    [
        (None, []),
        (torch.zeros(3, 16, 16), []),
        (advnoise.FGSM(eps=0.01, target=3), []),
        (lambda model, images, labels: images, [1]),
        (advnoise.FGSM(eps=0.01), [1, 5]),
    ],
    ids=["none", "noise", "targeted", "function", "untargeted"],
)
def test_only_what_was_aimed_at_is_called_robust(attack, aimed, problem):
    report = advnoise.evaluate(problem[0], [problem[1:]], attack)
    assert [row["k"] for row in report.records() if row["rating"] == "robust_accuracy"] == aimed
    assert str(report).count("robust accuracy") == len(aimed)


def called_robust(result, *columns):
    rows = (row for row in result.records() if row["rating"] == "robust_accuracy")
    return [tuple(row[column] for column in columns) for row in rows]


def folder_of(images, folder):
    advnoise.io.save_images(images, [folder / f"{row:02}.png" for row in range(len(images))])
    return advnoise.data.ImageFolder(folder)


@over_objects()
def test_a_matrix_and_an_export_call_robust_only_what_was_aimed_at(attack, problem, tmp_path):
    model, images, labels = problem
    aimed = attack.target is None
    table = advnoise.transfer.matrix(
        {"a": model, "b": model}, [(images, labels)], attack, sources="a"
    )
    assert called_robust(table, "source", "target", "k") == [("a", "a", 1)] * aimed
    report = advnoise.attack_folder(
        model, folder_of(images, tmp_path / "in"), attack, tmp_path / "out"
    )
    assert called_robust(report, "k") == [(1,)] * aimed


def test_five_classes_have_no_top_five():
    model, *batch = small_problem(classes=5)
    assert list(advnoise.evaluate(model, [batch], advnoise.FGSM(eps=0.01)).error) == [1]


def test_a_targeted_matrix_and_curve_show_their_target_rates(problem):
    model, images, labels = problem
    attack = advnoise.BIM(eps=0.02, target=3)
    hits = (model(attack(*problem)).argmax(1) == 3).float().mean().item()
    table = advnoise.transfer.matrix({"net": model}, [(images, labels)], attack)
    assert 0 < hits < 1 and table.target_rate[0, 0] == pytest.approx(hits)
    assert "target, in %" in str(table)
    curve = advnoise.evaluate(model, [(images, labels)], attack, eps=[0, 0.02])
    text = str(curve) + advnoise.plot.accuracy(curve).axes[0].get_ylabel()
    assert "target" in text and f"{100 * hits:.1f}" in text and "Robust" not in text


def test_reports_of_different_things_do_not_add_up(problem):
    model, *batch = problem
    model.register_buffer("sparse", torch.eye(2).to_sparse())
    restarts = (advnoise.Restarts(advnoise.PGD(eps=0.01, seed=seed), 2) for seed in (0, 1))
    first, second = (advnoise.evaluate(model, [batch], one) for one in restarts)
    assert (first + second).count == 24
    darker, lighter = (
        advnoise.evaluate(model, [batch], lambda _, x, y, g=g: g * x) for g in (0.9, 0.99)
    )
    with pytest.raises(ValueError, match="different models, attacks"):
        darker + lighter
    attack = advnoise.PGD(eps=0.01, seed=0)
    report = advnoise.evaluate(model, [batch], attack)
    assert (report + advnoise.evaluate(model, [batch], replace(attack, seed=1))).count == 24
    others = [
        advnoise.evaluate(model, [batch], one)
        for one in (replace(attack, eps=0.02), replace(attack, mask=torch.ones(16, 16)), None)
    ]
    model[0].weight.data *= 1.001
    for other in (*others, advnoise.evaluate(model, [batch], attack)):
        with pytest.raises(ValueError, match="different models, attacks"):
            report + other


@pytest.mark.parametrize(("norm", "eps"), [("l2", 0.03), ("l1", 0.5)])
def test_a_thin_change_spends_its_budget_on_the_grid(norm, eps, problem):
    model, images, labels = problem
    result = advnoise.fgsm(model, images, labels, eps=eps, norm=norm, eight_bit=True)
    used = sizes(result - images, norm)
    assert used.min() > 0.95 * eps and used.max() <= eps * (1 + 1e-5)
    assert ((255 * result - (255 * result).round()).abs() < 1e-4).all()
    with pytest.raises(ValueError, match="less than one level"):
        advnoise.FGSM(eps=0.003, norm=norm, eight_bit=True)


@pytest.mark.parametrize(
    "attack",
    [advnoise.FGSM, advnoise.BIM, advnoise.PGD, advnoise.APGD, advnoise.Square, advnoise.WorstCase],
)
@pytest.mark.filterwarnings("ignore:The gradient was masked")
def test_an_export_spends_its_budget_on_the_grid(attack, tmp_path):
    model, images, labels = small_problem(count=4)
    brief = {advnoise.APGD: {"steps": 10}, advnoise.Square: {"steps": 20}}
    settings = (brief | {advnoise.WorstCase: {"effort": 0.02}}).get(attack, {})
    thin = attack(eps=0.03, norm="l2", seed=0, **settings)  # a quarter of a level a value
    report = advnoise.attack_folder(
        model, folder_of(images, tmp_path / "in"), thin, tmp_path / "out"
    )
    saved = torch.stack([*advnoise.data.ImageFolder(tmp_path / "out" / "images")])
    used, robust = sizes(saved - images, "l2"), model(saved).argmax(1) == labels
    assert used[robust].min() > 0.9 * thin.eps and used.max() <= thin.eps * (1 + 1e-5)
    assert report.robust_accuracy[1].hits == robust.sum()


def test_a_random_start_does_not_waste_the_budget_on_the_grid(problem):
    model, images, labels = problem

    def gain(attack):
        one_step = attack(eps=0.03, steps=1, step_size=0.03, norm="l2", eight_bit=True, seed=0)
        changed = one_step(*problem)
        return (margin(model(changed), labels) - margin(model(images), labels)).mean()

    assert gain(advnoise.PGD) > 0.9 * gain(advnoise.BIM) > 0


@over_objects(lambda attack: attack.seeks_smallest)
def test_a_cascade_of_any_minimal_attack_keeps_the_smallest(attack, problem):
    attack = replace(attack, eps=torch.inf)

    class Overshooting(type(attack)):
        def perturb(self, search):
            origin = search.threat.origin
            return origin + 2 * (super().perturb(search.branch(None)) - origin)

    alone = attack.run(*problem)
    joined = advnoise.Cascade(Overshooting(**vars(attack)), attack).run(*problem)
    assert alone.success.any() and joined.success[alone.success].all()
    assert (joined.distance / alone.distance)[alone.success].median() < 1.5


def test_a_cascade_of_minimal_attacks_keeps_the_smallest(problem):
    stages = advnoise.DeepFool(overshoot=0.5, refine=0), advnoise.FMN(steps=20)
    first, second = (stage.run(*problem).distance for stage in stages)
    assert (second < first).any()
    for order in (stages, stages[::-1]):
        assert torch.allclose(
            advnoise.Cascade(*order).run(*problem).distance, first.minimum(second)
        )


def noisy(network):
    return Wrapped(network, lambda x: x + 0.01 * torch.randn_like(x))


@every_entry_point
def test_a_warning_points_at_the_caller_and_comes_again_for_the_next_model(call, problem):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        for _ in range(2):
            call(noisy(problem[0]), *problem[1:])
    said = [one for one in caught if "randomised" in str(one.message)]
    assert len(said) == 2 and all("tests" in one.filename for one in said)


@pytest.mark.parametrize(
    ("attack", "advised"),
    [
        (advnoise.PGD(eps=0.1), True),
        (advnoise.FMN(steps=2), False),
        (advnoise.Square(eps=0.1, steps=2), False),
    ],
)
def test_draws_are_advised_only_where_they_can_be_set(attack, advised, problem):
    model = noisy(problem[0])
    with pytest.warns(AdvnoiseWarning) as caught:
        attack(model, *problem[1:]), advnoise.evaluate(model, [problem[1:]], attack)
    assert ["draws=" in str(one.message) for one in caught] == [advised] * 2
