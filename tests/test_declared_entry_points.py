"""A normalisation that the model declares stands for ``normalization=`` at every entry point."""

import copy

import pytest
import torch
from PIL import Image

import advnoise
from advnoise import training
from advnoise.models import Preprocessed, declare_normalization

STATED = (0.4, 0.5, 0.6), (0.2, 0.25, 0.3)
EPS = 0.01


def pgd(**settings):
    return advnoise.PGD(eps=EPS, steps=2, seed=0, **settings)


def cascade(**settings):
    return advnoise.Cascade(advnoise.FGSM(eps=EPS, **settings), pgd(**settings))


def recipe(**settings):
    return advnoise.UniversalNoise(eps=EPS, budget=24, seed=0, **settings)


def rates(result):
    return torch.tensor([record["rate"] for record in result.records()])


def matrix(model, batch, attack, **settings):
    networks = {"a": model, "b": model}
    return rates(advnoise.transfer.matrix(networks, [batch], attack, seed=0, **settings))


def noise():
    return 0.05 * torch.randn(3, 16, 16, generator=torch.Generator().manual_seed(0)).sign()


CALLS = {
    "call": lambda m, b, **s: pgd(**s)(m, *b),
    "run": lambda m, b, **s: pgd(**s).run(m, *b).distance,
    "cascade": lambda m, b, **s: cascade(**s)(m, *b),
    "clean": lambda m, b, **s: rates(advnoise.evaluate(m, [b], **s)),
    "noise": lambda m, b, **s: rates(advnoise.evaluate(m, [b], noise(), **s)),
    "evaluate": lambda m, b, **s: rates(advnoise.evaluate(m, [b], pgd(), **s)),
    "evaluate, in the attack": lambda m, b, **s: rates(advnoise.evaluate(m, [b], pgd(**s))),
    "universal": lambda m, b, **s: recipe(**s).fit([m, m], [b]),
    "matrix": lambda m, b, **s: matrix(m, b, pgd(), **s),
    "matrix, in the attack": lambda m, b, **s: matrix(m, b, pgd(**s)),
    "matrix of a noise": lambda m, b, **s: matrix(m, b, noise(), **s),
    "matrix of a fit": lambda m, b, **s: matrix(m, b, recipe(**s), fit_loader=[b]),
    "adversarial_loss": lambda m, b, **s: training.adversarial_loss(m, *b, pgd(**s)),
    "trades_loss": lambda m, b, **s: training.trades_loss(m, *b, eps=EPS, steps=2, seed=0, **s),
}


@pytest.fixture
def normalised(problem):
    model, images, _ = problem
    mean, std = (torch.tensor(part).view(3, 1, 1) for part in STATED)
    images = (images - mean) / std
    marked = declare_normalization(copy.deepcopy(model), *STATED)
    return model, marked, (images, model(images).argmax(1))


@pytest.mark.parametrize("name", CALLS)
def test_a_declaration_is_as_good_as_the_setting_and_refuses_another(name, normalised):
    call, (model, marked, batch) = CALLS[name], normalised
    expected = call(model, batch, normalization=STATED)
    assert torch.equal(call(marked, batch), expected)
    assert torch.equal(call(marked, batch, normalization=STATED), expected)
    with pytest.raises(ValueError, match="declared to take"):
        call(marked, batch, normalization=(0.5, 0.1))


def test_a_function_may_be_declared(normalised):
    model, _, batch = normalised
    function = declare_normalization(lambda images: model(images), *STATED)
    assert advnoise.evaluate(function, [batch]).clean_error[1] == 0


def test_networks_that_share_images_must_agree(normalised):
    model, marked, batch = normalised
    with pytest.raises(ValueError, match="the same normalisation"):
        advnoise.transfer.matrix({"a": marked, "b": model}, [batch], pgd())
    with pytest.raises(ValueError, match="the same normalisation"):
        recipe().fit([marked, model], [batch])


def test_files_are_not_taken_for_normalised_images(normalised, tmp_path):
    _, marked, _ = normalised
    Image.new("RGB", (16, 16), "teal").save(file := tmp_path / "a.png")
    with pytest.raises(ValueError, match="Preprocessed"):
        advnoise.data.ImageFolder(file, marked)
    with pytest.raises(ValueError, match="Preprocessed"):
        advnoise.attack_folder(marked, advnoise.data.ImageFolder(file), pgd(), tmp_path / "out")
    assert len(advnoise.data.ImageFolder(file, Preprocessed(marked))) == 1
