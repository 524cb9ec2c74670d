"""WorstCase on problems whose answers are known, each of which one of its parts is there for."""

from itertools import combinations

import pytest
import torch
from torch import nn

import advnoise
from advnoise.attacks.gradient.annealed import run_annealed
from advnoise.models import StraightThrough
from tests.helpers import Wrapped, linear_problem, sizes

pytestmark = pytest.mark.filterwarnings("ignore::advnoise.AdvnoiseWarning")


def slopes_and_gaps(model, images, labels):
    """For each class, the slope of its lead over the label, and how far behind it is."""
    weight, logits = model[1].weight.detach(), model(images).detach()
    return weight - weight[labels, None], logits.gather(1, labels[:, None]) - logits


def linf_distances(model, images, labels):
    slopes, gaps = slopes_and_gaps(model, images, labels)
    return (gaps / slopes.abs().sum(2)).nan_to_num(torch.inf).amin(1)


def assert_exact(success, distance, eps, slack=0.02):
    assert 0 < (distance < eps).sum() < len(distance)
    assert success[distance < eps * (1 - slack)].all() and not success[distance > eps].any()


def test_l1_breaks_exactly_the_breakable():
    model, images, labels = linear_problem(classes=10, count=24)
    slopes, gaps = slopes_and_gaps(model, images, labels)
    distance = (gaps / slopes.abs().amax(2)).nan_to_num(torch.inf).amin(1)
    eps = 1.1 * distance.median().item()
    assert eps < 0.45  # so that one pixel can take it all
    result = advnoise.WorstCase(eps=eps, norm="l1", effort=0.3).run(model, images, labels)
    assert_exact(result.success, distance, eps)


@pytest.mark.parametrize("before", [torch.clone, torch.detach])
def test_l0_breaks_what_trying_every_pair_of_pixels_breaks(before):
    model, images, _ = linear_problem(classes=4, count=24, shape=(3, 3, 3))
    images = torch.rand_like(images)
    model[1].bias.data[0] += 0.8
    labels = model(images).argmax(1)
    slopes, gaps = slopes_and_gaps(model, images, labels)
    flat = images.flatten(1)[:, None]
    gains = torch.maximum(slopes * (1 - flat), -slopes * flat).view(24, 4, 3, 9).sum(2)
    pairs = torch.stack([gains[..., pair].sum(2) for pair in combinations(range(9), 2)]).amax(0)
    breakable = (pairs > gaps).any(1)
    attack = advnoise.WorstCase(eps=2, norm="l0", effort=0.2)
    result = attack.run(Wrapped(model, before), images, labels)
    assert 0 < breakable.sum() < 24 and torch.equal(result.success, breakable)
    assert sizes(result.images - images, "l0").max() <= 2


def test_l1_goes_on_without_gradients():
    model, images, labels = linear_problem(classes=4, count=12)
    result = advnoise.WorstCase(eps=2, norm="l1", effort=0.1).run(
        Wrapped(model, torch.detach), images, labels
    )
    assert result.success.all() and result.distance.max() <= 2


@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_it_wakes_a_relu_that_is_off_nearly_everywhere(norm):
    """Only the last twentieth of the way to one corner turns it on."""
    model = nn.Sequential(nn.Linear(400, 1), nn.ReLU(), nn.Linear(1, 2))
    signs, eps = torch.randn(400).sign(), {"linf": 0.1, "l2": 2}[norm]
    with torch.no_grad():
        model[0].weight.copy_(signs), model[0].bias.fill_(-0.5 * signs.sum() - 0.95 * 40)
        model[2].weight.copy_(torch.tensor([[0], [1.0]])), model[2].bias.copy_(torch.tensor([3, 2]))
    rows, labels = torch.full((4, 400), 0.5), [0] * 4
    assert not advnoise.APGD(eps=eps, norm=norm).run(model, rows, labels).success.any()
    assert advnoise.WorstCase(eps=eps, norm=norm, effort=0.5).run(model, rows, labels).success.all()


def test_it_finds_the_nearest_class_behind_many_likelier_ones():
    layer = nn.Linear(30, 31)
    with torch.no_grad():
        # Class 30 lies far behind, where the softmax hides it, and is the only one within reach.
        layer.weight.normal_(0, 0.001)[30] = 100 * torch.randn(30).sign()
        layer.bias.copy_(torch.tensor([0, *[-1.0] * 29, -290]) - 0.5 * layer.weight.sum(1))
    rows = torch.full((3, 30), 0.5)
    assert not advnoise.APGD(eps=0.1, rivals=9, steps=20).run(layer, rows, [0] * 3).success.any()
    assert advnoise.WorstCase(eps=0.1, effort=0.3).run(layer, rows, [0] * 3).success.all()


def test_a_reversed_slope_is_followed_backwards():
    def sawtooth(logits):
        lead = logits[:, :1] - logits[:, 1:]
        centre = 2 * (lead.detach() // 2) + 1
        return torch.cat([centre - 0.9 * (lead - centre), 0 * lead], 1)

    model, images, _ = linear_problem(count=24, shape=(1, 40, 40))
    model[1].weight.data *= 300
    model[1].bias.data *= 300
    labels = model(images).argmax(1)
    distance = linf_distances(model, images, labels)
    eps = 1.1 * distance.median().item()
    defended = Wrapped(model, after=sawtooth)
    result = advnoise.WorstCase(eps=eps, effort=0.2).run(defended, images, labels)
    assert_exact(result.success, distance, eps, slack=0.1)


def noisy_rounding(images):
    return ((images + 1e-3 * torch.randn_like(images)) * 1000).round() / 1000


@pytest.mark.parametrize(
    ("before", "shape"),
    [(noisy_rounding, (1, 40, 40)), (lambda x: noisy_rounding(x).detach(), (1, 4, 4))],
)
def test_a_randomised_model_without_gradients_is_broken(before, shape):
    model, images, labels = linear_problem(classes=3, count=16, shape=shape)
    model[1].bias.data[0] += 0.5 if shape[1] > 4 else 0.1
    labels = model(images).argmax(1)
    eps = 1.3 * linf_distances(model, images, labels).max().item()
    attack = advnoise.WorstCase(eps=eps, effort=0.1)
    report = advnoise.evaluate(Wrapped(model, before), [(images, labels)], attack, topk=1)
    assert report.robust_accuracy[1].hits == 0 and "StraightThrough" in str(report)


def test_a_healthy_model_gets_little_random_search_and_far_images_little_work():
    model, images, labels = linear_problem(classes=10, count=60)
    eps = 0.3 * linf_distances(model, images, labels).median().item()
    result = advnoise.WorstCase(eps=eps).run(model, images, labels)
    assert result.queries[~result.success].median() < 200 < result.queries.max()


def test_annealed_steps_fall_along_a_cosine():
    class Annealed(advnoise.Attack):
        def perturb(self, search):
            return run_annealed(search, search.goal.margin, 6)

    seen = []

    def bowl(points):
        seen.append(points.detach().clone())
        return torch.cat([points * 0, -((points - 0.52) ** 2) - 1], 1)

    Annealed(eps=0.1)(Wrapped(nn.Identity(), after=bowl), torch.full((5, 1), 0.5), [0] * 5)
    points, *later = [one for one in seen if len(one) == 5][-7:]
    for taken, found in enumerate(later):
        size = 0.1 * (0.02 + 1.48 * (1 + torch.cos(torch.tensor(taken * torch.pi / 6))) / 2)
        points = (points + size * (0.52 - points).sign()).clamp(0.4, 0.6)
        assert torch.allclose(found, points, atol=1e-6)


def test_straight_through_keeps_the_value_and_takes_the_surrogates_gradient():
    images = torch.rand(2, 3, 4, 4, requires_grad=True)
    for surrogate, slope in ((None, torch.ones_like(images)), (torch.square, 2 * images)):
        output = StraightThrough(lambda x: x.numpy().round().astype("uint8"), surrogate)(images)
        assert torch.equal(output, images.round())
        assert torch.allclose(torch.autograd.grad(output.sum(), images)[0], slope)
    with pytest.raises(ValueError, match="surrogate="):
        StraightThrough(lambda x: x[..., :2])(images)


def test_l0_finds_the_one_set_of_many_pixels_that_breaks():
    model, images, _ = linear_problem(classes=2, count=8, shape=(60,))
    images, labels = torch.rand_like(images), torch.zeros(8, dtype=torch.long)
    slope = model[1].weight.detach().diff(dim=0)
    reach = torch.maximum(slope * (1 - images), -slope * images).topk(24).values
    gaps = reach.sum(1) - reach[:, -1] / 10 + model(images).detach().diff()[:, 0]
    # Each image carries its own gap, in a feature that may not change.
    shifted = Wrapped(nn.Identity(), lambda x: model(x[:, 1:]) + 100 * x[:, :1] * torch.eye(2)[0])
    rows, mask = torch.cat([gaps[:, None] / 100, images], 1), torch.arange(61) > 0
    attack = advnoise.WorstCase(eps=24, norm="l0", mask=mask, effort=0.1)
    assert attack.run(shifted, rows, labels).success.all()


def test_a_steep_class_is_found_however_low_it_ranks():
    layer, images = nn.Linear(300, 200), torch.full((12, 300), 0.5)
    layer.weight.data[1] *= 30
    logits = torch.cat([torch.tensor([2.0, -20]), torch.zeros(198)])
    layer.bias.data = logits - layer.weight.data.sum(1) / 2
    eps = 1.05 * 22 / (layer.weight[1] - layer.weight[0]).norm().item()
    attack = advnoise.WorstCase(eps=eps, norm="l2", effort=0.2)
    assert (layer(attack(layer, images)).argmax(1) == 1).all()


@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_scores_that_are_flat_are_no_defence(norm):
    model, images, labels = linear_problem(classes=3, count=6)
    slopes, gaps = slopes_and_gaps(model, images, labels)
    distance = (gaps / slopes.norm(1 if norm == "linf" else 2, 2)).nan_to_num(torch.inf).amin(1)
    flat = Wrapped(model, after=lambda logits: 5.0 * (logits == logits.amax(1, keepdim=True)))
    attack = advnoise.WorstCase(eps=1.6 * distance.max().item(), norm=norm, effort=0.3)
    assert attack.run(flat, images, labels).success.all()


def test_floor_division_counts_as_a_missing_gradient():
    model, images, labels = linear_problem(count=4)
    coarse = Wrapped(model, lambda x: x * 255 // 4 * 4 / 255)
    assert advnoise.WorstCase(eps=0.2, effort=0.1).run(coarse, images, labels).success.all()
    with pytest.raises(advnoise.NoGradientError):
        advnoise.pgd(coarse, images, labels, eps=0.2)


@pytest.mark.parametrize("width", [1e8, torch.inf])
def test_l1_needs_neither_gradients_nor_bounds(width):
    model, images, labels = linear_problem(classes=3, count=12, shape=(8,))
    slopes, gaps = slopes_and_gaps(model, images, labels)
    distance = (gaps / slopes.abs().amax(2)).nan_to_num(torch.inf).amin(1)
    eps = 1.1 * distance.median().item()
    attack = advnoise.WorstCase(eps=eps, norm="l1", bounds=(-width, width), effort=0.1)
    success = attack.run(Wrapped(model, torch.detach), images, labels).success
    assert_exact(success, distance, eps, slack=0.2)
