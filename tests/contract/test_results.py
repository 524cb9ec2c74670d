"""What comes back is within bounds, and means what it says."""

import weakref

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import advnoise
from tests.contract.entry_points import ATTACKS, WALKERS, every_attack, over, within
from tests.helpers import Wrapped, agreement, loader_of, sizes, small_problem


@every_attack
def test_results_lie_within_eps_and_bounds(call, problem):
    model, images, _ = problem
    images = (2 * images - 0.5).clamp(0, 1)
    result = call(model, images, None)
    assert within(call, result - images, 0.05)
    assert result.min() >= 0 and result.max() <= 1


@given(
    attack=st.sampled_from([advnoise.FGSM, advnoise.BIM, advnoise.PGD, advnoise.FMN]),
    norm=st.sampled_from(["linf", "l2", "l1"]),
    eps=st.floats(1 / 255, 0.9),
    eight_bit=st.booleans(),
    target=st.sampled_from([None, 2, "random"]),
)
def test_any_norm_and_eps_hold(attack, norm, eps, eight_bit, target):
    model, images, labels = small_problem(count=3)
    settings = {"eps": eps, "norm": norm, "eight_bit": eight_bit, "target": target}
    result = attack(steps=3, **settings).run(model, images, labels)
    measured = sizes(result.images - images, norm)
    assert measured.max() <= eps * (1 + 1e-5) + 1e-5
    assert torch.allclose(result.distance.double(), measured, atol=1e-6)
    assert result.images.min() >= 0 and result.images.max() <= 1


@every_attack
def test_a_mask_protects_its_zeros(call, problem):
    model, images, labels = problem
    mask = torch.zeros(16, 16)
    mask[2:14] = 1
    changed = call(model, images, labels, mask=mask) != images
    assert changed[..., 2:14, :].any() and not changed[..., mask == 0].any()


@pytest.mark.parametrize(
    "name",
    [
        *("fgsm", "bim", "targeted_bim", "deepfool", "fab", "fab-t", "fmn", "lbfgs"),
        *("carlini_wagner", "sigma_zero"),
    ],
)
def test_batch_size_and_order_do_not_matter(name, problem):
    model, images, labels = problem
    model, images = model.double(), images.double()
    whole = ATTACKS[name](model, images, labels, eps=0.05)
    parts = [
        ATTACKS[name](model, images[rows], labels[rows], eps=0.05) for rows in ([3], [7, 2, 0])
    ]
    assert agreement(torch.cat(parts), whole[[3, 7, 2, 0]], 1e-7) == 1


@pytest.mark.parametrize("target", ["least_likely", "random"])
def test_automatic_targets_are_never_the_label(target, problem):
    model, images, _ = problem
    labels = model(images).argmin(1).repeat(20)  # the obvious least likely class is the label
    seen = []

    def spy(model, images, classes):
        seen.append(classes)
        return images

    advnoise.Custom(spy, target=target)(model, images.repeat(20, 1, 1, 1), labels)
    assert (seen[0] != labels).all()


@every_attack
def test_eight_bit_results_survive_saving(call, problem, tmp_path):
    model, images, labels = problem
    result = call(model, images, labels, eps=0.03, eight_bit=True)
    paths = [tmp_path / f"{index}.png" for index in range(len(images))]
    advnoise.io.save_images(result, paths)
    assert torch.equal(torch.stack([advnoise.data.read_image(path) for path in paths]), result)
    assert torch.equal(result, images) or within(call, result - images, 0.03)


@pytest.mark.parametrize(
    "attack", [advnoise.PGD(eps=0.01), advnoise.FMN(steps=20), advnoise.APGD(eps=0.01)]
)
def test_eight_bit_success_is_that_of_the_saved_pixels(attack, problem):
    model, images, labels = problem
    result = type(attack)(**vars(attack) | {"eight_bit": True}).run(model, images, labels)
    assert result.success.any()
    assert torch.equal(
        result.success, model((result.images * 255).round() / 255).argmax(1) != labels
    )


@over({name: WALKERS[name] for name in ("evaluate", "matrix")})
def test_chance_level_accuracy_is_said(call, problem):
    model, images, labels = problem
    with pytest.warns(advnoise.AdvnoiseWarning, match=r"chance level.*preprocessing"):
        call(model, images, (labels + 1) % 10)


@pytest.mark.parametrize("walk", ["evaluate", "matrix", "universal_noise"])
def test_a_long_loader_is_not_kept(walk, problem):
    model, images, labels = problem
    alive, most = weakref.WeakSet(), 0

    def stream():
        nonlocal most
        for _ in range(30):
            batch = images.clone()
            alive.add(batch.untyped_storage())
            most = max(most, len(alive))
            yield batch, labels

    if walk == "evaluate":
        advnoise.evaluate(model, stream(), advnoise.FGSM(eps=0.01))
    elif walk == "matrix":
        advnoise.transfer.matrix({"net": model}, stream(), advnoise.FGSM(eps=0.01))
    else:
        advnoise.universal_noise(model, stream(), budget=360, batch_size=60)
    assert most <= 3


def test_networks_with_their_own_preprocessing_share_one_pixel_space(problem):
    model, images, labels = problem
    undo = Wrapped(model, lambda x: torch.nn.functional.avg_pool2d(x * 0.2 + 0.4, 2))
    models = {"plain": model, "other": advnoise.models.Preprocessed(undo, 0.4, 0.2, size=32)}
    table = advnoise.transfer.matrix(models, loader_of(images, labels), advnoise.BIM(eps=0.1))
    assert table.clean_error[1].max() < 0.2 and table.error[1].min() > 0.9
    assert "(clean)" in str(table)
