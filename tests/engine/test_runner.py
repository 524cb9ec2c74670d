"""Decided images cost nothing, and losses see only what is real."""

from dataclasses import dataclass

import pytest
import torch

import advnoise
from advnoise.backends import fusion
from tests.helpers import Counting, Wrapped, agreement, loader_of, small_problem
from tests.routes import force_fusing


@dataclass(frozen=True, kw_only=True)
class Heedless(advnoise.Attack):
    """A user's attack that never asks whether it is done."""

    def perturb(self, search):
        points = search.threat.sample()
        for _ in range(3):
            search.logits(points), search.gradient(points, lambda logits: logits[:, 0])
        return points


ATTACKS = [
    advnoise.PGD(eps=1e-4),
    advnoise.BIM(eps=1e-4, input_transform=advnoise.DiverseInputs(0)),
    advnoise.APGD(eps=1e-4, steps=5, rivals=2),
    advnoise.Square(eps=1e-4, steps=5),
    advnoise.OnePixel(eps=1e-4, steps=1, population=4),
    advnoise.FMN(eps=1e-4, steps=5),
    advnoise.DeepFool(eps=1e-4),
    advnoise.LBFGS(eps=1e-4, steps=2, rounds=1),
    advnoise.WorstCase(eps=1e-4, effort=0.01),
    Heedless(eps=1e-4),
]


@pytest.mark.filterwarnings("ignore:Clean top-1")
@pytest.mark.parametrize("attack", ATTACKS, ids=lambda attack: attack.name)
@pytest.mark.parametrize("wrong", [4, 9])
def test_an_image_that_is_wrong_from_the_start_costs_no_pass(attack, wrong, problem):
    network, images, labels = problem
    decided = slice(wrong)
    labels[decided] = (labels[decided] + 1) % 10
    visits = torch.zeros(12, dtype=torch.long)

    def count(batch):
        nearest = torch.cdist(batch.detach().flatten(1), images.flatten(1)).argmin(1)
        visits.add_(nearest.bincount(minlength=12))
        return batch

    advnoise.evaluate(Wrapped(network, count), [(images, labels)], attack, topk=1)
    # One clean pass, and one to examine the model, which also repeats the last two images.
    assert (visits[decided] <= 2).all() and (visits[wrong:] > 2).all()


def test_nothing_runs_once_all_are_decided(problem):
    model = Counting(problem[0])
    advnoise.evaluate(model, [problem[1:]], advnoise.BIM(eps=0.5, steps=50, step_size=0.2), topk=1)
    assert model.with_gradient <= 4 * 12


def test_a_loss_sees_the_real_logits_of_the_whole_batch(problem, monkeypatch):
    model, images, labels = problem

    def crowding(logits, _):
        return (logits - logits.mean(0)).softmax(0).square().sum()

    leaf = images.clone().requires_grad_()
    (gradient,) = torch.autograd.grad(crowding(model(leaf), labels), leaf)
    force_fusing(monkeypatch)
    monkeypatch.setattr(fusion.Fusion, "chunk_size", lambda *_: 4)
    result = advnoise.fgsm(model, images, labels, eps=0.02, loss=crowding)
    assert agreement(result, (images + 0.02 * gradient.sign()).clamp(0, 1)) > 0.999


def test_a_loss_sees_no_made_up_row_when_images_are_decided(problem):
    spreads = []

    def scale_free(logits, classes):
        spreads.append(logits.detach().std(1))
        return -logits.gather(1, classes[:, None])[:, 0] / spreads[-1]

    result = advnoise.APGD(eps=0.01, steps=10, loss=scale_free).run(*problem)
    assert 0 < result.success.sum() < 12
    assert all(len(spread) == 12 and spread.min() > 0 for spread in spreads)


def test_evaluate_pools_the_batches_of_its_loader():
    network, images, labels = small_problem(count=40)
    passes = []
    model = Wrapped(network, lambda x: passes.append(x.requires_grad) or x)
    counts = []
    for size in (1, 40):
        passes.clear()
        advnoise.evaluate(
            model, loader_of(images, labels, batch_size=size), advnoise.BIM(eps=0.004)
        )
        counts.append(sum(passes))
    assert counts[0] == counts[1] <= 20


def test_a_pool_survives_a_loader_that_reuses_its_buffers(problem):
    model, images, labels = problem

    def reusing():
        buffers = images[:3].clone(), labels[:3].clone()
        for batch in zip(images.split(3), labels.split(3), strict=True):
            yield tuple(map(torch.Tensor.copy_, buffers, batch))

    attack = advnoise.BIM(eps=0.01)
    assert advnoise.evaluate(model, reusing(), attack) == advnoise.evaluate(
        model, [problem[1:]], attack
    )


def test_a_model_with_a_largest_batch_gets_no_pool():
    network, images, labels = small_problem(count=40)
    limited = Wrapped(network, lambda x: x + torch.zeros(8, 1, 1, 1)[: len(x)])
    loader, attack = loader_of(images, labels, batch_size=8), advnoise.BIM(eps=0.004)
    assert advnoise.evaluate(limited, loader, attack) == advnoise.evaluate(network, loader, attack)


def test_a_loader_that_changes_the_model_is_not_read_ahead_in_silence(problem):
    network, images, labels = problem
    model = Wrapped(network)

    def tasks():
        for shift in (0, 1):
            model.after = lambda logits, shift=shift: logits.roll(shift, 1)
            yield images, (labels + shift) % 10

    with pytest.raises(ValueError, match="changes the model"):
        advnoise.evaluate(model, tasks())
    with advnoise.speed(fuse=False):
        assert advnoise.evaluate(model, tasks()).clean_error[1] == 0


def test_a_function_attacks_every_image_that_is_still_in_the_top_five():
    model, images, labels = small_problem(count=40)
    labels[:20] = model(images[:20]).topk(2).indices[:, 1]

    def attack(*batch):
        return advnoise.bim(*batch, eps=0.03)

    expected = advnoise.metrics.topk_error(model(attack(model, images, labels)), labels, 5)
    assert advnoise.evaluate(model, [(images, labels)], attack).error[5] == expected > 0.3


def test_a_run_keeps_no_success_that_the_tracker_would_refuse():
    """The clean logits are by far the largest, so they set the margin that a success needs."""

    def model(rows):
        lead = (rows - 0.6) / 100
        return torch.cat([0 * lead, lead], 1) - 1000 * (rows == 0.5) * torch.tensor([0, 0.05])

    result = advnoise.RayS(budget=200).run(model, torch.full((1, 1), 0.5), [0])
    assert result.success.all() and 0.2 <= result.distance < 0.25
