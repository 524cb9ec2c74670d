"""FAB, against linear programming, geometry and its authors' code."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import advnoise
from advnoise.attacks import rivals
from advnoise.attacks.minimal.fab import run_fab
from advnoise.attacks.minimal.planes import onto_plane
from advnoise.threat.norms import NORMS
from tests.attacks.test_iterates import setting, visits
from tests.helpers import Wrapped, linear_problem, sizes

every_norm = pytest.mark.parametrize("norm", ["linf", "l2", "l1"])


def shortest_move(point, normal, gap, norm, bounds=(0, 1)):
    """Greedily under L1, and else by bisecting the multiplier of the plane's constraint."""
    normal, need = normal * math.copysign(1, gap), abs(gap)
    if norm == "l1":
        move = torch.zeros_like(point)
        for index in normal.abs().argsort(descending=True)[: normal.count_nonzero()]:
            move[index] = (point[index] + need / normal[index]).clamp(*bounds) - point[index]
            need -= move[index] * normal[index]
        return move
    direction, low, high = normal.sign() if norm == "linf" else normal, 0, 1e9
    for _ in range(80):
        move = (point + (middle := (low + high) / 2) * direction).clamp(*bounds) - point
        low, high = (middle, high) if move @ normal < need else (low, middle)
    return move


@every_norm
@given(
    seed=st.integers(0, 1000),
    length=st.integers(1, 40),
    gap=st.floats(-8, 8, width=16),
    scale=st.sampled_from([1e-20, 1, 1e15]),
    bounds=st.sampled_from([(0, 1), (-math.inf, math.inf)]),
)
def test_a_move_is_the_shortest_onto_the_plane(norm, seed, length, gap, scale, bounds):
    generator = torch.Generator().manual_seed(seed)
    points = torch.randn(1, 2, length, generator=generator).clamp(0, 1)
    normal = torch.randn(1, 1, length, generator=generator)
    normal *= normal.abs() > 0.3
    gaps = torch.tensor([gap, -gap / 7]).view(1, 2, 1)
    moves = onto_plane(points, scale * normal, scale * gaps, NORMS[norm], bounds)
    for point, one, move in zip(points[0].double(), gaps.flatten().tolist(), moves[0], strict=True):
        expected = shortest_move(point, normal.flatten().double(), one, norm, bounds)
        assert torch.allclose(move.double(), expected, atol=1e-4)


def fab_of_the_paper(model, image, classes, steps, norm):
    """Algorithm 1 of Croce and Hein, with our rarer choice of class: every point it shows."""
    order, dual = NORMS[norm].order, NORMS[norm].dual_order
    gaps = lambda x: (z := model(x[None])[0])[classes] - z[0]  # noqa: E731
    point, points, crossings = image, [], 0
    clearance = 2e-5 * model(image[None]).abs().max().item()
    for step in range(steps):
        values, normals = gaps(point).detach(), torch.autograd.functional.jacobian(gaps, point)
        if step % 5 == 0:
            nearest = (values.abs() / normals.norm(dual, 1)).argmin()
            points += [point] * (len(classes) > 1)
        normal, gap = normals[nearest], clearance - values[nearest]
        own = shortest_move(point, normal, gap, norm)
        other = shortest_move(image, normal, gap + normal @ (point - image), norm)
        bias = min(own.norm(order) / (own.norm(order) + other.norm(order)), 0.1)
        ahead = ((1 - bias) * (point + 1.05 * own) + bias * (image + 1.05 * other)).clamp(0, 1)
        points += [point, ahead]
        logits = model(ahead[None])[0]
        crossed = logits[1:].max() - logits[0] > clearance
        point, crossings = image + 0.9 * (ahead - image) if crossed else ahead, crossings + crossed
    return torch.stack(points), crossings


@every_norm
@pytest.mark.parametrize("settings", [{}, {"rivals": 1}])
def test_it_visits_the_papers_points(norm, settings):
    model, images, labels = setting(frequency=3, lead=5)
    images, steps, crossings = (4 * images.flatten(1) - 1.5).clamp(0, 1), 8, 0
    with torch.no_grad():
        model.lead[0] += 2 + (model(images)[:, 1:].amax(1) - model(images)[:, 0]).max()
    attack = advnoise.FAB(norm=norm, steps=steps, refine=0, **settings)
    seen = visits(attack, model, images, labels)
    for image, points in zip(images, seen, strict=True):
        classes = 1 + model(image[None])[0, 1:].topk(1 if settings else 5).indices
        expected, crossed = fab_of_the_paper(model, image, classes, steps, norm)
        assert torch.allclose(points[-len(expected) :], expected, atol=1e-7)
        crossings += crossed
    assert 0 < crossings < len(images) * steps


@every_norm
@pytest.mark.parametrize("settings", [{}, {"rivals": 9}])
def test_it_finds_the_distance_to_a_linear_boundary(norm, settings):
    model, images, labels = linear_problem(classes=5)
    weights, logits = model[1].weight.detach(), model(images).detach()
    slopes = (weights - weights[labels][:, None]).norm(NORMS[norm].dual_order, 2)
    exact = ((logits.amax(1, keepdim=True) - logits) / slopes).nan_to_num(math.inf).amin(1)
    result = advnoise.FAB(norm=norm, steps=5, refine=12, **settings).run(model, images, labels)
    assert result.success.all() and torch.allclose(result.distance, exact, rtol=0.01)


@every_norm
def test_it_is_as_near_as_its_authors_code(norm, problem):
    reference = pytest.importorskip("pyautoattack.fab_pt")
    model, images, labels = problem
    peer = reference.FABAttack_PT(model, norm=norm.capitalize(), n_iter=10, eps=1e9)
    theirs = sizes(peer.perturb(images, labels) - images, norm)
    ours = advnoise.FAB(norm=norm, steps=10).run(model, images, labels)
    assert ours.success.all() and theirs.min() > 0 and (ours.distance / theirs).mean() < 1.005


def test_rivals_side_by_side_find_the_same_in_fewer_passes(monkeypatch):
    model, images, labels = setting(frequency=3, lead=7)
    passes, attack = [], advnoise.FAB(steps=5, rivals=5)
    model = Wrapped(model, lambda x: passes.append(len(x)) or x)
    together, count = attack(model, images, labels), len(passes)
    assert max(passes) == 5 * len(images)
    monkeypatch.setattr(rivals, "_CPU_BOUND_VALUES", 1)
    assert torch.allclose(attack(model, images, labels), together, atol=1e-9)
    assert len(passes) - count > count + 4 * 9
    alone = advnoise.fab(model, images, labels, steps=5, rivals=1)
    assert (sizes(together - images, "l2") < sizes(alone - images, "l2") - 1e-3).any()


def test_a_run_on_a_bounded_search_keeps_only_what_lies_within_eps(problem):
    model, images, labels = problem
    kept = []

    class OneRun(advnoise.Attack):
        stops_early = True

        def perturb(self, search):
            run_fab(search, search.goal.rivals(search.clean_logits, 1)[:, 0], 10)
            kept.append(search.best.success)
            return search.best.points

    smallest = advnoise.FAB(steps=10, rivals=1, refine=0).run(model, images, labels).distance
    eps, labels[0] = smallest.quantile(0.5).item(), (labels[0] + 1) % 10
    smallest[0] = 0
    result = OneRun(eps=eps, norm="l2").run(model, images, labels)
    assert torch.equal(kept[0], smallest <= eps) and torch.equal(result.success, kept[0])
    assert result.distance.max() <= eps * (1 + 1e-5)


def test_many_classes_cost_no_more_than_ten():
    model, images, labels = linear_problem(classes=1000, count=2)
    backward = []
    model.register_full_backward_hook(lambda *_: backward.append(1))
    assert advnoise.FAB(steps=3).run(model, images, labels).success.all()
    assert 9 + 3 <= len(backward) < 20


@pytest.mark.parametrize(
    "settings",
    [{"rivals": 2, "candidates": 2}, {"rivals": 2, "target": 1}, {"candidates": 2, "k": 2}],
)
def test_a_setting_that_would_be_ignored_is_refused(settings):
    with pytest.raises(ValueError, match="candidates"):
        advnoise.FAB(**settings)
