"""Auto-PGD under L1, and the sorting that it rests on."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import advnoise
from advnoise._helpers.sorting import ascending, ascending_order
from advnoise.attacks.gradient.apgd import run_apgd
from advnoise.attacks.gradient.apgd_l1 import project_l1
from advnoise.threat.norms import NORMS
from advnoise.threat.pixels import PixelSpace
from advnoise.threat.threat import Threat
from tests.attacks.test_iterates import setting, value_and_gradient, visits
from tests.helpers import error, linear_problem, sizes, small_problem

dtypes = st.sampled_from([torch.float32, torch.float64])


@given(st.integers(0, 1000), st.integers(1, 300), dtypes)
def test_sorting_agrees_with_torch(seed, length, dtype):
    generator = torch.Generator().manual_seed(seed)
    values = torch.randn(length, 3, generator=generator, dtype=dtype).round(decimals=1).T
    assert torch.equal(ascending(values), values.sort().values)
    values = 1 / values.abs() - 1 / values.abs().max()  # with ties, zeros and infinities
    values = values.nan_to_num(0, torch.inf).abs()
    assert torch.equal(ascending_order(values), values.argsort(stable=True))


def projected_by_bisection(point, image, eps, bounds=(0, 1)):
    def shrunk(threshold):
        change = point - image
        return (image + change.sign() * (change.abs() - threshold).clamp_min(0)).clamp(*bounds)

    low, high = 0, (point - image).abs().max().item()
    for _ in range(60):
        middle = (low + high) / 2
        low, high = (middle, high) if (shrunk(middle) - image).abs().sum() > eps else (low, middle)
    return shrunk(high)


@given(st.integers(0, 1000), st.integers(1, 60), st.floats(1e-3, 30), dtypes, st.booleans())
def test_the_projection_is_the_nearest_point_of_ball_and_box(seed, length, eps, dtype, bounded):
    generator = torch.Generator().manual_seed(seed)
    images = torch.randn(3, length, generator=generator, dtype=dtype).clamp(0, 1)
    points = images + torch.randn(3, length, generator=generator, dtype=dtype).round(decimals=1)
    bounds = (0, 1) if bounded else (-math.inf, math.inf)
    threat = Threat(images, images, eps, NORMS["l1"], PixelSpace(bounds, None))
    found = project_l1(threat, points)
    assert threat.contains(found).all()
    for one, point, image in zip(found, points.double(), images.double(), strict=True):
        expected = projected_by_bisection(point, image, eps, bounds)
        assert torch.allclose(one.double(), expected, atol=1e-5)


def one_radius_of_the_paper(loss, image, start, radius, steps):
    point = projected_by_bisection(start, image, radius)
    points, resets, best = [], [], (-math.inf, None, None)
    size, support = radius, ((point - image).abs() > 1e-12).sum().item()
    for step in range(steps + 1):
        value, gradient = value_and_gradient(loss, point)
        points.append(point)
        best = max(best, (value, point, gradient), key=lambda entry: entry[0])
        if step and step % max(int(0.04 * steps), 1) == 0:
            before, support = support, ((best[1] - image).abs() > 1e-12).sum().item()
            resets.append(support < 0.95 * before)
            size = radius if resets[-1] else max(size / 1.5, radius / 10)
            point, gradient = best[1:] if resets[-1] else (point, gradient)
        gradient = gradient * torch.where(gradient > 0, point < 1, point > 0)
        count = math.ceil(support / 1.5)
        steepest = gradient.abs() >= gradient.abs().flatten().topk(count).values[-1]
        point = point + size * gradient.sign() * steepest / count
        point = projected_by_bisection(point, image, radius)
    return points, best[1], resets


def test_it_visits_the_papers_points():
    model, images, labels = setting(frequency=6, lead=30)
    seen = visits(advnoise.APGD(eps=2.7, norm="l1", steps=130), model, images, labels)
    decisions = []
    for image, points in zip(images[:2], seen[:, -133:], strict=False):
        expected, start = [], points[0]
        for radius, steps in (3 * 2.7, 39), (2 * 2.7, 39), (2.7, 52):
            visited, start, resets = one_radius_of_the_paper(
                lambda x: (z := model(x[None])[0])[1:].logsumexp(0) - z[0],
                *(image, start, radius, steps),
            )
            expected, decisions = expected + visited, decisions + resets
        assert torch.allclose(points, torch.stack(expected), atol=1e-7)
    assert any(decisions) and not all(decisions)


def test_it_nears_the_optimum_of_a_linear_model():
    model, images, labels = linear_problem()
    with torch.no_grad():
        model[1].bias[0] += 10
    labels, weights = 0 * labels, (model[1].weight[1] - model[1].weight[0]).detach()
    found = advnoise.apgd(model, images, labels, eps=2, norm="l1")
    best = NORMS["l1"].steepest(weights.view(1, 1, 6, 6).expand_as(images), 2, images, (0, 1))
    assert ((found - images).flatten(1) @ weights > 0.97 * best.flatten(1) @ weights).all()


@pytest.mark.parametrize("settings", [{}, {"rivals": 2}, {"eight_bit": True}, {"steps": 1}])
def test_successes_in_the_wider_balls_do_not_count(settings):
    model, images, labels = small_problem()
    mask = torch.rand(16, 16) < 0.7
    result = advnoise.APGD(eps=1, norm="l1", mask=mask, **{"steps": 10} | settings).run(
        model, images, labels
    )
    wide = advnoise.apgd(model, images, labels, eps=3, norm="l1", mask=mask, steps=10)
    assert sizes(result.images - images, "l1").max() <= 1 + 1e-4
    assert torch.equal(result.images[..., ~mask], images[..., ~mask])
    assert result.success.float().mean() < error(model, wide, labels)


def test_a_given_start_is_carried_on_from():
    class Polish(advnoise.Attack):
        def perturb(self, search):
            return run_apgd(search, search.goal.margin, 10, start=search.threat.origin)

    model, images, labels = setting(frequency=6, lead=30)
    seen = visits(Polish(eps=1, norm="l1"), model, images, labels)
    assert len(seen[0]) == 11 and torch.equal(seen[:, 0], images)
    assert torch.allclose(sizes(seen[:, -1] - images, "l1"), torch.ones(4).double(), atol=0.2)
