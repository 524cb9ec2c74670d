"""Awkward models get the right figure, or a refusal that names them."""

import copy
import itertools
import random
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import advnoise
from advnoise import AdvnoiseWarning, training
from tests.contract.entry_points import (
    ATTACKS,
    EPS,
    IN_PIXELS,
    PATCH,
    WALKERS,
    every_entry_point,
    over,
)
from tests.contract.objects import over_objects
from tests.helpers import Wrapped, agreement, linear_problem, loader_of, small_problem

FILLS = pytest.mark.parametrize("fill", [-torch.inf, -1e9, -1e4])


def masked_and_sliced(live, fill):
    network, images, _ = small_problem()
    gone = torch.arange(10) >= live
    sliced = Wrapped(network, after=lambda z: z[:, :live])
    masked = Wrapped(network, after=lambda z: z.masked_fill(gone, fill))
    return masked, sliced, images, sliced(images).argmax(1)


@every_entry_point
@FILLS
@pytest.mark.parametrize("live", [2, 6])
def test_masked_classes_are_as_if_sliced_away(call, fill, live):
    masked, sliced, *batch = masked_and_sliced(live, fill)
    assert agreement(call(masked, *batch, seed=0), call(sliced, *batch, seed=0), 1e-4) > 0.99


@FILLS
@pytest.mark.parametrize(
    "loss",
    [
        lambda *batch: training.trades_loss(*batch, eps=EPS, seed=0),
        lambda model, x, y: training.adversarial_loss(
            model, x, y, advnoise.BIM(eps=EPS, loss="mse")
        ),
        lambda model, x, y: training.adversarial_loss(
            model, x, y, advnoise.BIM(eps=EPS, loss="dlr")
        ),
    ],
    ids=["trades", "mse", "dlr"],
)
def test_masked_classes_leave_training_losses_as_they_are(loss, fill):
    masked, sliced, *batch = masked_and_sliced(2, fill)
    assert loss(masked, *batch).item() == pytest.approx(loss(sliced, *batch).item(), rel=1e-3)


@FILLS
def test_masked_classes_do_not_count_in_a_report(fill):
    masked, sliced, *batch = masked_and_sliced(5, fill)
    attack = advnoise.PGD(eps=EPS, seed=0, target="least_likely")
    first, second = (advnoise.evaluate(model, [batch], attack) for model in (masked, sliced))
    assert first == second and list(first.error) == [1]


@every_entry_point
def test_masked_classes_are_found_behind_a_log_softmax(call):
    """It moves the mask's value, which a fit's first pass of one image does not show."""
    *models, images, labels = masked_and_sliced(6, -1e4)
    results = (
        call(Wrapped(model, after=lambda z: z.log_softmax(1)), images, labels, seed=0)
        for model in models
    )
    assert agreement(*results, 1e-3) > 0.95


@every_entry_point
@FILLS
def test_masked_classes_do_not_hide_that_a_model_is_randomised(call, fill):
    masked, _, *batch = masked_and_sliced(6, fill)
    masked.before = lambda x: x + 0.002 * torch.randn_like(x)
    with pytest.warns(AdvnoiseWarning) as caught:
        call(masked, *batch)
    assert any("randomised" in str(warning.message) for warning in caught)


@FILLS
def test_masked_classes_do_not_spoil_a_loss_of_the_users(fill):
    def loss(logits, classes):
        return -(logits.log_softmax(1) * F.one_hot(classes, logits.shape[1])).sum(1)

    masked, sliced, *batch = masked_and_sliced(6, fill)
    attack = advnoise.APGD(eps=0.005, steps=10, loss=loss, seed=0)
    assert agreement(attack(masked, *batch), attack(sliced, *batch)) > 0.99


@FILLS
def test_masked_classes_are_no_rivals(fill):
    *models, images, labels = masked_and_sliced(3, fill)
    passes = [], []
    for model, seen in zip(models, passes, strict=True):
        model.before = lambda x, seen=seen: seen.extend([len(x)] * x.requires_grad) or x
        with advnoise.speed(fuse=False):
            advnoise.apgd(model, images, labels, eps=1e-4, steps=3, rivals=9)
    assert passes[0] == passes[1] != []


GONE = torch.arange(10) >= 4
DISGUISES = {
    "tempered": (lambda z: z.masked_fill(GONE, -1e4) / 3, lambda z: z / 3),
    "confident": (lambda z: (300 * z).masked_fill(GONE, -1e4), lambda z: 300 * z),
    "added": (lambda z: z - 1e4 * GONE, lambda z: z),
    "softmax": (lambda z: (8 * z).masked_fill(GONE, -torch.inf).softmax(1), lambda z: 8 * z),
}


@pytest.mark.parametrize(("masked", "sliced"), DISGUISES.values(), ids=DISGUISES)
def test_a_mask_is_found_at_any_scale(masked, sliced):
    network, images, _ = small_problem()
    model, attack = Wrapped(network, after=masked), advnoise.BIM(eps=0.1, target="least_likely")
    expected = advnoise.evaluate(
        Wrapped(network, after=lambda z: sliced(z)[:, :4]), [images], attack
    )
    report = advnoise.evaluate(model, [images], attack)
    assert list(report.error) == [1] and report.target_rate == expected.target_rate > 0.5
    for settings, message in (({"k": 4}, "4 unmasked"), ({"target": 7}, "masks")):
        with pytest.raises(ValueError, match=message):
            advnoise.bim(model, images, [0] * 12, eps=0.1, **settings)


@every_entry_point
def test_a_sigmoid_for_each_class_gives_the_attack_of_its_logits(call, problem):
    model, *batch = problem
    result = call(Wrapped(model, after=torch.sigmoid), *batch, seed=0)
    assert agreement(result, call(*problem, seed=0), 1e-3) > 0.95


@every_entry_point
def test_a_float64_model_takes_float32_images(call, problem):
    model, *batch = problem
    expected = call(model, *batch, seed=0)
    assert agreement(call(model.double(), *batch, seed=0), expected, 1e-3) > 0.95


def test_a_validation_loss_reads_one_column_without_autograd():
    network, *batch = small_problem(classes=2)
    loss = partial(training.adversarial_loss, attack=advnoise.BIM(eps=EPS))
    with torch.no_grad():
        found = loss(Wrapped(network, after=lambda z: odds(z).sigmoid()), *batch)
        assert found.item() == pytest.approx(loss(network, *batch).item(), rel=1e-3)


def odds(z):
    return z[:, 1:] - z[:, :1]


@every_entry_point
@pytest.mark.parametrize(
    "after",
    [lambda z: z.softmax(1)[:, 1], lambda z: odds(z).sigmoid().clamp(1e-7, 1 - 1e-7)],
    ids=["softmax column", "clamped sigmoid"],
)
def test_one_column_of_probabilities_is_read_as_such(call, after):
    model, *batch = small_problem(classes=2)
    expected = call(Wrapped(model, after=odds), *batch, seed=0)
    assert agreement(call(Wrapped(model, after=after), *batch, seed=0), expected, 1e-3) > 0.95


@every_entry_point
@pytest.mark.parametrize(
    "after",
    [
        lambda z: 1 / (1 + (-odds(z)).exp()),
        lambda z: odds(z).expand(-1, 2).sigmoid() @ torch.full((2, 1), 0.5),
        lambda z: (0.5 + odds(z) / 30).clamp(0, 1),
    ],
    ids=["by hand", "mixture", "clamped"],
)
def test_an_ambiguous_column_is_refused(call, after):
    model, *batch = small_problem(classes=2)
    with pytest.raises(ValueError, match=r"logit or a probability.*torch.cat"):
        call(Wrapped(model, after=after), *batch)


@every_entry_point
@pytest.mark.parametrize(
    "after",
    [
        lambda z: F.logsigmoid(odds(z)),
        lambda z: z.log_softmax(1)[:, 1],
        lambda z: -F.softplus(-odds(z)),
    ],
    ids=["log-sigmoid", "log-softmax column", "by hand"],
)
def test_one_column_of_log_probabilities_is_refused(call, after):
    model, *batch = small_problem(classes=2)
    with pytest.raises(ValueError, match=r"log of a probability.*torch.cat"):
        call(Wrapped(model, after=after), *batch)


def test_the_advice_for_one_column_of_log_probabilities_works():
    network, *batch = small_problem(classes=2)
    column = Wrapped(network, after=lambda z: F.logsigmoid(odds(z)))
    stated = Wrapped(column, after=lambda v: torch.cat([1 - v.exp(), v.exp()], 1))
    first, second = (
        advnoise.evaluate(m, [batch], advnoise.BIM(eps=0.01)) for m in (stated, network)
    )
    assert first == second and 0 < first.error[1] < 1


@every_entry_point
@pytest.mark.parametrize("shift", [0.2, -0.2], ids=["within [0, 1]", "negative"])
def test_one_column_that_only_looks_bounded_is_a_logit(call, shift):
    model, images, _ = linear_problem()
    plain = Wrapped(model, after=lambda z: odds(z) + shift)
    assert ((plain(images) - shift).abs() < 0.1).all()
    hidden = Wrapped(plain, after=lambda z: F.leaky_relu(z, 1))  # its record tells nothing
    results = (call(one, images, None, eps=0.1, seed=0) for one in (hidden, plain))
    assert agreement(*results, 1e-4) > 0.99


def test_an_ensemble_of_probabilities_is_its_member():
    network, images, labels = small_problem(classes=2)
    member = Wrapped(network, after=lambda z: odds(z).sigmoid())
    reports = [
        advnoise.evaluate(model, loader_of(images, labels), advnoise.BIM(eps=0.01))
        for model in (network, advnoise.models.Ensemble(member, member))
    ]
    assert reports[0] == reports[1] and reports[0].clean_error[1] == 0


class OwnCoin(Wrapped):
    def __init__(self, network):
        super().__init__(network, lambda x: x.flip(-1) if self.coin.random() < 0.2 else x)
        self.coin = np.random.default_rng(0)


COIN = np.random.default_rng(0)
COINS = {
    "torch": lambda net: Wrapped(net, lambda x: x.flip(-1) if torch.rand(()) < 0.2 else x),
    "Python": lambda net: Wrapped(net, lambda x: x.flip(-1) if random.random() < 0.2 else x),
    "its own": OwnCoin,
    "a global": lambda net: Wrapped(net, lambda x: x.flip(-1) if COIN.random() < 0.2 else x),
}


@every_entry_point
@pytest.mark.parametrize("coin", COINS.values(), ids=COINS)
def test_one_coin_flip_a_call_is_noticed(call, coin, problem):
    random.seed(0)
    with pytest.warns(AdvnoiseWarning) as caught:
        call(coin(problem[0]), *problem[1:])
    assert any("randomised" in str(warning.message) for warning in caught)


@over_objects()
def test_a_coin_that_shows_only_in_the_output_is_noticed(attack, problem):
    flips = itertools.cycle([False] * 9 + [True])
    model = Wrapped(problem[0], lambda x: x.flip(-1) if next(flips) else x)
    with pytest.warns(AdvnoiseWarning):
        assert advnoise.evaluate(model, [problem[1:]], attack, topk=1).randomised


@over_objects(lambda attack: attack.target is None)
@pytest.mark.filterwarnings("ignore::advnoise.AdvnoiseWarning")
def test_a_lucky_draw_is_no_success(attack):
    network, images, _ = linear_problem(count=100)
    labels, lead = torch.zeros(100, dtype=torch.long), torch.tensor([100, 0])
    # Out of any attack's reach, but wrong on one draw in five.
    flaky = Wrapped(network, after=lambda z: z + lead * (torch.rand(len(z), 1) - 0.2).sign())
    assert attack.run(flaky, images, labels).success.sum() < 33
    report = advnoise.evaluate(flaky, [(images, labels)], attack)
    assert report.error[1].hits < 33 and all(count > 67 for _, count in report.survivors)


def mixing_problem(kind):
    network, images, _ = small_problem()
    side = 0.3 * torch.randn(12, 1, 1, 1)
    before = {
        "statistics": lambda x: x - x.mean(0) + 0.5,
        "place": lambda x: x + side[: len(x)],
        "few places": lambda x: x + (side * (torch.arange(12) == 5).view(-1, 1, 1, 1))[: len(x)],
        "one size": lambda x: x + side,
    }
    model = Wrapped(network, before[kind])
    return model, images, model(images).argmax(1)


MIXING = pytest.mark.parametrize("kind", ["statistics", "place", "one size"])


@over(ATTACKS | WALKERS, "universal_noise", "DeepFoolNoise")
@MIXING
@pytest.mark.filterwarnings("ignore:The gradient was masked")
def test_a_batch_whose_rows_mix_stays_whole(call, kind):
    model, images, labels = mixing_problem(kind)
    before, counts = model.before, []
    model.before = lambda x: counts.append(len(x)) or before(x)
    call(model, images, labels, eps=0.01)
    assert len({*counts} - {12}) <= 2 and counts[-1] == 12  # the examination tries two sizes


@pytest.mark.parametrize("kind", ["statistics", "place", "few places", "one size"])
@pytest.mark.parametrize(
    "attack",
    [
        advnoise.APGD(eps=0.01, steps=10),
        advnoise.DeepFool(),
        advnoise.Restarts(advnoise.PGD(eps=0.01), 2),
    ],
    ids=lambda attack: attack.name,
)
def test_success_is_that_of_the_whole_batch(attack, kind):
    model, images, labels = mixing_problem(kind)
    result = attack.run(model, images, labels)
    assert result.success.any()
    assert torch.equal(result.success, model(result.images).argmax(1) != labels)


@MIXING
def test_a_fit_of_one_image_at_a_time_refuses_a_model_that_mixes_rows(kind):
    model, *batch = mixing_problem(kind)
    with pytest.raises(ValueError, match=r"mixes its rows.*UniversalNoise"):
        advnoise.DeepFoolNoise().fit(model, [batch])


@over(ATTACKS | WALKERS, "universal_noise", "DeepFoolNoise")
def test_a_model_that_mixes_rows_is_not_split_to_fit_into_memory(call):
    model, *batch = mixing_problem("statistics")
    centre = model.before

    def small_memory(images):
        if len(images) > 8:
            raise torch.OutOfMemoryError
        return centre(images)

    model.before = small_memory
    with pytest.raises(torch.OutOfMemoryError):
        call(model, *batch)


def test_batches_of_a_model_that_mixes_rows_are_not_pooled():
    model, images, _ = mixing_problem("statistics")
    batches = [(part, model(part).argmax(1)) for part in images.split(4)]
    assert advnoise.evaluate(model, batches).clean_error[1] == 0


@pytest.mark.filterwarnings("ignore:The fit does little better")
def test_a_fit_keeps_the_loaders_batch_size_for_a_model_that_mixes_rows():
    model, images, labels = mixing_problem("statistics")
    before, counts = model.before, []
    model.before = lambda x: counts.extend([len(x)] * x.requires_grad) or before(x)
    with advnoise.speed(graphs=False):  # a replay would not be counted
        advnoise.universal_noise(model, loader_of(images, labels, batch_size=6), budget=120)
    assert counts.count(6) == 20


class Merging(nn.Linear):
    """Like a LoRA adapter, which its own train() merges and takes out again."""

    merged = False

    def train(self, mode=True):
        self.merged = not mode
        return super().train(mode)


def _adversarial_loss(model, images, labels, eps):
    return training.adversarial_loss(model, images, labels, advnoise.PGD(eps=eps))


OTHERS = {
    "adversarial_loss": _adversarial_loss,
    "trades_loss": training.trades_loss,
    "panels": lambda model, images, *_, eps: advnoise.plot.panels(model, *images[:2]),
}


@over(ATTACKS | WALKERS | PATCH | OTHERS)
def test_a_submodules_own_train_restores_it(call):
    model, images, _ = linear_problem(classes=4)
    model.append(Merging(4, 4)).eval()[2].train()
    call(model, images, model(images).argmax(1))
    assert not model.training and model[2].training and not model[2].merged


def exported(model, images):
    free = {0: torch.export.Dim.DYNAMIC}
    return torch.export.export(model, (images,), dynamic_shapes=(free,)).module()


@pytest.fixture(scope="module")
def deployed():
    torch.manual_seed(0)
    model, images, labels = linear_problem(classes=4)
    form = exported(model, images)
    return [form, nn.Sequential(form)], model, images, labels


# Under graphs, a broken image fills up the batch for a few more steps, and so moves on.
@over(ATTACKS | WALKERS | PATCH, "apgd-t")
def test_exported_modules_work(call, deployed):
    forms, model, *batch = deployed
    expected = call(model, *batch, seed=0)
    for form in forms:
        assert agreement(call(form, *batch, seed=0), expected, 1e-4) > 0.95


@pytest.mark.parametrize("size", [1, 3])
def test_panels_take_a_model_exported_for_one_batch_size(size):
    model, images, labels = linear_problem(classes=4)
    pair = images[0], advnoise.fgsm(model, images, labels, eps=0.3)[0]
    static = torch.export.export(model, (images[:size].clone(),)).module()
    found, expected = (
        [ax.get_title() for ax in advnoise.plot.panels(one, *pair).axes] for one in (static, model)
    )
    assert found == expected and f"class {labels[0]}" in found[0]
    assert f"class {labels[0]}" not in found[2]


class Rows(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(6, 8, 2, dropout=0.5, batch_first=True), nn.Linear(8, 4)

    def forward(self, images):
        return self.head(self.lstm(images[:, 0])[0][:, -1])


@over(ATTACKS, "rays", "cgba")  # this network gives every image the same label
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.filterwarnings("ignore:The gradient was masked")
def test_recurrent_layers_work(call, device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    images = torch.rand(6, 1, 6, 6)
    assert (call(Rows().to(device), images, None) != images).any()
    assert torch.backends.cudnn.enabled


@every_entry_point
@pytest.mark.filterwarnings("ignore::advnoise.AdvnoiseWarning")
def test_recurrent_layers_run_without_cudnn(call, monkeypatch):
    """Its recurrent layers have no backward pass in eval mode. This needs no GPU to show."""
    model, used = Rows(), set()
    model.lstm.register_forward_hook(lambda *_: used.add(torch.backends.cudnn.enabled))
    monkeypatch.setattr(nn.Parameter, "is_cuda", True, raising=False)
    call(model, torch.rand(6, 1, 6, 6), None)
    assert used == {False} and torch.backends.cudnn.enabled


class Adapting(Wrapped):
    def forward(self, images):
        self.network(images.detach()).logsumexp(1).mean().backward()
        return self.network(images)


class Drifting(Wrapped):
    def forward(self, images):
        self.network[-1].bias.data += 0.1
        return self.network(images)


class Retraining(Wrapped):
    def forward(self, images):
        return self.network.train()(images)


class FSDPModule(Wrapped):
    """Has the name of the class that ``fully_shard`` mixes in."""


@every_entry_point
@pytest.mark.parametrize(
    ("wrap", "message"),
    [
        (Adapting, "adapts"),
        (Drifting, "adapts"),
        (Retraining, "adapts"),
        (FSDPModule, "FSDP"),
        (lambda net: net[:3], "Segmentation"),
    ],
    ids=["adapting", "drifting", "retraining", "FSDP", "segmentation"],
)
def test_what_cannot_be_attacked_is_named(call, wrap, message, problem):
    model = wrap(problem[0])
    before = copy.deepcopy(model.state_dict())
    with pytest.raises((ValueError, TypeError), match=message):
        call(model, *problem[1:])
    torch.testing.assert_close(model.state_dict(), before)


@every_entry_point
def test_several_labels_an_image_are_named(call, problem):
    model, images, labels = problem
    with pytest.raises(ValueError, match="Multi-label"):
        call(model, images, F.one_hot(labels, 10) + F.one_hot((labels + 1) % 10, 10))


@over(ATTACKS | WALKERS)
@pytest.mark.parametrize("eps", [torch.full((3, 1, 1), 0.01), [0.01] * 12, np.full(3, 0.01)])
def test_an_eps_for_each_channel_or_image_is_named(call, eps, problem):
    with pytest.raises(ValueError, match="eps must be one number"):
        call(*problem, eps=eps)


@over(ATTACKS | WALKERS, "one_pixel", "rays", "cgba", "carlini_wagner", *IN_PIXELS)
@pytest.mark.parametrize("edge", [1e6, torch.inf])
def test_bounds_that_are_never_met_do_not_matter(call, edge):
    problem = linear_problem(classes=4)
    result = call(*problem, bounds=(-edge, edge), seed=0)
    assert agreement(result, call(*problem, seed=0), 1e-4) > 0.98
