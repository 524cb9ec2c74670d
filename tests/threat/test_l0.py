"""L0 as a norm: it counts pixels, and no rounding may add one."""

from itertools import combinations

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import advnoise
from advnoise.threat.norms import NORMS
from advnoise.threat.pixels import PixelSpace
from advnoise.threat.threat import Threat
from tests.helpers import Wrapped, linear_problem, loader_of, sizes

L0 = NORMS["l0"]
STATISTICS = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def threat_of(images, eps, mask=None):
    return Threat(images, images, eps, L0, PixelSpace(), mask)


class Steepest(advnoise.Attack):
    """One step, which is the best change there is for a linear model of two classes."""

    def perturb(self, search):
        threat = search.threat
        gradient = search.gradient(threat.origin, search.goal.margin).gradient
        return threat.origin + threat.step(gradient, threat.eps, threat.origin, steepest=True)


@pytest.mark.parametrize(
    ("shape", "count"), [((6,), 6), ((2, 3), 6), ((3, 2, 2), 4), ((1, 2, 2), 4), ((3, 2, 2, 2), 8)]
)
def test_channels_count_once_and_features_each(shape, count):
    change = torch.zeros(3, *shape)
    change[1].view(-1)[0], change[2] = -1e-30, 1
    assert L0.size(change).tolist() == [0, 1, count]


@given(eps=st.integers(0, 7), seed=st.integers(0, 99))
def test_the_projection_is_the_nearest_allowed_point(eps, seed):
    torch.manual_seed(seed)
    images, points = torch.rand(1, 3, 1, 6).double(), 0.5 + torch.randn(1, 3, 1, 6).double()
    threat = threat_of(images, eps, torch.rand(1, 3, 1, 6) < 0.8)
    allowed = torch.where(threat.mask, points.clamp(0, 1), images)
    supports = (
        torch.isin(torch.arange(6), torch.tensor(s)) for s in combinations(range(6), min(eps, 6))
    )
    least = min((torch.where(support, allowed, images) - points).norm() for support in supports)
    for nearest in threat.project(points), threat.project(points, torch.tensor([eps + 0.5])):
        assert threat.contains(nearest).all()
        assert (nearest - points).norm().item() == pytest.approx(least.item())


def test_one_more_pixel_is_outside_however_large_the_values():
    rows = torch.full((1, 4), 1e8).double()
    threat = Threat(rows, rows, 1, L0, PixelSpace((0, torch.inf)))
    assert threat.contains(rows + torch.tensor([1, 0, 0, 0]))
    assert not threat.contains(rows + torch.tensor([1, 1, 0, 0]))


def test_samples_spend_the_whole_budget_evenly_under_the_mask():
    images = torch.rand(2000, 3, 4, 4)
    mask = (torch.arange(4) < 2).expand_as(images)
    change = threat_of(images, 2, mask).sample() - images
    assert (sizes(change, "l0") == 2).all() and not change[~mask].any()
    assert ((change[:, 0, :, :2] != 0).float().mean(0) - 2 / 8).abs().max() < 0.04


@pytest.mark.parametrize("normalization", [None, STATISTICS])
@pytest.mark.parametrize(
    ("dtype", "eight_bit"),
    [(d, False) for d in (torch.half, torch.bfloat16, torch.float, torch.double)]
    + [(torch.float, True), (torch.double, True)],
)
def test_other_pixels_come_back_bit_for_bit(problem, dtype, eight_bit, normalization):
    model, images, labels = problem
    images = images.double()
    images[:, :, 0] = -1e-7  # allowed as a rounding error, but outside the bounds
    space = PixelSpace(normalization=normalization)
    images = space.normalize(images).to(dtype)
    attack = Steepest(eps=3, norm="l0", eight_bit=eight_bit, normalization=normalization)
    result = attack.run(model.to(dtype), images, labels)
    assert sizes(result.images != images, "l0").tolist() == result.distance.tolist() == [3] * 12
    assert not eight_bit or space.on_grid(space.points(result.images))


def test_the_grid_rounds_to_the_nearest_level_and_a_smaller_change_to_none():
    rows = torch.full((1, 3), 0.2) + 1e-7
    threat = Threat(rows, rows, 3, L0, PixelSpace(), eight_bit=True)
    snapped = threat.snapped(rows + torch.tensor([0.4, 0.6, -100.7 / 4]) / 255)
    assert (255 * snapped).round().tolist() == [[51, 52, 26]] and threat.distance(snapped) == 2


def test_a_curve_has_the_exact_robust_accuracy_of_a_linear_model():
    model, images, labels = linear_problem(count=40, shape=(3, 4, 4))
    model = Wrapped(model, after=lambda logits: logits + torch.tensor([0.8, 0]))
    labels, weight = torch.zeros_like(labels), model.network[1].weight.detach()
    slope = (weight[1] - weight[0]).view(3, 4, 4)
    gains = (slope * ((slope > 0).float() - images)).sum(1).flatten(1).sort(descending=True).values
    lead = -model(images).diff(dim=1).detach()
    robust = [1.0, *(gains.cumsum(1) < lead).double().mean(0)[:8].tolist()]
    attack, loader = Steepest(eps=1, norm="l0"), loader_of(images, labels)
    curve = advnoise.evaluate(model, loader, attack, eps=range(9), topk=1)
    assert [report.robust_accuracy[1] for report in curve.values()] == pytest.approx(robust)
    assert robust[1] > robust[-1]
    with pytest.raises(ValueError, match="whole number"):
        advnoise.evaluate(model, loader, attack, eps=[1, 1.5])


def test_a_stage_of_a_cascade_gets_all_its_pixels(problem):
    class Records(advnoise.Attack):
        def perturb(self, search):
            counts.append(search.threat.distance(search.threat.sample()).max().item())
            return search.threat.origin

    counts = []
    assert 1 / 49 * 49 < 1
    advnoise.Cascade(Records(eps=1, norm="l0"), Records(eps=49, norm="l0"))(*problem)
    assert counts == [1, 49]


def test_a_function_is_held_to_its_largest_pixels(problem):
    model, images, labels = problem

    def smudge(model, images, labels):
        return (0.999 * images).index_fill(2, torch.tensor([5]), 1)

    result = advnoise.Custom(smudge, eps=16, norm="l0").run(model, images, labels)
    assert torch.equal(result.images, images.index_fill(2, torch.tensor([5]), 1))
    assert (advnoise.Custom(smudge, norm="l0").run(*problem).distance == 256).all()


@pytest.mark.parametrize("build", [advnoise.UniversalNoise, advnoise.DeepFool, advnoise.LBFGS])
def test_methods_that_need_a_length_refuse_it(build):
    with pytest.raises(ValueError, match="norm must be one of"):
        build(eps=3, norm="l0")
