"""The count of queries and the budget, against what a model really sees."""

from functools import partial

import pytest
import torch

import advnoise
from tests.helpers import Wrapped, small_problem

EXAMINED = 13  # rows, for a function


class Meter:
    """A function that tells the images apart by a corner, which the attacks' mask protects."""

    def __init__(self):
        self.network, self.images, _ = small_problem()
        self.images[:, :, 0, 0] = torch.arange(12)[:, None] / 255
        self.labels = self.network(self.images).argmax(1)
        self.mask = torch.ones(16, 16).index_put(
            (torch.tensor(0), torch.tensor(0)), torch.zeros(())
        )
        self.seen = torch.zeros(12, dtype=torch.long)

    def __call__(self, images):
        self.seen += (images[:, 0, 0, 0] * 255).round().long().bincount(minlength=12)
        return self.network(images)

    def check(self, attack, labelled=True):
        result = attack.run(self, self.images, self.labels if labelled else None)
        unlisted = self.seen - result.queries
        assert unlisted.sum() == EXAMINED and unlisted.min() == 0
        return result


ATTACKS = {
    "Square": partial(advnoise.Square, eps=0.02),
    "Square, L2": partial(advnoise.Square, eps=0.5, norm="l2"),
    "OnePixel": partial(advnoise.OnePixel, pixels=2),
    "RayS": advnoise.RayS,
    "CGBA": advnoise.CGBA,
}


@pytest.mark.parametrize("build", ATTACKS.values(), ids=ATTACKS)
@pytest.mark.parametrize("labelled", [True, False])
@pytest.mark.parametrize("budget", [7, 150])
@pytest.mark.filterwarnings("ignore:.* found no point")
def test_the_count_is_what_the_model_saw_and_keeps_to_the_budget(build, labelled, budget):
    meter = Meter()
    attack = build(budget=budget, mask=meter.mask)
    result = meter.check(attack, labelled)
    assert 0.85 * budget <= result.queries.max() <= budget
    assert budget < 100 or not attack.stops_early or result.queries.min() < result.queries.max()


def test_a_composition_adds_up_its_stages():
    meter = Meter()
    square = advnoise.Square(eps=0.02, budget=20, mask=meter.mask)
    gradient = advnoise.APGD(eps=0.005, steps=5, mask=meter.mask)
    result = meter.check(advnoise.Cascade(gradient, advnoise.Restarts(square, 3)))
    assert len(result.queries.unique()) > 2 and 3 * 18 + 5 < result.queries.max() <= 3 * 20 + 6


def test_a_module_on_the_plain_route_is_counted_but_for_its_examination(problem):
    model, images, labels = problem
    rows, unlisted = [], set()
    counted = Wrapped(model, lambda batch: rows.append(len(batch)) or batch)
    for budget in (10, 300):
        rows.clear()
        with advnoise.speed(fuse=False):
            result = advnoise.Square(eps=0.02, budget=budget).run(counted, images, labels)
        unlisted.add(sum(rows) - int(result.queries.sum()))
    assert unlisted == {12 + 11 + 2 * 24}


def test_evaluate_keeps_to_the_budget():
    meter = Meter()
    attack = advnoise.Square(eps=1e-4, budget=30, mask=meter.mask)
    advnoise.evaluate(meter, [(meter.images, meter.labels)], attack, topk=1)
    assert 12 * 28 <= meter.seen.sum() <= 12 * 30 + EXAMINED


def test_the_passes_of_a_users_function_are_not_guessed(problem):
    cascade = advnoise.Cascade(advnoise.FGSM(eps=1e-4), lambda model, images, labels: images)
    assert cascade.run(*problem).queries is None


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (partial(advnoise.Square, eps=0.1, steps=5, budget=50), "Give one"),
        (partial(advnoise.OnePixel, steps=5, budget=5000), "Give one"),
        (partial(advnoise.Square, eps=0.1, budget=2), "budget must be a whole number, 3"),
        (partial(advnoise.OnePixel, population=50, budget=52), "budget must be a whole number, 53"),
    ],
)
def test_a_length_that_cannot_hold_is_refused(build, message):
    with pytest.raises(ValueError, match=message):
        build()


def test_reports_of_two_functions_with_the_same_code_do_not_add(problem):
    model, images, labels = problem
    first, second = (lambda batch, net=net: net(batch) for net in (model, model[:]))
    reports = [advnoise.evaluate(one, [(images, labels)]) for one in (first, first, second)]
    assert (reports[0] + reports[1]).count == 24
    with pytest.raises(ValueError, match="model"):
        reports[0] + reports[2]
