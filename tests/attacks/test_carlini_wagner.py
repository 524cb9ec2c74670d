"""Carlini and Wagner's attack against autograd and Adam, a linear model's boundary, and a peer."""

import math

import pytest
import torch

import advnoise
from tests.attacks.test_iterates import margin, setting, visits
from tests.helpers import Wrapped, linear_problem, sizes


def test_it_follows_the_papers_search():
    model, images, labels = setting(frequency=2, lead=2.5)
    steps, rounds, confidence, outcomes = 30, 5, 0.5, []
    attack = advnoise.CarliniWagner(
        steps=steps, rounds=rounds, constant=0.1, confidence=confidence, abort_early=False, refine=0
    )
    seen = visits(attack, model, images, labels)[:, -steps * rounds :]
    for image, points in zip(images, seen.unflatten(1, (rounds, steps)), strict=True):
        constant, failed, worked = 0.1, 0, math.inf
        for visited in points:
            w = ((2 * image - 1) / 1.1).atanh().requires_grad_()
            adam, crossed = torch.optim.Adam([w], 0.01, eps=1e-12), False
            for ours in visited:
                point = (1.1 * w.tanh() + 1) / 2
                assert torch.allclose(ours, point, atol=1e-4)
                hinge = (confidence - margin(model, point)).clamp_min(0)
                crossed |= bool(hinge == 0)
                adam.zero_grad()
                ((point - image).square().sum() + constant * hinge).backward()
                adam.step()
            failed, worked = (failed, constant) if crossed else (constant, worked)
            constant = (failed + worked) / 2 if worked < math.inf else 10 * constant
            outcomes.append(crossed)
    assert 0.1 < sum(outcomes) / len(outcomes) < 0.9


@pytest.mark.parametrize(("scale", "confidence"), [(1, 0), (1, 0.2), (1e-4, 0), (1e4, 0)])
def test_it_finds_a_linear_models_boundary_at_any_scale(scale, confidence):
    model, images, labels = linear_problem()
    lead = model(images).detach().diff(dim=1).abs()[:, 0]
    exact = (lead + confidence) / model[1].weight.detach().diff(dim=0).norm()
    attack = advnoise.CarliniWagner(steps=200, rounds=3, confidence=confidence, step_size=0.003)
    result = attack.run(Wrapped(model, after=lambda logits: scale * logits), images, labels)
    assert result.success.all()
    assert ((result.distance >= exact - 1e-5) & (result.distance <= 1.03 * exact + 1e-3)).all()


def test_black_and_white_pixels_move():
    model, images, _ = linear_problem()
    result = advnoise.CarliniWagner(steps=200, rounds=2).run(model, images.round())
    assert result.success.all()


def test_each_image_aborts_by_itself_and_loses_little(problem):
    early, whole = (
        advnoise.CarliniWagner(steps=100, rounds=6, abort_early=flag).run(*problem)
        for flag in (True, False)
    )
    assert early.queries.sum() < 0.6 * whole.queries.sum() and len(early.queries.unique()) > 3
    assert early.distance.sum() < 1.02 * whole.distance.sum()
    one = advnoise.CarliniWagner(steps=200, rounds=1, constant=1e-3).run(*problem)
    assert one.queries.max() < 200


def test_the_search_ends_once_further_rounds_gain_nothing():
    problem = linear_problem()
    few, many = (advnoise.CarliniWagner(steps=50, rounds=n).run(*problem) for n in (10, 30))
    assert torch.equal(few.queries, many.queries)


def test_it_is_as_near_as_torchattacks(problem):
    torchattacks = pytest.importorskip("torchattacks")
    model, images, labels = problem
    theirs = torchattacks.CW(model, c=10, steps=100)(images, labels)
    ours = advnoise.CarliniWagner(constant=10, steps=100, rounds=1).run(*problem)
    fooled = model(theirs).argmax(1) != labels
    assert fooled.sum() > 6 and ours.success[fooled].all()
    assert ours.distance[fooled].sum() <= sizes(theirs - images, "l2")[fooled].sum()


@pytest.mark.parametrize(
    "setting", [{"confidence": -1}, {"constant": 0}, {"rounds": 0}, {"bounds": (0, math.inf)}]
)
def test_bad_settings_are_named(setting):
    with pytest.raises(ValueError, match=next(iter(setting))):
        advnoise.CarliniWagner(**setting)


def test_weights_that_the_module_hides_leave_no_graph_behind():
    model, images, labels = linear_problem(count=4)
    hiding = Wrapped(torch.nn.Identity(), lambda x: model(x))
    assert advnoise.CarliniWagner(steps=50, rounds=2).run(hiding, images, labels).success.all()
