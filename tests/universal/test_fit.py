"""Fitting a universal noise."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Subset, TensorDataset

import advnoise
from advnoise.universal import stream
from tests.helpers import Counting, Wrapped, error, linear_problem, loader_of, sizes, small_problem


@pytest.fixture
def data():
    return small_problem(count=200)


@pytest.mark.parametrize(("norm", "eps"), [("linf", 0.05), ("l2", 1.2)])
def test_the_noise_generalises_and_beats_random_noise(norm, eps, data):
    model, images, labels = data
    noise = advnoise.universal_noise(model, loader_of(images[:100]), eps=eps, norm=norm, budget=200)
    assert noise.shape == images.shape[1:] and sizes(noise[None], norm) <= eps * (1 + 1e-6)
    fitted, scrambled = (
        error(model, advnoise.apply_noise(images[100:], one), labels[100:])
        for one in (noise, noise * torch.randn_like(noise).sign())
    )
    assert fitted > 0.5 and fitted > scrambled + 0.3


@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_a_targeted_noise_is_a_linear_models_optimum(norm):
    model, images, labels = linear_problem(count=40)
    noise = advnoise.universal_noise(
        model, loader_of(images, labels), eps=0.02, norm=norm, target=1, budget=300
    )
    slope = model[1].weight.diff(dim=0).flatten()
    best = 0.02 * slope.norm(1 if norm == "linf" else 2)
    assert noise.flatten() @ slope >= (0.999 if norm == "linf" else 0.97) * best


@pytest.mark.parametrize("batch_size", [1, 64])
@pytest.mark.parametrize("sources", [1, 2])
def test_the_budget_counts_image_gradients(batch_size, sources, data):
    models = [Counting(data[0]) for _ in range(sources)]
    fit = advnoise.UniversalNoise(budget=60, starts=2).run(
        models, loader_of(*data[1:], batch_size=batch_size)
    )
    assert fit.gradients == sum(model.with_gradient for model in models) == 60
    assert not any(model.forward_only for model in models)


def test_several_sources_are_all_fooled(data):
    first, images, _ = data
    second = small_problem(seed=1)[0]
    loader = loader_of(images)
    alone, both = (
        advnoise.universal_noise(m, loader, budget=300, seed=0)
        for m in (first, {"a": first, "b": second})
    )
    rate = lambda model, noise: advnoise.evaluate(model, loader, noise).fooling_rate  # noqa: E731
    assert rate(first, both) > 0.6 and rate(second, both) > rate(second, alone)


def test_two_classes_do_not_cancel_out():
    model, images, labels = small_problem(count=200, classes=2)
    noise = advnoise.universal_noise(model, loader_of(images, labels), budget=100)
    assert error(model, advnoise.apply_noise(images, noise), labels) > 0.4


@pytest.mark.parametrize(("patch", "period"), [(1, 24), (2, 24), (14, 28), (16, 32)])
def test_large_images_get_a_tile_of_whole_patches(patch, period):
    model = nn.Sequential(nn.Conv2d(3, 2, patch), nn.Flatten(), nn.LazyLinear(5))
    model[0].stride = patch  # torch accepts a bare number here too
    images = torch.rand(4, 3, 80, 80)
    noise = advnoise.universal_noise(model, [(images, model(images).argmax(1))], budget=8)
    repeats = [p for p in range(1, 41) if torch.equal(noise[:, :-p, :-p], noise[:, p:, p:])]
    assert noise.shape == (3, 80, 80) and repeats == [period]


def test_the_default_eps_follows_the_bounds(problem):
    model, images, _labels = problem
    noise = advnoise.universal_noise(
        Wrapped(model, lambda x: x / 255), [images * 255], bounds=(0, 255), budget=20
    )
    assert noise.abs().max() == pytest.approx(0.05 * 255)
    with pytest.raises(ValueError, match="eps"):
        advnoise.UniversalNoise(norm="l2")


@pytest.mark.parametrize("classes", [2, 100])
def test_a_fit_needs_no_data(classes):
    model, images, labels = small_problem(count=200, classes=classes)
    noise = advnoise.universal_noise(model, shape=(3, 16, 16), budget=200)
    scrambled = error(
        model, advnoise.apply_noise(images, noise * torch.randn_like(noise).sign()), labels
    )
    assert error(model, advnoise.apply_noise(images, noise), labels) > scrambled + 0.25
    with pytest.raises(ValueError, match="shape="):
        advnoise.universal_noise(model)


def test_the_papers_preset_is_adam_on_an_input_layer(problem):
    model, images, labels = problem[0].double(), problem[1].double(), problem[2]
    lower, upper = -0.02 * torch.rand(3, 16, 16).double(), 0.03
    noise = nn.Parameter(torch.zeros_like(images[0]))
    adam = torch.optim.Adam([noise], 0.01, (0.9, 0.999), 1e-8, maximize=True)
    losses = []
    for _ in range(4):
        adam.zero_grad()
        noisy = images + noise
        noisy = torch.where(noisy < 0, 0, torch.where(noisy > 1, 1, noisy))
        losses.append(F.cross_entropy(model(noisy), labels))
        losses[-1].backward()
        adam.step()
        noise.data = noise.data.clamp(min=lower).clamp(max=upper)
    recipe = advnoise.UniversalNoise.paper(
        epochs=4, augment=None, random_start=False, limits=(lower, upper)
    )
    fit = recipe.run(model, loader_of(images, labels), validation_loader=loader_of(images, labels))
    assert torch.allclose(fit.noise, noise, atol=1e-7)
    assert [entry.objective for entry in fit.history] == pytest.approx(
        [loss.item() for loss in losses]
    )
    assert fit.history[-1].error[1] == pytest.approx(
        error(model, (images + noise).clamp(0, 1), labels)
    )


def test_the_best_start_is_kept(data):
    model, images, labels = data
    validation = loader_of(images[50:], labels[50:], batch_size=50)
    fit = advnoise.UniversalNoise.paper(epochs=1, starts=3).run(
        model, loader_of(images[:50]), validation_loader=validation
    )
    errors = [advnoise.evaluate(model, validation, noise).error[1] for noise in fit.noises]
    assert len(set(errors)) > 1 and fit.noise is fit.noises[errors.index(max(errors))]


def test_ctrl_c_keeps_the_noise_so_far(data):
    model, images, labels = data
    passes = iter(range(99))

    def interrupt(logits):
        if next(passes) == 60:
            raise KeyboardInterrupt
        return logits

    with pytest.raises(KeyboardInterrupt) as caught:
        advnoise.universal_noise(
            Wrapped(model, after=interrupt), loader_of(images, labels), budget=200
        )
    assert error(model, advnoise.apply_noise(images, caught.value.noise), labels) > 0.5


def test_deepfool_noise_stops_at_its_fooling_rate(data):
    model, images, _ = data
    fit = advnoise.DeepFoolNoise(eps=0.1, fooling_rate=0.6).run(model, loader_of(images[:40]))
    assert len(fit.history) < 5 and fit.noise.abs().max() <= 0.1 + 1e-8
    assert (
        advnoise.evaluate(model, [images[:40]], fit.noise).fooling_rate
        == fit.history[-1].objective
        >= 0.6
    )


class Stream:
    def __init__(self, batches):
        self.batches = batches

    def __iter__(self):
        return iter(self.batches)


@pytest.mark.parametrize("form", [lambda loader: loader, list, Stream, iter])
@pytest.mark.parametrize("labelled", [True, False])
@pytest.mark.parametrize("per_class", [1, 200])
def test_a_loader_in_class_order_is_sampled_evenly(form, labelled, per_class):
    labels = torch.arange(2000) // per_class
    rows = torch.arange(2000.0)[:, None]
    loader = form(loader_of(*(rows, labels)[: 1 + labelled], batch_size=50))
    reader = SimpleNamespace(points=lambda x: x, predict=lambda x: x[:, 0].long() // per_class)
    drawn = stream.take(stream.examples(loader, 100, reader), 100).images
    assert drawn.histc(4, 0, 2000).min() >= 12


def test_a_shuffled_stream_is_read_no_further_than_needed(problem):
    model, images, labels = problem
    read = 0

    def endless():
        nonlocal read
        while True:
            read += 12
            yield images, labels

    advnoise.universal_noise(model, endless(), budget=120)
    assert read <= 132


def test_a_sampler_keeps_held_out_images_out(data):
    model, images, labels = data
    images[100:] = torch.nan
    dataset = TensorDataset(images, labels)
    for loader in (
        DataLoader(dataset, 8, sampler=range(100)),
        DataLoader(Subset(dataset, range(100)), 8),
    ):
        assert advnoise.universal_noise(model, loader, budget=250, batch_size=25).isfinite().all()


class Decoding(TensorDataset):
    def __init__(self, *tensors, change=lambda image: image):
        super().__init__(*tensors)
        self.change, self.reads = change, 0

    def __getitem__(self, index):
        self.reads += 1
        image, label = super().__getitem__(index)
        return self.change(image), label


def test_a_file_is_decoded_once_while_memory_allows(problem, monkeypatch):
    model, *tensors = problem
    noises, reads = [], []
    for room in (12, 6, 0):
        monkeypatch.setattr(stream, "_CACHE_BYTES", room * 3 * 16 * 16)
        dataset = Decoding(*tensors)
        noises.append(
            advnoise.universal_noise(model, DataLoader(dataset), budget=120, replay=0, seed=0)
        )
        reads.append(dataset.reads - 3)  # three reads show what the items are like
    assert reads == [12, 66, 120] and all(torch.equal(noise, noises[0]) for noise in noises)


def test_a_data_sets_own_augmentation_is_not_frozen(problem):
    dataset = Decoding(*problem[1:], change=lambda x: x.flip(-1) if torch.rand(()) < 0.1 else x)
    advnoise.universal_noise(problem[0], DataLoader(dataset), budget=120, replay=0)
    assert dataset.reads >= 120


def test_a_target_takes_a_larger_tile():
    model, images, labels = small_problem(count=4, side=120)
    noises = (
        advnoise.universal_noise(model, [(images, labels)], budget=4, target=target, seed=0)
        for target in (None, 3)
    )
    periods = [
        next(side for side in range(1, 120) if torch.equal(one[:, side:], one[:, :-side]))
        for one in noises
    ]
    assert periods == [24, 112]


@pytest.mark.parametrize(("settings", "hits"), [({}, 1), ({"soft_relu": None}, 0)])
@pytest.mark.filterwarnings("ignore::advnoise.AdvnoiseWarning")
def test_a_target_is_reached_through_a_unit_that_is_off(settings, hits):
    model = nn.Sequential(nn.Flatten(), nn.Linear(16, 1), nn.ReLU(), nn.Linear(1, 2))
    model[1].weight.data.fill_(1 / 16), model[1].bias.data.fill_(-0.55)
    model[3].weight.data, model[3].bias.data = torch.tensor([[0.0], [100]]), torch.tensor([2.0, 0])
    images = torch.full((8, 1, 4, 4), 0.5)
    noise = advnoise.universal_noise(model, [images], eps=0.1, target=1, budget=40, **settings)
    assert (model(images + noise).argmax(1) == hits).all()


class OneSteepImage(nn.Module):
    """The first pixel raises class 1 a little, but lowers it a lot if the last pixel is bright."""

    def forward(self, images):
        first, last = images.flatten(1)[:, [0, -1]].T
        lead = torch.where(last > 0.5, -10, 1) * (first - 0.5) - 2
        return torch.stack([-lead, lead], 1)


@pytest.mark.parametrize(
    ("settings", "majority_wins"),
    [
        ({"target": 1}, True),
        ({"target": 1, "equalize": False}, False),
        ({}, False),
        ({"equalize": True}, True),
    ],
)
@pytest.mark.parametrize("patch", [False, True])
@pytest.mark.filterwarnings("ignore::advnoise.AdvnoiseWarning")
def test_equalized_images_have_one_vote_each(patch, settings, majority_wins):
    images = torch.full((4, 1, 2, 2), 0.5)
    images[:, 0, 1, 1] = torch.tensor([0.0, 0, 0, 1])
    settings = {"epochs": 1, "batch_size": 4, "loss": "ce", "seed": 0, **settings}
    if patch:
        corner = advnoise.Placement(position=(0, 0))
        recipe = advnoise.UniversalPatch(size=1, placement=corner, **settings)
        change = recipe.fit(OneSteepImage(), [images]).pixels - 0.5
    else:
        change = advnoise.universal_noise(OneSteepImage(), [images], **settings)
    assert change[0, 0, 0].sign() == (1 if majority_wins else -1)


@pytest.mark.parametrize("pooled", [False, True])
def test_only_a_network_that_takes_shifts_gets_a_tile(pooled):
    pooling = [nn.AdaptiveAvgPool2d(1)] * pooled
    model = nn.Sequential(*pooling, nn.Flatten(), nn.Linear(3 if pooled else 3 * 64 * 64, 2))
    images = 0.3 + 0.2 * torch.rand(40, 3, 64, 64) + 0.2 * pooled * torch.rand(40, 3, 1, 1)
    model[-1].bias.data[0] += 30  # so that no image is ever won
    recipe = advnoise.UniversalNoise(budget=120, eps=0.01, loss="ce", seed=0)
    with pytest.warns(advnoise.AdvnoiseWarning, match="little better"):
        noise = recipe.fit(model, [images])
    assert torch.equal(noise[:, 24:], noise[:, :-24]) == pooled
