"""Images, labels, outputs and loaders as users bring them."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import advnoise
from tests.contract.entry_points import (
    ATTACKS,
    EPS,
    IN_PIXELS,
    PATCH,
    WALKERS,
    every_attack,
    every_entry_point,
    over,
    within,
)
from tests.helpers import (
    Wrapped,
    agreement,
    linear_problem,
    loader_of,
    sizes,
    small_problem,
)

MEAN, STD = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])


def normalise(images):
    return (images - MEAN.view(3, 1, 1)) / STD.view(3, 1, 1)


def denormalise(images):
    return images * STD.view(3, 1, 1) + MEAN.view(3, 1, 1)


@every_entry_point
@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (normalise, r"span \[-.*normalization=\(mean, std\)"),
        (lambda x: x * 255, r"span \[.*bounds=\(0, 255\)"),
        (lambda x: (x * 255).byte(), r"float\(\) / 255"),
        (lambda x: x.index_fill(0, torch.tensor(1), torch.nan), "NaN"),
        (lambda x: x.numpy(), "torch.from_numpy"),
    ],
    ids=["normalised", "0..255", "uint8", "NaN", "NumPy"],
)
def test_bad_images_get_an_error_with_the_fix(call, spoil, message, problem):
    model, images, labels = problem
    with pytest.raises((ValueError, TypeError), match=message):
        call(model, spoil(images), labels)


@every_entry_point
def test_rounding_error_passes(call, problem):
    model, images, _ = problem
    images[0, 0, 0, :2] = torch.tensor([-3e-8, 1 + 1e-7])
    assert call(model, images, None).isfinite().all()


@every_entry_point
def test_declared_normalisation_gives_the_same_attack(call, problem):
    model, images, labels = problem
    expected = call(model, images, labels, seed=0)
    result = call(
        Wrapped(model, denormalise), normalise(images), labels, seed=0, normalization=(MEAN, STD)
    )
    assert agreement(denormalise(result) if result.ndim == 4 else result, expected, 1e-3) > 0.95


@every_entry_point
def test_declared_bounds_give_the_same_attack(call, problem):
    model, images, labels = problem
    expected = call(model, images, labels, seed=0)
    result = call(
        Wrapped(model, lambda x: x / 255),
        images * 255,
        labels,
        seed=0,
        bounds=(0, 255),
        eps=EPS * 255,
    )
    assert agreement(result / 255 if result.ndim >= 3 else result, expected, 1e-3) > 0.95


@over(ATTACKS | WALKERS, "lbfgs", "cgba", "carlini_wagner", *IN_PIXELS)
@pytest.mark.parametrize(
    ("eps", "message"), [(8, "8/255"), (-0.1, "zero or more"), (np.nan, "zero or more")]
)
def test_a_bad_eps_is_refused(call, eps, message, problem):
    with pytest.raises(ValueError, match=message):
        call(*problem, eps=eps)


@every_attack
def test_zero_eps_gives_the_input_bit_for_bit(call, problem):
    model, images, labels = problem
    images[0, 0, 0, 0] = -3e-8
    assert torch.equal(call(model, images, labels, eps=0), images)
    normalised = normalise(images)
    assert torch.equal(
        call(model, normalised, labels, eps=0, normalization=(MEAN, STD)), normalised
    )


@every_attack
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_the_dtype_is_kept_and_the_bound_holds_in_it(call, dtype, problem):
    model, images, labels = problem
    images = images.to(dtype)
    result = call(model.to(dtype), images, labels, eps=0.03)
    assert result.dtype == dtype
    assert within(call, result.double() - images.double(), 0.03)


@over(WALKERS | PATCH)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_loaders_may_have_any_float_dtype(call, dtype, problem):
    model, images, labels = problem
    assert call(model.to(dtype), images.to(dtype), labels).any()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_applied_noise_keeps_its_bound_in_half_precision(dtype, problem):
    images = problem[1].to(dtype)
    result = advnoise.apply_noise(images, 0.03 * torch.randn(3, 16, 16).sign())
    assert result.dtype == dtype and 0.02 < sizes(result.double() - images.double()).max() <= 0.03


@every_entry_point
@pytest.mark.parametrize(
    "after",
    [
        lambda z: (z, None),
        lambda z: {"aux": z[:, :2], "logits": z},
        lambda z: SimpleNamespace(logits=z),
    ],
    ids=["tuple", "dict", "attribute"],
)
def test_logits_are_found_in_any_output(call, after, problem):
    model, images, labels = problem
    assert torch.equal(
        call(Wrapped(model, after=after), images, labels, seed=0), call(*problem, seed=0)
    )


@every_entry_point
@pytest.mark.parametrize(
    "after", [lambda z: z, torch.squeeze, torch.sigmoid], ids=["(N, 1)", "(N,)", "sigmoid"]
)
def test_one_output_is_a_binary_classifier(call, after):
    model, images, labels = small_problem(classes=2)
    two = Wrapped(model, after=lambda z: z - z[:, :1])
    one = Wrapped(model, after=lambda z: after(z[:, 1:] - z[:, :1]))
    assert (
        agreement(call(one, images, labels, seed=0), call(two, images, labels, seed=0), 1e-3) > 0.95
    )


@every_entry_point
@pytest.mark.parametrize(
    "convert",
    [
        torch.Tensor.int,
        torch.Tensor.byte,
        torch.Tensor.tolist,
        torch.Tensor.numpy,
        lambda y: y[:, None],
        lambda y: F.one_hot(y, 10).float(),
    ],
    ids=["int32", "uint8", "list", "NumPy", "column", "one-hot"],
)
def test_labels_come_in_any_form(call, convert, problem):
    model, images, labels = problem
    assert torch.equal(call(model, images, convert(labels), seed=0), call(*problem, seed=0))


@over(ATTACKS | WALKERS | PATCH, "DeepFoolNoise")
@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda y: torch.full_like(y, 10), "10, out of range"),
        (lambda y: y - 100, "negative"),
        (lambda y: y[:-1], "12 images"),
        (lambda y: y + 0.5, "whole"),
    ],
    ids=["large", "negative", "short", "fractions"],
)
def test_bad_labels_are_named(call, spoil, message, problem):
    model, images, labels = problem
    with pytest.raises(ValueError, match=message):
        call(model, images, spoil(labels))


@over(
    ATTACKS | WALKERS | PATCH,
    "targeted_bim",
    "apgd-t",
    "fab-t",
    "auto_attack",
    "DeepFoolNoise",
    "rays",
)
def test_a_target_out_of_range_is_named(call, problem):
    with pytest.raises(ValueError, match="target holds 10, out of range"):
        call(*problem, target=10)


@over(ATTACKS, "targeted_bim", "apgd-t", "fab-t", "auto_attack", "rays")
def test_one_int_is_the_target_for_all(call, problem):
    assert torch.equal(call(*problem, target=3, seed=0), call(*problem, target=[3] * 12, seed=0))


@every_attack
def test_an_empty_batch_gives_an_empty_batch(call, problem):
    model, images, labels = problem
    assert call(model, images[:0], labels[:0]).shape == (0, 3, 16, 16)


@over(ATTACKS | WALKERS, "one_pixel")
@pytest.mark.parametrize(
    "shape", [(20,), (2, 9), (1, 7, 12), (3, 2, 6, 6)], ids=["rows", "signals", "grey", "video"]
)
def test_inputs_may_have_any_shape(call, shape):
    model, images, labels = linear_problem(classes=4, shape=shape)
    result = call(model, images, labels)
    assert (result != images).any() if result.shape == images.shape else result.any()


@every_entry_point
def test_an_image_without_a_batch_axis_is_told_to_add_it(call, problem):
    model, images, _ = problem
    with pytest.raises(ValueError, match=r"batch axis|N, C, H, W"):
        call(model, images[0], None)
    with pytest.raises(ValueError, match="batch axis"):
        call(nn.Linear(4, 2), torch.rand(4), None)


def test_too_few_classes_refuse_a_chosen_k_and_drop_a_default_one():
    model, images, labels = small_problem(classes=3)
    loader, attack = loader_of(images, labels), advnoise.FGSM(eps=EPS)
    assert list(advnoise.evaluate(model, loader, attack).error) == [1]
    assert list(advnoise.transfer.matrix({"net": model}, loader, attack).error) == [1]
    for refused in (
        lambda: advnoise.evaluate(model, loader, topk=(1, 5)),
        lambda: advnoise.transfer.matrix({"net": model}, loader, attack, topk=5),
        lambda: advnoise.metrics.topk_error(model(images), labels, k=5),
        lambda: advnoise.bim(model, images, labels, eps=EPS, k=5),
    ):
        with pytest.raises(ValueError, match="k=5"):
            refused()


LOADERS = {
    "pairs": lambda x, y: loader_of(x, y),
    "triples": lambda x, y: loader_of(x, y, y),
    "dicts": lambda x, y: DataLoader(
        [{"image": a, "label": b, "id": "z"} for a, b in zip(x, y, strict=True)], 5
    ),
    "bare": lambda x, y: DataLoader(x, 5),
    "single": lambda x, y: loader_of(x),
    "generator": lambda x, y: (batch for batch in loader_of(x, y)),
    "with an empty batch": lambda x, y: [(x[:0], y[:0]), (x, y)],
}


@pytest.mark.parametrize("build", LOADERS.values(), ids=LOADERS)
def test_loaders_come_in_any_form(build, problem):
    model, images, labels = problem
    attack = advnoise.BIM(eps=0.01)
    expected = advnoise.evaluate(model, [(images, labels)], attack).error
    assert advnoise.evaluate(model, build(images, labels), attack).error == expected
    table = advnoise.transfer.matrix({"net": model}, build(images, labels), attack)
    assert table.error[1][0, 0] == expected[1]
    assert advnoise.universal_noise(model, build(images, labels), budget=12).abs().max() > 0.04


WALKS = [
    lambda model, loader: advnoise.evaluate(model, loader),
    lambda model, loader: advnoise.universal_noise(model, loader),
    lambda model, loader: advnoise.UniversalNoise.paper().fit(model, loader),
    lambda model, loader: advnoise.DeepFoolNoise().fit(model, loader),
    lambda model, loader: advnoise.transfer.matrix({"net": model}, loader, advnoise.FGSM(eps=EPS)),
]


@pytest.mark.parametrize("walk", WALKS)
def test_an_empty_loader_is_an_error(walk, problem):
    model, images, _ = problem
    for loader in ([], iter(()), loader_of(images[:0])):
        with pytest.raises(ValueError, match=r"no images|a length"):
            walk(model, loader)


@pytest.mark.parametrize("walk", WALKS)
def test_what_is_no_loader_is_told_so(walk, problem):
    model, images, labels = problem
    for mistake in (images, TensorDataset(images, labels), (images, labels)):
        with pytest.raises(TypeError, match="DataLoader"):
            walk(model, mistake)


def test_a_generator_that_runs_out_states_the_shortfall(problem):
    model, images, labels = problem
    with pytest.warns(advnoise.AdvnoiseWarning, match="ran out after 12 of the 100"):
        noise = advnoise.universal_noise(model, iter(loader_of(images, labels)), budget=100)
    assert noise.abs().max() > 0.04


@pytest.mark.parametrize("model", ["resnet18", torch.nn.Linear, {}])
def test_a_model_must_be_a_module_or_a_function(model, problem):
    with pytest.raises(TypeError, match=r"nn.Module or a function"):
        advnoise.fgsm(model, problem[1], eps=EPS)
