"""The training pieces, against loops written out by hand."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

import advnoise
from advnoise import training
from tests.helpers import loader_of, reference_bim, small_network, small_problem

ATTACK = {"eps": 0.03, "steps": 3, "step_size": 0.01}


def three_steps(model, images, labels, loss):
    torch.manual_seed(1)
    optimizer = torch.optim.SGD(model.train().parameters(), 0.01, momentum=0.9)
    for batch in zip(images.chunk(3), labels.chunk(3), strict=True):
        optimizer.zero_grad()
        loss(model, *batch).backward()
        optimizer.step()
    return model.state_dict()


def by_hand(model, images, labels, clean_share=0):
    inner = getattr(model, "module", model)
    adversarial = reference_bim(inner.eval(), images, labels, **ATTACK)
    inner.train()
    clean = clean_share and clean_share * F.cross_entropy(model(images), labels)
    return clean + (1 - clean_share) * F.cross_entropy(model(adversarial), labels)


def ours(model, images, labels, clean_share=0):
    return training.adversarial_loss(
        model, images, labels, advnoise.BIM(**ATTACK), clean_share=clean_share
    )


def double_problem():
    model, images, labels = small_problem()
    return model.double(), images.double(), labels


@pytest.mark.parametrize("clean_share", [0, 0.3])
@pytest.mark.parametrize("mixup", [False, True])
def test_three_steps_match_a_reference_loop(clean_share, mixup):
    model, images, labels = double_problem()
    if mixup:
        labels = 0.7 * F.one_hot(labels, 10).double() + 0.3 * F.one_hot(labels.roll(1), 10).double()
    expected = three_steps(
        copy.deepcopy(model), images, labels, lambda *batch: by_hand(*batch, clean_share)
    )
    torch.testing.assert_close(
        three_steps(model, images, labels, lambda *batch: ours(*batch, clean_share)), expected
    )


def test_trades_matches_the_papers_loop():
    def divergence(model, clean, adversarial):
        return F.kl_div(model(adversarial).log_softmax(1), clean.softmax(1), reduction="batchmean")

    def reference(model, images, labels):
        clean = model.eval()(images).detach()
        adversarial = (images + 0.001 * torch.randn_like(images)).clamp(0, 1)
        for _ in range(3):
            (gradient,) = torch.autograd.grad(
                divergence(model, clean, adversarial.requires_grad_()), adversarial
            )
            adversarial = (
                (adversarial.detach() + 0.01 * gradient.sign())
                .clamp(images - 0.03, images + 0.03)
                .clamp(0, 1)
            )
        clean = model.train()(images)
        return F.cross_entropy(clean, labels) + 4 * divergence(model, clean, adversarial)

    model, images, labels = double_problem()
    expected = three_steps(copy.deepcopy(model), images, labels, reference)
    result = three_steps(
        model, images, labels, lambda *batch: training.trades_loss(*batch, beta=4, **ATTACK)
    )
    torch.testing.assert_close(result, expected)


def test_fast_fgsm_is_one_long_step_from_a_random_start():
    assert training.fast_fgsm(0.1) == advnoise.PGD(eps=0.1, steps=1, step_size=0.125)


def extended(model):
    return nn.Sequential(training.UniversalLayer((3, 16, 16), eps=0.05, step_size=0.02), model)


def plain_loss(model, images, labels):
    return F.cross_entropy(model(images), labels)


def test_the_universal_layer_climbs_the_same_backward_pass(problem):
    model, images, labels = problem
    network, noise = extended(model).train(), torch.zeros(3, 16, 16)
    model.eval()
    for _ in range(4):
        noisy = (images + noise).clamp(0, 1).requires_grad_()
        expected = torch.autograd.grad(plain_loss(model, noisy, labels), [noisy, model[0].weight])
        noise = (noise + 0.02 * expected[0].sum(0).sign()).clamp(-0.05, 0.05)
        model.zero_grad()
        plain_loss(network, images, labels).backward()
        assert torch.allclose(network[0].noise, noise) and torch.allclose(
            model[0].weight.grad, expected[1]
        )
    assert network.eval()[0](images) is images


def test_the_universal_layer_resumes_exactly(problem):
    model, images, labels = problem
    original = extended(model)
    checkpoint = copy.deepcopy(three_steps(original, images, labels, plain_loss))
    resumed = extended(small_network())
    resumed.load_state_dict(checkpoint)
    states = [three_steps(network, images, labels, plain_loss) for network in (original, resumed)]
    torch.testing.assert_close(states[0]["0.noise"], states[1]["0.noise"], rtol=0, atol=0)


LOSSES = {
    "adversarial": ours,
    "trades": lambda *batch: training.trades_loss(*batch, **ATTACK),
    "universal": plain_loss,
}


@pytest.mark.parametrize("loss", LOSSES.values(), ids=LOSSES)
def test_autocast_scaling_and_accumulation(loss, problem):
    model, images, labels = problem
    network = extended(model).train()
    before = copy.deepcopy(network.state_dict())
    optimizer = torch.optim.SGD(network.parameters(), 0.01)
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**40, backoff_factor=2.0**-34)
    for overflows in (True, False):
        optimizer.zero_grad()
        for batch in zip(images.chunk(2), labels.chunk(2), strict=True):
            with torch.autocast("cpu", torch.float16):
                value = loss(network, *batch) / 2
            scaler.scale(value).backward()
        scaler.step(optimizer), scaler.update()
        for name in ("0.noise", "1.0.weight", "1.9.bias"):
            assert torch.equal(network.state_dict()[name], before[name]) == overflows
    assert all(tensor.isfinite().all() for tensor in network.state_dict().values())


@pytest.mark.parametrize("loss", LOSSES.values(), ids=LOSSES)
@pytest.mark.parametrize("compiled", ["model", "step"])
@pytest.mark.filterwarnings("ignore:The .grad attribute")
def test_compilation_changes_nothing(loss, compiled):
    torch.compiler.reset()
    model, images, labels = double_problem()
    model[8].p = 0
    network = extended(model).double()
    expected = three_steps(copy.deepcopy(network), images, labels, loss)
    if compiled == "model":
        three_steps(torch.compile(network, backend="aot_eager"), images, labels, loss)
    else:
        three_steps(network, images, labels, torch.compile(loss, backend="aot_eager"))
    torch.testing.assert_close(network.state_dict(), expected)


class Noisy:
    def __init__(self, images, transform):
        self.images, self.transform = images, transform

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        return self.transform(self.images[index])


def test_a_fixed_noise_is_a_transform_in_workers(problem):
    images, noise = problem[1], 0.05 * torch.randn(3, 16, 16).sign()
    (batch,) = DataLoader(Noisy(images, training.AddNoise(noise)), 12, num_workers=1)
    assert torch.equal(batch, (images + noise).clamp(0, 1))


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
def test_lightning_trains_and_validates(problem):
    import lightning

    from examples.lightning_module import Robust

    model, images, labels = problem
    before, loader = model[0].weight.clone(), loader_of(images, labels)
    trainer = lightning.Trainer(
        accelerator="cpu", max_epochs=1, precision="bf16-mixed", accumulate_grad_batches=2,
        logger=False, enable_checkpointing=False, enable_progress_bar=False,
    )  # fmt: skip
    module = Robust(model.train(), eps=0.1)
    trainer.fit(module, loader)
    (scores,) = trainer.validate(module, loader, verbose=False)
    assert not torch.equal(model[0].weight, before) and scores["robust_accuracy"] < 0.2
