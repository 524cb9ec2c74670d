"""A broken gradient never passes for a robust model."""

from functools import partial

import pytest
import torch

import advnoise
from advnoise import AdvnoiseWarning
from tests.contract.entry_points import (
    ATTACKS,
    GRADIENT_ATTACKS,
    WALKERS,
    every_entry_point,
    every_gradient_user,
    over,
)
from tests.helpers import Wrapped, agreement, error, loader_of, sizes


def quantise(images):
    return (images * 255).round() / 255


class StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx, images):
        return quantise(images)

    @staticmethod
    def backward(ctx, gradient):
        return gradient


def damage(call, model, judge, images, labels):
    """The error that an entry point's result causes, whatever kind of result it is."""
    result = call(model, images, labels, seed=0)
    if result.shape == images.shape[1:]:
        result = advnoise.apply_noise(images, result)
    return error(judge, result, labels) if result.shape == images.shape else result.max().item()


# Strong enough to break a third of the images or more, so that a weaker attack would show.
STRONG = (
    ATTACKS
    | WALKERS
    | {
        "one_pixel": lambda *batch, eps, **s: advnoise.one_pixel(
            *batch, pixels=12, steps=6, population=8, **s
        ),
        "lbfgs": lambda *batch, eps, **s: ATTACKS["lbfgs"](*batch, **s),
        "square": partial(advnoise.square, steps=40),
        "cgba": lambda *batch, eps, **s: ATTACKS["cgba"](*batch, **s),
    }
)


@over(STRONG)
@pytest.mark.parametrize(
    "after",
    [lambda z: 10 * z, lambda z: 1000 * z, lambda z: z.softmax(1), lambda z: z.log_softmax(1)],
    ids=["x10", "x1000", "softmax", "log_softmax"],
)
def test_the_form_of_the_output_does_not_weaken_the_attack(call, after, problem):
    model, images, labels = problem
    plain = damage(call, model, model, images, labels)
    assert plain > 0.33
    assert damage(call, Wrapped(model, after=after), model, images, labels) >= plain - 0.17


@over(GRADIENT_ATTACKS)
def test_a_softmax_gives_the_same_images_as_its_logits(call, problem):
    model, images, labels = problem
    softened = call(Wrapped(model, after=lambda z: z.softmax(1)), images, labels, seed=0)
    assert agreement(softened, call(model, images, labels, seed=0), 1e-3) > 0.97


@every_gradient_user
@pytest.mark.parametrize(
    "before", [torch.Tensor.detach, lambda x: torch.from_numpy(x.numpy())], ids=["detach", "numpy"]
)
def test_no_gradient_is_an_error(call, before, problem):
    model, images, labels = problem
    with pytest.raises(advnoise.NoGradientError, match="WorstCase"):
        call(Wrapped(model, before), images, labels)


@every_gradient_user
def test_a_zero_gradient_is_said(call, problem):
    model, images, labels = problem
    with pytest.warns(AdvnoiseWarning, match=r"gradient was zero.*rounding"):
        call(Wrapped(model, quantise), images, labels, eps=0.002)


@pytest.mark.parametrize("attack", [advnoise.BIM, advnoise.PGD])
def test_zero_gradients_are_counted(attack, problem):
    model, images, labels = problem
    with pytest.warns(AdvnoiseWarning):
        report = advnoise.evaluate(
            Wrapped(model, quantise), loader_of(images, labels), attack(eps=0.001)
        )
    assert report.zero_gradients == report.count == 12
    assert "zero for 12 of 12" in str(report)


@pytest.mark.parametrize("before", [quantise, torch.Tensor.detach])
def test_worst_case_goes_on_without_gradients(before, problem):
    model, images, labels = problem
    with pytest.warns(AdvnoiseWarning, match="gradient"):
        result = advnoise.WorstCase(eps=0.1).run(Wrapped(model, before), images, labels)
    assert result.success.all()


@every_entry_point
def test_images_that_are_wrong_from_the_start_raise_no_alarm(call, problem, recwarn):
    model, images, labels = problem
    call(model, images, torch.cat([(labels[:4] + 1) % 10, labels[4:]]), eps=0.002, seed=0)
    assert not [found for found in recwarn if found.category is AdvnoiseWarning]


@over(STRONG, "one_pixel", "square")
@pytest.mark.filterwarnings("ignore:The gradient was masked")
def test_a_straight_through_estimator_is_honoured(call, problem):
    model, images, labels = problem
    plain = damage(call, model, model, images, labels)
    assert plain > 0.33
    rounding = Wrapped(model, StraightThrough.apply).eval()
    assert damage(call, rounding, rounding, images, labels) >= plain - 0.26


def poisoned(value):
    """Makes the gradient of any image with a white corner NaN or infinite."""

    class Poison(torch.autograd.Function):
        @staticmethod
        def forward(ctx, images):
            ctx.marked = images[:, :, :2, :2].mean((1, 2, 3), keepdim=True) > 0.9
            return images.clone()

        @staticmethod
        def backward(ctx, gradient):
            return gradient.masked_fill(ctx.marked, value)

    return Poison.apply


@every_gradient_user
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_nonfinite_gradient_is_counted_and_the_output_is_finite(call, value, problem):
    model, images, _ = problem
    images[0, :, :2, :2] = 1
    with pytest.warns(AdvnoiseWarning) as caught:
        assert call(Wrapped(model, poisoned(value)), images, None, eps=0.01).isfinite().all()
    assert any("NaN or infinite" in str(warning.message) for warning in caught)


@pytest.mark.parametrize("norm", ["linf", "l2", "l1"])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_nonfinite_gradient_spares_the_other_images(norm, value, problem):
    model, images, _ = problem
    images[0, :, :2, :2] = 1
    with pytest.warns(AdvnoiseWarning, match="NaN or infinite for 1 of 12"):
        result = advnoise.bim(Wrapped(model, poisoned(value)), images, eps=0.05, norm=norm)
    assert agreement(result[1:], advnoise.bim(model, images, eps=0.05, norm=norm)[1:]) > 0.99
    assert sizes(result - images, norm).max() <= 0.0501


@pytest.mark.parametrize("attack", [None, advnoise.Square(eps=0.01, steps=3)])
def test_nan_logits_are_never_correct(attack, problem):
    model, images, _ = problem
    labels = torch.zeros(4, dtype=torch.long)  # argmax of a NaN row is 0
    broken = Wrapped(model, after=lambda logits: logits * torch.nan)
    assert advnoise.metrics.topk_error(broken(images[:4]), labels, k=10) == 1
    with pytest.warns(AdvnoiseWarning, match="NaN for 4"):
        report = advnoise.evaluate(broken, [(images[:4], labels)], attack)
    assert report.clean_error[5] == report.error[5] == 1


@every_entry_point
def test_a_randomised_model_is_noticed(call, problem):
    model, images, labels = problem
    with pytest.warns(AdvnoiseWarning) as caught:
        call(Wrapped(model, lambda x: x + 0.01 * torch.randn_like(x)), images, labels)
    assert any("randomised" in str(warning.message) for warning in caught)


def test_evaluate_notices_a_model_with_its_own_generator(problem):
    model, images, labels = problem
    generator = torch.Generator()
    noisy = Wrapped(model, lambda x: x + 0.01 * torch.randn(x.shape, generator=generator))
    with pytest.warns(AdvnoiseWarning, match="randomised"):
        assert advnoise.evaluate(noisy, loader_of(images, labels)).randomised


@pytest.mark.filterwarnings("ignore::advnoise.AdvnoiseWarning")
def test_averaging_draws_recovers_the_gradient(problem):
    model, images, labels = problem
    noisy = Wrapped(model, lambda x: x * (1 + 0.2 * torch.randn_like(x)))
    true = advnoise.fgsm(model, images, labels, eps=0.01)
    one, many = (advnoise.fgsm(noisy, images, labels, eps=0.01, draws=n) for n in (1, 30))
    assert agreement(many, true) > agreement(one, true) + 0.05


@pytest.mark.filterwarnings("ignore::advnoise.AdvnoiseWarning")
def test_lucky_draws_do_not_count_as_success(problem):
    model, images, labels = problem
    # Wrong on one draw in ten, whatever the image.
    flaky = Wrapped(model, after=lambda z: torch.where(torch.rand(len(z), 1) < 0.1, -z, z))
    attack = advnoise.PGD(eps=1e-5, steps=40, seed=0)
    report = advnoise.evaluate(flaky, [(images, labels)] * 4, attack, topk=1)
    assert report.error[1] < 0.3
