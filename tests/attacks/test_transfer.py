"""The transfer attack, its parts and what they ask of the loop, against mathematics."""

import math
from dataclasses import replace
from functools import partial
from unittest.mock import patch

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F
from torchvision.transforms.v2.functional import InterpolationMode, rotate

import advnoise
from advnoise import transfer
from advnoise.attacks.transforms import block_shuffle
from advnoise.engine import queries, runner
from advnoise.threat import losses
from advnoise.transfer import BlockShuffle, Fade, Zoom
from tests.helpers import Counting, Wrapped, agreement, linear_problem, sizes, small_problem
from tests.routes import Twin, force_graphs

SIDES = st.integers(1, 20)


def ramps(count, height, width):
    """Images whose two channels hold each pixel's row and column, counted from one."""
    places = torch.meshgrid(torch.arange(height), torch.arange(width), indexing="ij")
    return 1 + torch.stack(places).double().expand(count, -1, -1, -1)


@given(height=SIDES, width=SIDES, blocks=st.integers(1, 4))
def test_a_block_shuffle_without_turns_keeps_every_pixel(height, width, blocks):
    images = torch.rand(4, 1, height, width, dtype=torch.float64)
    shuffled = BlockShuffle(blocks=blocks, degrees=0)(images)
    assert torch.allclose(shuffled.flatten(1).sort().values, images.flatten(1).sort().values)


def test_each_image_is_shuffled_in_its_own_nine_blocks():
    images = ramps(200, 60, 90)
    shifts = (BlockShuffle(degrees=0)(images) - images).round()
    assert len(shifts.unique(dim=0)) > 190
    moves = [one.flatten(1).unique(dim=1, return_counts=True)[1] for one in shifts]
    assert max(map(len, moves)) == 9 and min(map(min, moves)) >= 12 * 18  # a fifth of each side
    strips_of_rows = (shifts[:, 0].diff(dim=2) == 0).all(1).all(1)
    strips_of_columns = (shifts[:, 1].diff(dim=1) == 0).all(1).all(1)
    assert (strips_of_rows | strips_of_columns).all()
    assert 80 < strips_of_rows.sum() < 120 and 80 < strips_of_columns.sum() < 120


def test_strips_turn_about_their_own_centres(monkeypatch):
    # Equal draws give equal strips of rows in their old order, each turned by half of the most.
    monkeypatch.setattr(block_shuffle, "uniform", lambda like, *shape: like.new_full(shape, 0.5))
    images = ramps(1, 60, 45).float()
    turn = partial(rotate, angle=-12, interpolation=InterpolationMode.BILINEAR)
    expected, covered = (
        torch.cat([turn(strip) for strip in one.chunk(3, 2)], 2)
        for one in (images, torch.ones_like(images))
    )
    found, whole = BlockShuffle()(images), (covered == 0) | (covered > 1 - 1e-6)
    assert whole.float().mean() > 0.9 and torch.allclose(found[whole], expected[whole], atol=1e-3)


def test_zoom_draws_each_images_window_from_the_stated_ranges():
    seen = Zoom(factor=2, stretch=1.3)(ramps(2000, 40, 60))[:, :, 19:21, 29:31]
    down, across = seen[:, 0, 1, 0] - seen[:, 0, 0, 0], seen[:, 1, 0, 1] - seen[:, 1, 0, 0]
    centre = (seen.mean((2, 3)) - 0.5) / torch.tensor([40, 60]) - 0.5
    inside = (seen > 3).flatten(1).all(1) & (centre.abs() < 0.42).all(1)
    inside &= (seen[:, 0].diff(dim=2).abs() + seen[:, 1].diff(dim=1).mT.abs()).amax((1, 2)) < 1e-9
    spans, centre = torch.stack([down, across], 1)[inside], centre[inside]
    assert (spans[:, 1] < 0).float().mean() == pytest.approx(0.5, abs=0.05)
    logs = spans.abs().log()
    for draws in (
        logs.mean(1) / math.log(2),
        logs.diff(dim=1) / 2 / math.log(1.3),
        centre / ((1 - spans.abs()).abs() / 2 + 0.05),
    ):
        assert 0.95 < draws.max() <= 1 + 1e-6 and -1 - 1e-6 <= draws.min() < -0.95
    assert (Zoom(mirror=False)(ramps(50, 40, 60))[:, 1, 20, 29:31].diff() > 0).all()


def test_fade_shows_a_share_of_each_images_change():
    origin, change = torch.rand(500, 6).double(), 1 + torch.rand(500, 6).double()
    shares = (Fade(weakest=0.25)(origin + change, origin=origin) - origin) / change
    assert torch.allclose(shares, shares[:, :1])
    assert 0.25 <= shares.min() < 0.27 and 0.98 < shares.max() <= 1


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (partial(Zoom, factor=0.5), "1 or more"),
        (partial(Fade, weakest=2), "weakest"),
        (partial(BlockShuffle, blocks=0), "blocks"),
        (partial(BlockShuffle, degrees=math.nan), "degrees"),
        (partial(Zoom(), torch.rand(2, 5)), "N, C, H, W"),
        (partial(BlockShuffle(), torch.rand(2, 5)), "N, C, H, W"),
        (partial(advnoise.BIM, eps=0.1, soft_relu=0), "soft_relu"),
        (partial(transfer.attack, eps=0.1, budget=0), "budget"),
        (partial(transfer.attack, eps=0.1, budget=2.5), "budget"),
        (partial(transfer.attack, eps=1, norm="l1"), "'linf', 'l2'"),
        (partial(transfer.attack, eps=math.inf, norm="l2"), "finite"),
    ],
)
def test_bad_settings_are_refused(build, message):
    with pytest.raises(ValueError, match=message):
        build()


def batches_of(model):
    """The model, and the sizes of the batches that it is differentiated on."""
    seen = []
    return Wrapped(model, lambda x: seen.extend([len(x)] * x.requires_grad) or x), seen


@pytest.mark.parametrize(("room", "passes"), [(1, [12] * 6), (4, [48, 24]), (100, [72])])
def test_copies_share_a_batch_and_give_the_mean_gradient(room, passes, problem, monkeypatch):
    model, images, labels = problem[0].double(), problem[1].double(), problem[2]
    monkeypatch.setattr(queries, "DEVICE_BOUND_VALUES", room * images.numel())
    torch.manual_seed(1)
    leaf = images.clone().requires_grad_()
    loss = sum(losses.log_odds(model(BlockShuffle()(leaf)), labels).sum() for _ in range(6))
    direction = F.normalize(torch.autograd.grad(loss, leaf)[0].flatten(1)).view_as(images)
    watched, seen = batches_of(model)
    attack = advnoise.FGSM(eps=0.5, norm="l2", input_transform=BlockShuffle(), draws=6, seed=1)
    result = attack.run(watched, images, labels)
    assert torch.allclose(result.images, (images + 0.5 * direction).clamp(0, 1))
    assert seen == passes and (result.queries == 6 + 1).all()


def test_copies_may_differ_in_size(problem):
    def resized():
        sides = iter([20, 20, 12])
        return lambda images: F.interpolate(images, next(sides), mode="bilinear")

    # A loss of the user's gets one draw at a time.
    together, apart = (
        advnoise.fgsm(*problem, eps=0.1, input_transform=resized(), draws=3, loss=loss)
        for loss in ("margin", losses.margin)
    )
    assert agreement(together, apart) > 0.999


def test_a_model_that_mixes_rows_gets_one_copy_at_a_time(problem):
    model, seen = batches_of(Wrapped(problem[0], lambda x: x - x.mean(0) + 0.5))
    advnoise.fgsm(model, *problem[1:], eps=0.1, input_transform=Zoom(), draws=3)
    assert seen == [12] * 3


@pytest.mark.parametrize("stop_early", [False, True])
def test_a_users_parts_get_the_whole_batch_and_the_points_that_they_ask_for(stop_early, problem):
    model, images, labels = problem
    weights, seen = torch.ones(12, 1, 1, 1), []

    def view(pixels, *, origin):
        assert torch.equal(origin, images)
        seen.append(pixels.detach().clone())
        return pixels * weights

    def direction(gradient, count, *, points, origin):
        assert torch.equal(points, seen[-1]) and torch.equal(origin, images)
        return gradient * weights, (count or 0) + 1

    def already_bound(points, origin):
        return points + origin

    inputs = [view, partial(already_bound, origin=0), torch.clone, nn.Identity()]
    plain = advnoise.BIM(eps=0.005, steps=4)
    own = replace(plain, input_transform=inputs, gradient_transforms=[direction], draws=2)
    found, expected = own.generate(model, images, labels, stop_early), plain(*problem)
    standing = model(expected).argmax(1) == labels
    assert len(seen) == 8 and standing.any() and agreement(found[standing], expected[standing]) == 1


class SoftReLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx, z):
        ctx.slope = (z / (0.4 * z.abs().mean((1, 2, 3), keepdim=True))).sigmoid()
        return z.relu()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.slope


@pytest.mark.parametrize("target", [None, 2])
def test_the_attack_is_its_formula(target):
    features = nn.Conv2d(1, 4, 5, 4).double()
    head = nn.Sequential(nn.Flatten(), nn.Linear(4 * 15 * 17, 100)).double()
    images, labels = torch.rand(3, 1, 64, 72, dtype=torch.float64), torch.tensor([0, 1, 4])
    torch.manual_seed(1)
    expected, velocity = images, 0
    for _ in range(8):
        leaf = expected.clone().requires_grad_()
        logits = head(SoftReLU.apply(features(Zoom()(Fade()(leaf, origin=images)))))
        centred = logits - logits.mean(1, keepdim=True)
        loss = F.cross_entropy(logits, labels) if target is None else centred[:, target]
        gradient, _ = advnoise.Smoothing(5)(torch.autograd.grad(loss.sum(), leaf)[0], None)
        velocity = velocity + gradient / gradient.abs().sum((1, 2, 3), keepdim=True)
        moved = expected + 0.05 * math.sqrt(2 / 8) * velocity.sign()
        expected = moved.clamp(images - 0.05, images + 0.05).clamp(0, 1)
    attack = transfer.attack(eps=0.05, budget=8, target=target, seed=1)
    found = attack(nn.Sequential(features, nn.ReLU(), head), images, labels)
    assert agreement(found, expected, 1e-9) > 0.999


@pytest.mark.parametrize("budget", [1, 10, 13])
@pytest.mark.parametrize(("norm", "eps"), [("linf", 0.05), ("l2", 0.5)])
@pytest.mark.parametrize("shape", [(20,), (1, 7, 12), (3, 64, 80)])
def test_the_budget_and_eps_are_spent_exactly(budget, norm, eps, shape):
    network, images, labels = linear_problem(classes=4, count=3, shape=shape)
    model = Counting(network)
    with advnoise.speed(fuse=False):  # the checks of a fast route would be counted too
        result = transfer.attack(eps=eps, budget=budget, norm=norm).run(model, images, labels)
    assert model.with_gradient == 3 * budget and (result.queries == budget + 2).all()
    assert sizes(result.images - images, norm).tolist() == pytest.approx([eps] * 3, rel=1e-4)


@pytest.mark.parametrize(
    ("budget", "side", "parts"),
    [
        (8, 63, {}),
        (3, 64, {"soft_relu": 0.4}),
        (8, 64, {"soft_relu": 0.4, "input_transform": [Fade(), Zoom()]}),
    ],
)
def test_small_images_budgets_and_class_counts_get_fewer_parts(budget, side, parts, invariant):
    problem = small_problem(count=2, side=side)
    blur = [advnoise.Smoothing(5)] if parts else []
    loop = {"steps": budget, "step_size": 0.05 * math.sqrt(2 / budget), **parts}
    expected = advnoise.bim(
        *problem, eps=0.05, gradient_transforms=[*blur, advnoise.Momentum()], seed=0, **loop
    )
    assert torch.equal(transfer.attack(eps=0.05, budget=budget, seed=0)(*problem), expected)


PHOTOGRAPHIC = {
    "transfer.attack": transfer.attack(eps=0.05, budget=12, seed=0),
    "BSR": advnoise.BIM(eps=0.05, steps=12, input_transform=BlockShuffle(), draws=2, seed=0),
}
every_recipe = pytest.mark.parametrize("attack", PHOTOGRAPHIC.values(), ids=PHOTOGRAPHIC)


@every_recipe
def test_a_step_with_its_transforms_is_one_graph(attack, monkeypatch, invariant):
    problem = small_problem(count=2, side=64)
    force_graphs(monkeypatch)
    with advnoise.speed(graphs=False):
        expected = attack(*problem)
    with patch.object(runner, "transformed_probe", wraps=runner.transformed_probe) as in_python:
        assert agreement(attack(*problem), expected) > 0.999
    assert Twin.replays >= 9 and 0 < in_python.call_count < 12


@every_recipe
def test_the_parts_stay_on_the_device_and_never_read_from_it(attack):
    model, images, labels = small_problem(count=2, side=64)
    assert attack(model.to("meta"), images.to("meta"), labels).is_meta


@every_recipe
def test_the_units_of_the_pixels_do_not_matter(attack):
    model, images, labels = small_problem(count=2, side=64)
    model, images = model.double(), images.double()
    wide = replace(attack, eps=0.05 * 255, bounds=(0, 255), normalization=(100, 50))
    found = wide(Wrapped(model, lambda x: (50 * x + 100) / 255), (255 * images - 100) / 50, labels)
    assert agreement((50 * found + 100) / 255, attack(model, images, labels)) > 0.99


def test_an_evaluation_credits_only_the_untransformed_image():
    model, images, labels = small_problem(count=8, side=64)
    assert (model(Zoom()(images)).argmax(1) != labels).any()
    weak, strong = (
        advnoise.evaluate(model, [(images, labels)], transfer.attack(eps=eps, budget=6), topk=1)
        for eps in (1e-6, 0.3)
    )
    assert weak.error[1] == 0 and strong.error[1] > 0.5


def test_a_model_that_a_zoom_confuses_gets_the_exact_answer():
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64 * 64, 2, bias=False))
    model[1].weight.data -= model[1].weight.data.mean(1, keepdim=True)
    images, labels = 0.25 + torch.rand(16, 1, 64, 64) / 2, torch.zeros(16, dtype=torch.long)
    change = advnoise.transfer.attack(eps=0.01, budget=8, seed=0)(model, images, labels) - images
    best = 0.01 * model[1].weight.diff(dim=0).sign().view(1, 64, 64)
    assert torch.allclose(change, best, atol=1e-6)


@pytest.fixture
def invariant(monkeypatch):
    monkeypatch.setattr("advnoise.transfer.recipe.is_invariant", lambda *_: True)


def test_a_model_that_a_zoom_leaves_alone_gets_zoomed_images():
    layers = torch.nn.AdaptiveMaxPool2d(1), torch.nn.Flatten(), torch.nn.Linear(3, 5)
    model, images = torch.nn.Sequential(*layers), torch.rand(8, 3, 1, 1).expand(-1, -1, 64, 64)
    first, second = (transfer.attack(eps=0.01, budget=4, seed=s)(model, images) for s in (0, 1))
    assert not torch.equal(first, second)  # momentum alone draws nothing


def test_the_seed_has_no_say_in_whether_images_are_zoomed(log):
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64 * 64, 5))
    images = torch.rand(8, 1, 64, 64)
    for seed in range(4):
        transfer.attack(eps=0.01, budget=1, seed=seed)(model, images)
    verdicts = [line for line in log.messages if "not moved" in line]
    assert len(verdicts) == 4 and len(set(verdicts)) == 1
