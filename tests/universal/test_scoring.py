"""What a fit says about itself."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import advnoise
from tests.helpers import Wrapped, error, loader_of, small_problem
from tests.universal.test_fit import Stream


def numbered(count):
    """Images whose first pixel is their number, and a model that notes those it fits on."""
    model, images, labels = small_problem(count=count)
    images[:, 0, 0, 0] = torch.arange(count) / 1000
    fitted = set()

    def note(batch):
        if batch.requires_grad:
            fitted.update((1000 * batch[:, 0, 0, 0]).round().long().tolist())
        return batch

    spared = torch.ones_like(images[0])
    spared[0, 0, 0] = 0
    return Wrapped(model, note), images, labels, fitted, (-spared, spared)


@pytest.mark.parametrize("form", [lambda loader: loader, list, Stream])
@pytest.mark.parametrize("target", [None, 2])
def test_the_score_is_that_of_the_images_that_were_not_fitted(form, target):
    model, images, labels, fitted, limits = numbered(160)
    recipe = advnoise.UniversalNoise(eps=0.03, budget=640, limits=limits, target=target, seed=0)
    fit = recipe.run(model, form(loader_of(images, labels)))
    unseen = sorted(set(range(160)) - fitted)
    predicted = model(advnoise.apply_noise(images[unseen], fit.noise)).argmax(1)
    met = predicted != labels[unseen] if target is None else predicted == target
    assert fit.score.images == len(unseen) == 20
    assert fit.score.success == pytest.approx(met.float().mean().item())
    assert fit.score.random_success < fit.score.success - 0.2


@pytest.mark.parametrize("doubled", [8, 100, 400])
def test_a_few_copies_of_fitted_images_are_left_out_and_many_leave_no_score(doubled):
    model, images, labels, fitted, limits = numbered(400)
    loader = loader_of(*(torch.cat([one, one[:doubled]]) for one in (images, labels)))
    recipe = advnoise.UniversalNoise(eps=0.03, budget=1600, batch_size=16, limits=limits, seed=0)
    fit = recipe.run(model, loader)
    unseen = sorted(set(range(400)) - fitted)
    if doubled > 8:
        assert fit.score is None
    else:
        noisy = advnoise.apply_noise(images[unseen], fit.noise)
        assert fit.score.images == len(unseen) < 50
        assert fit.score.success == pytest.approx(error(model, noisy, labels[unseen]))


def test_images_stay_held_out_under_a_data_sets_own_augmentation():
    model, images, labels, fitted, limits = numbered(160)

    class Noisy(TensorDataset):
        def __getitem__(self, index):
            image, label = super().__getitem__(index)
            return image + 1e-5 * torch.rand(()) * (image < 0.5), label

    loader = DataLoader(Noisy(images, labels), 8)
    fit = advnoise.UniversalNoise(budget=640, limits=limits).run(model, loader)
    assert fit.score.images == 160 - len(fitted) == 20


@pytest.mark.parametrize("form", [lambda loader: loader, list])
@pytest.mark.parametrize(("count", "length"), [(40, {"budget": 400}), (80, {"epochs": 4})])
def test_a_short_loader_and_an_epoch_give_all_images_to_the_fit(form, count, length):
    model, images, labels, fitted, limits = numbered(count)
    fit = advnoise.UniversalNoise(limits=limits, **length).run(
        model, form(loader_of(images, labels))
    )
    assert fit.score is None and len(fitted) == count


@pytest.mark.parametrize("count", [20, 200])
@pytest.mark.parametrize("target", [None, 2])
def test_a_noise_that_does_nothing_gets_a_warning(count, target):
    model, images, labels = small_problem(count=count)
    with pytest.warns(advnoise.AdvnoiseWarning, match="little better than a random"):
        advnoise.universal_noise(
            model, loader_of(images, labels), eps=1e-5, target=target, budget=100
        )


@pytest.mark.filterwarnings("ignore:The fit does little better")
@pytest.mark.parametrize("validated", [True, False])
def test_a_targeted_fit_keeps_the_start_with_most_hits(validated, monkeypatch):
    """The first start causes more errors, and the last more hits."""
    model = nn.Linear(3, 3, bias=False)
    model.weight.data = torch.eye(3)
    images = torch.tensor([0.6, 0.5, 0.5]) + 0.05 * torch.rand(160, 3)
    labels = torch.zeros(160, dtype=torch.long)
    starts = torch.tensor([[0, 0.3, 0], [0, 0, 0], [0, 0, 0.11], [0, 0.3, 0.2]])
    remaining, own = iter(starts), advnoise.UniversalNoise.start
    monkeypatch.setattr(
        advnoise.UniversalNoise,
        "start",
        lambda *given: own(*given)._replace(values=next(remaining)[None], rate=0),
    )
    loader = loader_of(images, labels)
    # The loss is highest for the first start too.
    fit = advnoise.UniversalNoise(
        eps=0.3, target=2, starts=4, budget=400, loss=lambda logits, _: -logits[:, 1]
    ).run(model, loader, validation_loader=loader if validated else None)
    assert torch.equal(fit.noise, starts[2])
    assert error(model, images + fit.noise, labels) < error(model, images + starts[0], labels)
