"""FGSM, BIM, PGD and their parts, against mathematics and a peer."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import linprog
from scipy.stats import norm as gaussian
from torch.nn import functional as F

import advnoise
from advnoise.threat import losses
from advnoise.threat.labels import rank
from advnoise.threat.norms import LENGTHS, NORMS
from tests.helpers import agreement, linear_problem, reference_bim, sizes

DUAL = {"linf": 1, "l2": 2, "l1": torch.inf}


def gradient_of(model, images, labels):
    leaf = images.clone().requires_grad_()
    return torch.autograd.grad(F.cross_entropy(model(leaf), labels), leaf)[0]


@pytest.mark.parametrize("norm", DUAL)
@pytest.mark.parametrize("loss", ["ce", "margin", "mse", "dlr"])
@pytest.mark.parametrize("attack", [advnoise.FGSM, advnoise.BIM, advnoise.PGD])
def test_a_linear_model_loses_exactly_eps_times_the_dual_norm(attack, norm, loss):
    model, images, labels = linear_problem(dtype=torch.float64)
    steps = {"steps": 30, "step_size": 0.1} if attack is advnoise.PGD else {}
    adversarial = attack(eps=0.1, norm=norm, loss=loss, steepest=True, **steps)(
        model, images, labels
    )
    gain = losses.margin(model(adversarial), labels) - losses.margin(model(images), labels)
    best = 0.1 * model[1].weight.diff(dim=0).norm(DUAL[norm])
    assert torch.allclose(gain, best, rtol=1e-6 if norm != "l1" or not steps else 0.02)


def test_an_l1_step_is_optimal_within_the_pixel_bounds():
    model, images, labels = linear_problem(count=1, dtype=torch.float64)
    change = (
        advnoise.fgsm(model, images, labels, eps=2.2, norm="l1", steepest=True) - images
    ).flatten()
    slope, pixels = gradient_of(model, images, labels).flatten(), images.flatten()
    room = torch.where(slope > 0, 1 - pixels, pixels)
    best = linprog(-slope.abs().numpy(), [[1] * 36], [2.2], bounds=[(0, r) for r in room.tolist()])
    assert (change @ slope).item() == pytest.approx(-best.fun)


@pytest.mark.parametrize(("norm", "order"), [("l2", 2), ("l1", 1)])
def test_fgsm_steps_along_the_normalised_gradient(norm, order):
    model, images, labels = linear_problem(classes=5)
    direction = F.normalize(gradient_of(model, images, labels).flatten(1), order)
    change = advnoise.fgsm(model, images, labels, eps=0.3, norm=norm) - images
    assert torch.allclose(change.flatten(1), 0.3 * direction, atol=1e-6)


def test_bim_is_the_papers_iteration(problem):
    settings = {"eps": 0.02, "steps": 6, "step_size": 0.005}
    assert (
        agreement(advnoise.bim(*problem, **settings), reference_bim(*problem, **settings)) > 0.999
    )


def test_targeted_mse_is_the_mathworks_iteration(problem):
    model, images = problem[0].double(), problem[1].double()
    wanted, noise = F.one_hot(torch.full((12,), 4), 10).double(), torch.zeros_like(images)
    for _ in range(25):
        leaf = (images + noise).clamp(0, 1).requires_grad_()
        (gradient,) = torch.autograd.grad(F.mse_loss(model(leaf).softmax(1), wanted), leaf)
        noise = (leaf.detach() - images - 0.2 / 255 * gradient.sign()).clamp(-5 / 255, 5 / 255)
    result = advnoise.targeted_bim(
        model, images, 4, eps=5 / 255, steps=25, step_size=0.2 / 255, loss="mse"
    )
    assert agreement(result, (images + noise).clamp(0, 1)) > 0.999


@given(
    scale=st.sampled_from([0.1, 1, 5]),
    classes=st.integers(2, 12),
    name=st.sampled_from(["ce", "mse"]),
)
def test_stable_losses_point_where_the_textbook_ones_do(scale, classes, name):
    logits = (scale * torch.randn(6, classes, dtype=torch.float64)).requires_grad_()
    labels = torch.randint(classes, (6,))
    squared = (logits.softmax(1) - F.one_hot(labels, classes)).square().sum()
    textbook = F.cross_entropy(logits, labels) if name == "ce" else squared
    ours, theirs = (
        torch.autograd.grad(v, logits)[0]
        for v in (losses.LOSSES[name](logits, labels).sum(), textbook)
    )
    assert torch.allclose(F.normalize(ours, eps=1e-300), F.normalize(theirs, eps=1e-300), atol=1e-4)


@pytest.mark.parametrize("name", losses.LOSSES)
def test_losses_keep_a_gradient_on_huge_logits(name):
    logits = (1e4 * torch.randn(8, 10)).requires_grad_()
    labels = torch.cat([logits[:4].argmax(1), logits[4:].argmin(1)])
    (gradient,) = torch.autograd.grad(losses.LOSSES[name](logits, labels).sum(), logits)
    assert gradient.isfinite().all() and gradient.any(1).all()


@given(norm=st.sampled_from(LENGTHS), radius=st.floats(0.01, 30))
def test_projection_is_the_nearest_point_of_the_ball(norm, radius):
    outside = torch.randn(4, 20, dtype=torch.float64)
    nearest = NORMS[norm].project(outside, radius)
    assert sizes(nearest, norm).max() <= radius * (1 + 1e-9)
    # No point of the ball lies further along the way out than the nearest one does.
    way_out = outside - nearest
    assert torch.allclose(
        (way_out * nearest).sum(1), radius * way_out.norm(DUAL[norm], 1), atol=1e-8
    )


@pytest.mark.parametrize("norm", LENGTHS)
def test_random_starts_fill_the_ball_evenly(norm):
    samples = NORMS[norm].sample(torch.empty(4000, 3))
    assert sizes(samples, norm).max() <= 1 and samples.mean(0).abs().max() < 0.04
    assert (sizes(samples, norm) < 0.5).float().mean() == pytest.approx(1 / 8, abs=0.02)


def test_targets_by_name_index_and_likelihood(problem):
    model, images, labels = problem
    model.class_names = [f"class {index}, other {index}" for index in range(10)]
    for target, expected in (("Other 7", 7), (3, 3), ("least_likely", model(images).argmin(1))):
        assert (
            model(advnoise.pgd(*problem, eps=0.2, steps=20, target=target)).argmax(1) == expected
        ).all()
    with pytest.raises(ValueError, match=r"Did you mean.*class 7"):
        advnoise.BIM(eps=0.1)(model, images, labels, target="clas 7")


def test_a_top_k_goal_sinks_the_label_past_k(problem):
    model, _, labels = problem
    plain, deep = (advnoise.BIM(eps=0.03, k=k).run(*problem) for k in (1, 5))
    assert torch.equal(deep.success, rank(model(deep.images), labels) >= 5)
    assert deep.success.sum() > (rank(model(plain.images), labels) >= 5).sum()


def test_transfer_parts_follow_the_papers_equations(problem):
    model, images, labels = problem[0].double(), problem[1].double(), problem[2]
    bell = torch.from_numpy(gaussian.pdf(torch.linspace(-3, 3, 5, dtype=torch.float64)))
    kernel = (bell.outer(bell) / bell.sum() ** 2).expand(3, 1, 5, 5)
    diverse = advnoise.DiverseInputs(0.7, 0.6)
    torch.manual_seed(1)
    expected, velocity = images, 0
    for _ in range(5):
        gradient = gradient_of(lambda x: model(diverse(x)), expected, labels)
        gradient = F.conv2d(gradient, kernel, padding=2, groups=3)
        velocity = 0.8 * velocity + gradient / gradient.abs().mean((1, 2, 3), keepdim=True)
        expected = (
            (expected + 0.01 * velocity.sign()).clamp(images - 0.03, images + 0.03).clamp(0, 1)
        )
    parts = {
        "gradient_transforms": [advnoise.Smoothing(5), advnoise.Momentum(0.8)],
        "input_transform": diverse,
    }
    result = advnoise.bim(model, images, labels, eps=0.03, steps=5, step_size=0.01, seed=1, **parts)
    assert agreement(result, expected) > 0.999


def test_diverse_inputs_shrink_and_pad_at_the_stated_rate():
    kept = torch.tensor(
        [advnoise.DiverseInputs()(torch.ones(1, 1, 40, 40)).mean() for _ in range(400)]
    )
    assert (kept < 1).float().mean() == pytest.approx(0.5, abs=0.07) and kept.min() >= 0.81 - 1e-6


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"steps": 0}, "steps"),
        ({"steps": 2.5}, "steps"),
        ({"step_size": -1}, "step_size"),
        ({"step_size": 2}, "2/255"),
        ({"norm": "l3"}, "'linf'"),
        ({"loss": "hinge"}, "'margin'"),
        ({"bounds": (1, 0)}, "low < high"),
        ({"normalization": (0.5, 0)}, "std"),
    ],
)
def test_bad_settings_are_refused_at_once(settings, message):
    with pytest.raises(ValueError, match=message):
        advnoise.BIM(eps=0.1, **settings)
