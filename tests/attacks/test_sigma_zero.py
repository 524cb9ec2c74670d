"""Sigma-zero against its update written out, the exact answer of a linear model, and adv-lib."""

import math
import sys
from functools import partial
from unittest.mock import Mock

import pytest
import torch
from torch import nn

import advnoise
from advnoise.attacks.minimal import sigma_zero
from advnoise.threat.losses import lead
from advnoise.threat.objective import Objective
from tests.attacks.test_iterates import margin, setting, value_and_gradient, visits
from tests.helpers import Counting, Wrapped, linear_problem, sizes


def test_it_follows_the_update_written_out():
    model, images, labels = setting(frequency=2, lead=3)
    steps, crossings = 25, []
    seen = visits(advnoise.SigmaZero(steps=steps, refine=0), model, images, labels)[:, -steps:]
    for image, points in zip(images, seen, strict=True):
        point, threshold = image.clone(), 0.5
        adam = torch.optim.Adam([point], eps=1e-12, maximize=True)
        for step in range(steps):
            assert torch.allclose(points[step], point, atol=1e-3)
            value, gradient = value_and_gradient(partial(margin, model), point)
            gradient *= torch.where(gradient > 0, point < 1, point > 0)
            crossings.append(value > 0)
            if value > 0:
                squares = (point.requires_grad_() - image).square().mean(0)
                (gradient,) = torch.autograd.grad(-(squares / (squares + 0.001)).sum(), point)
            size = 0.4 + 0.6 * (1 + math.cos(math.pi * step / steps)) / 2
            adam.param_groups[0]["lr"], point.grad = size, gradient / gradient.abs().max()
            adam.step()
            threshold += 0.03 * size * (1 if value > 0 else -1)
            point.requires_grad_(False).clamp_(0, 1)
            kept = (point - image).square().mean(0).sqrt() >= threshold
            point.copy_(torch.where(kept, point, image))
    assert 0.1 < sum(crossings) / len(crossings) < 0.9


def linear_with_fewest_pixels():
    model, images, labels = linear_problem(count=20, shape=(1, 6, 6))
    model = Wrapped(model, after=lambda logits: logits + torch.tensor([0.5, 0]))
    slope = model.network[1].weight.detach().diff(dim=0)
    gains = (slope * ((slope > 0).float() - images.flatten(1))).sort(descending=True).values
    fewest = 1 + (gains.cumsum(1) < -model(images).detach().diff(dim=1)).sum(1)
    return model, images, torch.zeros_like(labels), fewest


def test_it_finds_the_fewest_pixels_of_a_linear_model():
    *problem, fewest = linear_with_fewest_pixels()
    result = advnoise.SigmaZero(steps=300).run(*problem)
    assert result.success.all() and fewest.min() > 2
    assert (result.distance >= fewest).all() and (result.distance - fewest).mean() < 0.5


def test_refining_leaves_no_pixel_that_could_go_back():
    model, images, labels, _ = linear_with_fewest_pixels()
    plain, refined = (
        advnoise.sigma_zero(model, images, labels, steps=3, refine=n) for n in (0, 36)
    )
    assert sizes(refined - images, "l0").sum() < sizes(plain - images, "l0").sum() / 2
    assert (model(refined).argmax(1) == 1).all()
    for pixel in torch.eye(36).bool().view(36, 1, 6, 6):
        restored = torch.where(pixel, images, refined)
        assert not (model(restored).diff(dim=1)[:, 0] > 1e-4)[sizes(restored - refined) > 0].any()


def test_an_image_that_one_pixel_breaks_gets_no_more_work():
    layer = nn.Linear(4, 2)
    layer.weight.data, layer.bias.data = torch.eye(2, 4), torch.tensor([0.0, -10])
    layer.weight.data[1, 1] = 20
    model = Counting(layer.eval())
    result = advnoise.SigmaZero().run(model, torch.tensor([[0.0, 0.2, 0.5, 0.5]]))
    assert result.distance == 1 and model.with_gradient < 10


@pytest.mark.parametrize("scale", [2**-10, 2**10])
def test_the_scale_of_the_logits_changes_nothing(problem, scale):
    model, *batch = problem
    attack = advnoise.SigmaZero(steps=30)
    assert torch.equal(
        attack(Wrapped(model, after=lambda z: scale * z), *batch), attack(model, *batch)
    )


def test_it_takes_a_rival_and_a_start_for_each_image():
    model, images, labels = linear_problem(classes=5, count=10)
    model = Wrapped(model, after=lambda logits: logits + 0.3 * torch.eye(5)[0])
    labels = torch.zeros_like(labels).index_fill(0, torch.tensor([3]), 1)  # so that a row drops out
    rival, start = 1 + torch.arange(10) % 4, torch.rand_like(images)

    class Towards(advnoise.Attack):
        stops_early = True

        def perturb(self, search):
            objective = Objective(lead, (labels, rival))
            return sigma_zero.run_sigma_zero(search, objective, 1 if self.eps == 1 else 20, begin)

    begin, standing = None, labels == 0
    found = Towards(eps=36, norm="l0")(model, images, labels)
    assert torch.equal(model(found).argmax(1)[standing], rival[standing])
    begin, seen = start, []
    Towards(eps=1, norm="l0")(Wrapped(model, lambda x: seen.append(x) or x), images, labels)
    assert any(torch.equal(batch, start[standing]) for batch in seen)


def test_one_run_answers_for_every_eps(problem):
    model, images, labels = problem
    attack = advnoise.SigmaZero(steps=40)
    distance = attack.run(model, images, labels).distance
    curve = advnoise.evaluate(model, [(images, labels)], attack, eps=range(12), topk=1)
    robust = [report.robust_accuracy[1] for report in curve.values()]
    assert robust == pytest.approx([(distance > eps).float().mean().item() for eps in range(12)])
    assert robust[1] > robust[-1]


def test_it_needs_fewer_pixels_than_adv_lib(problem, monkeypatch):
    monkeypatch.setitem(sys.modules, "visdom", Mock())  # for plots that are never drawn here
    adv_lib = pytest.importorskip("adv_lib.attacks")

    model, images, labels = problem
    theirs = adv_lib.sigma_zero(model, images, labels, num_steps=100)
    ours = advnoise.SigmaZero(steps=100, refine=0).run(*problem)
    assert ours.success.all() and ours.distance.sum() <= sizes(theirs - images, "l0").sum()
