"""Every point that an attack visits, against its paper's update written out for one image.

The model is smooth, curved and out of reach where that matters, so nothing saturates or stops.
"""

import math

import pytest
import torch
from torch import nn

import advnoise
from tests.helpers import Wrapped

COUNT, SHAPE = 4, (2, 10, 10)


class Ripples(nn.Module):
    def __init__(self, frequency, lead):
        super().__init__()
        self.waves = nn.Parameter(frequency * torch.randn(200, 30).double() / 200**0.5)
        self.head = nn.Parameter(torch.randn(30, 6).double() / 3)
        self.register_buffer("lead", lead * torch.eye(6)[0].double())

    def forward(self, images):
        return ((images.flatten(1) - 0.5) @ self.waves).sin() @ self.head + self.lead


def setting(frequency, lead):
    images = 0.4 + 0.2 * torch.rand(COUNT, *SHAPE).double()
    return Ripples(frequency, lead).eval(), images, torch.zeros(COUNT, dtype=torch.long)


def visits(attack, model, images, labels):
    """The points of each whole batch that the model saw, by image: shape (N, passes, ...)."""
    seen = []
    attack(Wrapped(model, lambda x: seen.append(x.detach().clone()) or x), images, labels)
    return torch.stack([batch for batch in seen if len(batch) == len(images)], 1)


def value_and_gradient(function, point):
    leaf = point.clone().requires_grad_()
    value = function(leaf)
    return value.item(), torch.autograd.grad(value, leaf)[0]


def margin(model, point):
    logits = model(point[None])[0]
    return logits[1:].max() - logits[0]


def project(point, image, radius, norm):
    change = point - image
    if norm == "linf":
        return (image + change.clamp(-radius, radius)).clamp(0, 1)
    return (image + change * min(1, radius / change.norm())).clamp(0, 1)


def direction(gradient, norm):
    return gradient.sign() if norm == "linf" else gradient / gradient.norm()


def apgd_of_the_paper(loss, image, start, eps, norm):
    """Algorithm 1 of Croce and Hein, for 100 steps."""
    checkpoints = [0, 22, 41, 57, 70, 80, 87, 93, 99]
    points, size, halvings = [start], 2 * eps, []
    value, gradient = value_and_gradient(loss, start)
    values, best = [value], (value, start, gradient)
    point, previous, best_then = start, start, None
    for step in range(1, 101):
        ahead = project(point + size * direction(gradient, norm), image, eps, norm)
        if step > 1:
            ahead = point + 0.75 * (ahead - point) + 0.25 * (point - previous)
        previous, point = point, project(ahead, image, eps, norm)
        value, gradient = value_and_gradient(loss, point)
        points.append(point), values.append(value)
        best = max(best, (value, point, gradient), key=lambda entry: entry[0])
        if step in checkpoints:
            last = checkpoints[checkpoints.index(step) - 1]
            rises = sum(values[i + 1] > values[i] for i in range(last, step))
            stalled = bool(halvings) and not halvings[-1] and best[0] == best_then
            halvings.append(rises <= 0.75 * (step - last) or stalled)
            best_then = best[0]
            if halvings[-1]:
                size, (_, point, gradient) = size / 2, best
    return torch.stack(points), halvings


@pytest.mark.parametrize(("norm", "eps"), [("linf", 0.1), ("l2", 0.35)])
def test_apgd_visits_the_papers_points(norm, eps):
    model, images, labels = setting(frequency=6, lead=20)
    seen = visits(advnoise.APGD(eps=eps, norm=norm), model, images, labels)[:, -101:]
    decisions = []
    for image, points in zip(images, seen, strict=True):
        expected, halvings = apgd_of_the_paper(
            lambda x: (z := model(x[None])[0])[1:].logsumexp(0) - z[0],
            *(image, points[0], eps, norm),
        )
        assert torch.allclose(points[:88], expected[:88], atol=1e-5)
        decisions += halvings
    assert any(decisions) and not all(decisions)


@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_deepfool_visits_the_papers_points(norm):
    model, images, labels = setting(frequency=3, lead=7)
    dual, lengths = 1 if norm == "linf" else 2, []
    for image in images:
        change, point, steps = 0, image, 0
        while margin(model, point) <= 0:
            gaps = lambda x: (z := model(x[None])[0])[1:] - z[0]  # noqa: E731
            normals = torch.autograd.functional.jacobian(gaps, point)
            distances = gaps(point).abs().detach() / normals.flatten(1).norm(dual, 1)
            extra = (
                1e-3 * torch.as_tensor(change).double().norm(2 if dual == 2 else math.inf) + 1e-6
            )
            step = (distances.min() + extra) * direction(normals[distances.argmin()], norm)
            change = (image + change + step).clamp(0, 1) - image
            point, steps = (image + 1.02 * change).clamp(0, 1), steps + 1
        found = advnoise.deepfool(model, image[None], labels[:1], norm=norm, refine=0)
        assert torch.allclose(found[0], point, atol=1e-9)
        lengths.append(steps)
    assert max(lengths) >= 3


@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_fmn_follows_the_papers_radius(norm):
    """The paper's three cases for the radius, with our step: a share of that radius."""
    model, images, labels = setting(frequency=3, lead=4)
    order, dual, steps = *((math.inf, 1) if norm == "linf" else (2, 2)), 30
    seen = visits(advnoise.FMN(norm=norm, steps=steps), model, images, labels)[:, -steps:]
    cases = set()
    for image, points in zip(images, seen, strict=True):
        point, radius, best = points[0], (points[0] - image).norm(order).item(), math.inf
        clearance = 2e-5 * model(image[None]).abs().max().item()
        for step in range(1, steps):
            value, gradient = value_and_gradient(lambda x: margin(model, x), point)
            gradient *= torch.where(gradient > 0, point < 1, point > 0)
            cosine = (1 + math.cos(math.pi * step / steps)) / 2
            rate, distance = 0.001 + 0.05 * cosine, (point - image).norm(order).item()
            gap = 0
            if value > clearance:
                best = min(best, distance)
                radius, case = min((1 - rate) * radius, best), "shrink"
            elif best < math.inf:
                radius, case = (1 + rate) * radius, "grow"
            else:
                gap = (clearance - value) / gradient.norm(dual).item()
                radius, case = (1 + rate) * (distance + gap), "reach"
            size = max(radius * (0.01 + 0.5 * cosine), gap)
            point = project(point + size * direction(gradient, norm), image, radius, norm)
            assert torch.allclose(points[step], point, atol=1e-8)
            cases.add(case)
    assert cases == {"shrink", "grow", "reach"}


def test_square_tries_the_papers_squares_and_keeps_only_gains():
    model, images, labels = setting(frequency=6, lead=20)
    steps, eps = 200, 0.05
    seen = visits(advnoise.Square(eps=eps, steps=steps), model, images, labels)[:, -steps:]
    marks = [10, 50, 200, 500, 1000, 2000, 4000, 6000, 8000]
    for image, points in zip(images, seen, strict=True):
        assert torch.allclose((points - image).abs(), torch.tensor(eps).double())
        kept, gains, full = points[0], 0, 0
        assert (kept - image).diff(dim=1).abs().max() < 1e-12  # vertical stripes
        for step, point in enumerate(points[1:], 1):
            halvings = sum(10_000 * step / steps > mark for mark in marks)
            side = max(round(math.sqrt(0.8 / 2**halvings * 100)), 1)
            changed = ((point - kept).abs() > 1e-9).nonzero()
            extent = (changed.amax(0) - changed.amin(0) + 1)[1:].max()
            assert extent <= side
            for channel in changed[:, 0].unique():  # one sign for each channel
                assert (point - kept)[channel].round(decimals=9).sign().unique().numel() <= 2
            full += extent == side
            if margin(model, point) >= margin(model, kept):
                kept, gains = point, gains + 1
        assert 5 < gains < steps / 2 and full > 0.8 * steps


def test_square_keeps_the_l2_budget_and_only_gains():
    model, images, labels = setting(frequency=6, lead=20)
    attack = advnoise.Square(eps=0.3, steps=100, norm="l2")
    seen = visits(attack, model, images, labels)[:, -100:]
    for image, points in zip(images, seen, strict=True):
        assert torch.allclose((points - image).flatten(1).norm(dim=1), torch.tensor(0.3).double())
        kept = points[0]
        for step, point in enumerate(points[1:], 1):
            if step > 10:  # by now, two windows of five pixels a side
                assert ((point - kept).abs() > 1e-9).any(0).sum() <= 50
            kept = point if margin(model, point) >= margin(model, kept) else kept
        assert margin(model, kept) > margin(model, points[0])
