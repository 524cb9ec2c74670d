"""Placing, fitting and saving a patch."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch import nn
from torchvision.transforms.v2 import functional as V

import advnoise
from advnoise import Patch, Placement, apply_patch
from advnoise.io import load_patch, save_patch
from advnoise.threat.pixels import PixelSpace
from tests.helpers import Counting, Wrapped, loader_of


@given(st.data(), st.integers(1, 40), st.integers(1, 40))
def test_an_upright_patch_is_a_copy_of_its_pixels(data, height, width):
    rows, columns = data.draw(st.integers(1, height)), data.draw(st.integers(1, width))
    top, left = data.draw(st.integers(0, height - rows)), data.draw(st.integers(0, width - columns))
    images, pixels = torch.rand(2, 3, height, width), torch.rand(3, rows, columns)
    expected = images.clone()
    expected[..., top : top + rows, left : left + columns] = pixels
    placement = Placement(position=(top, left))
    assert torch.equal(apply_patch(images, pixels, placement=placement), expected)


def test_every_place_is_as_likely():
    patched = apply_patch(torch.zeros(6000, 1, 4, 6), torch.ones(1, 3, 4), seed=0)
    assert (patched.sum((1, 2, 3)) == 12).all()
    corners, counts = patched.flatten(1).argmax(1).unique(return_counts=True)
    assert corners.tolist() == [0, 1, 2, 6, 7, 8] and counts.min() > 900


def test_a_turned_and_scaled_patch_stays_whole():
    placement = Placement(rotation=180, scale=(0.5, 1.5))
    patched = apply_patch(torch.zeros(300, 1, 48, 41), torch.ones(1, 24, 12), placement=placement)
    scales = (patched.sum((1, 2, 3)) / (24 * 12)).sqrt()
    assert 0.49 < scales.min() < 0.55 and 1.45 < scales.max() < 1.51
    fixed = Placement(rotation=180, scale=(1.5, 1.5))
    patched = apply_patch(torch.zeros(300, 1, 48, 41), torch.ones(1, 24, 12), placement=fixed)
    assert patched.sum((1, 2, 3)).min() > 0.98 * 1.5**2 * 24 * 12


def test_a_turn_is_torchvisions(monkeypatch):
    pixels, upright = torch.rand(3, 10, 6), Placement(position=(7, 9))
    expected = V.rotate(
        apply_patch(torch.zeros(3, 24, 24), pixels, placement=upright),
        -30,
        V.InterpolationMode.BILINEAR,
    )
    monkeypatch.setattr(torch, "rand", lambda *shape, **like: torch.full(shape, 0.75, **like))
    turned = Placement(position=(7, 9), rotation=60)
    assert apply_patch(torch.zeros(3, 24, 24), pixels, placement=turned) == pytest.approx(
        expected, abs=1e-5
    )


def test_lighting_changes_brightness_and_contrast_of_the_patch_alone():
    placement = Placement(position=(0, 0), lighting=0.2)
    pixels = torch.tensor([[[0.4, 0.6]]])
    patched = apply_patch(torch.zeros(2000, 1, 1, 3), pixels, placement=placement)[:, 0, 0]
    brightness, contrast = patched[:, :2].mean(1) - 0.5, patched[:, :2].diff() / 0.2 - 1
    for change in (brightness, contrast):
        assert [*map(float, change.aminmax())] == pytest.approx([-0.2, 0.2], abs=0.005)
    assert not patched[:, 2].any()


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
def test_other_conventions_get_the_same_patch(dtype):
    images, pixels = torch.rand(4, 3, 16, 16), torch.rand(3, 5, 5)
    mean, std = torch.rand(2, 3, 1, 1) + 0.5
    expected = apply_patch(images, pixels, seed=1)
    state = torch.get_rng_state()
    for there, declared in [
        (lambda x: 2 * x - 1, {"bounds": (-1, 1)}),
        (lambda x: (x - mean) / std, {"normalization": (mean, std)}),
    ]:
        given = there(images).to(dtype)
        patched = apply_patch(given, pixels, seed=1, **declared)
        assert patched.dtype == dtype and torch.allclose(
            patched.float(), there(expected), atol=2e-3
        )
        assert torch.equal(patched[expected == images], given[expected == images])
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(
    ("pixels", "placement", "message"),
    [
        (torch.ones(3, 17, 4), {}, "does not fit"),
        (torch.ones(3, 12, 12), {"rotation": 45}, "does not fit"),
        (torch.ones(3, 12, 12), {"scale": (1, 1.4)}, "does not fit"),
        (torch.ones(3, 4, 4), {"position": (13, 0)}, "does not fit"),
        (torch.ones(3, 4, 4), {"position": (0, -1)}, "does not fit"),
        (torch.ones(3, 4, 4), {"position": (0.5, 0.5)}, "in pixels"),
        (torch.ones(3, 4, 4), {"scale": 2}, "least, greatest"),
        (torch.ones(3, 4, 4), {"rotation": math.nan}, "rotation"),
        (torch.ones(1, 4, 4), {}, "channels"),
        (torch.ones(4, 4), {}, "C, H, W"),
        (torch.full((3, 4, 4), 255.0), {}, "0, 1"),
    ],
)
def test_mistakes_are_named(pixels, placement, message):
    with pytest.raises(ValueError, match=message):
        apply_patch(torch.rand(2, 3, 16, 16), pixels, placement=Placement(**placement))


def colour_problem():
    """Each class's logit is one channel's mean, so the best patch is that pure colour."""
    images = torch.rand(40, 3, 12, 12)
    model = Wrapped(nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten()), after=lambda z: 20 * z)
    return model, images, model(images).argmax(1)


@pytest.mark.parametrize(
    "placement", [None, Placement(rotation=30, scale=(0.9, 1.2), lighting=0.1)]
)
def test_a_fit_finds_a_linear_models_best_patch(placement):
    model, images, labels = colour_problem()
    counting = Counting(model)
    patch = advnoise.universal_patch(
        counting, loader_of(images, labels), size=(4, 5), target=1, budget=90, placement=placement
    )
    assert counting.with_gradient == 90 and patch.placement == (placement or Placement())
    assert torch.equal(patch.pixels, torch.eye(3)[1].view(3, 1, 1).expand(3, 4, 5))
    assert (model(apply_patch(images, patch)).argmax(1) == 1).all()


def test_an_untargeted_patch_causes_errors():
    model, images, labels = colour_problem()
    fit = advnoise.UniversalPatch(size=5, budget=100).run(model, [(images, labels)] * 2)
    assert advnoise.evaluate(model, [(images, labels)], fit.noise).error[1] > 0.5


@pytest.mark.parametrize("name", ["patch.PNG", "patch.safetensors"])
@pytest.mark.parametrize(("channels", "target"), [(1, None), (3, "tëa pot"), (3, 7)])
def test_a_file_holds_the_whole_patch(name, channels, target, tmp_path):
    placement = Placement(position=(2, 3), rotation=10, scale=(0.5, 1), lighting=0.1)
    patch = Patch(torch.randint(256, (channels, 4, 6)) / 255, placement=placement, target=target)
    save_patch(patch, tmp_path / name)
    loaded = load_patch(tmp_path / name)
    assert torch.equal(loaded.pixels, patch.pixels)
    assert (loaded.placement, loaded.target) == (placement, target)


def test_any_opaque_png_is_a_patch(tmp_path):
    Image.new("RGBA", (3, 2), (255, 0, 51, 255)).save(tmp_path / "opaque.png")
    assert load_patch(tmp_path / "opaque.png").pixels[:, 1, 2].tolist() == pytest.approx(
        [1, 0, 0.2]
    )
    Image.new("RGBA", (3, 2)).save(tmp_path / "clear.png")
    with pytest.raises(ValueError, match="transparent"):
        load_patch(tmp_path / "clear.png")
    with pytest.raises(ValueError, match="Lossy"):
        save_patch(Patch(torch.rand(3, 2, 2)), tmp_path / "patch.jpg")


def green():
    return Patch(torch.eye(3)[1].view(3, 1, 1).repeat(1, 4, 5), target=1)


def test_evaluate_rates_a_patch_at_its_own_target():
    model, images, labels = colour_problem()
    report = advnoise.evaluate(model, loader_of(images, labels), green())
    assert report.target_rate == 1 and report.error[1] == pytest.approx(
        (labels != 1).float().mean()
    )
    assert set(report.per_image["distance"]) == {20} and report.provenance["norm"] == "l0"


@pytest.mark.parametrize("fitted", [True, False])
def test_a_matrix_of_patches_saves_and_loads(fitted, tmp_path):
    model, images, labels = colour_problem()
    models = {"own": model, "rolled": Wrapped(model, lambda x: x.roll(1, 1))}
    loader, settings = loader_of(images, labels), {}
    if fitted:
        settings = {"fit_loader": loader, "sources": ["own"]}
    patch = advnoise.UniversalPatch(size=(4, 5), target=1, budget=90) if fitted else green()
    with pytest.warns(advnoise.AdvnoiseWarning, match="rolled.*chance"):
        table = advnoise.transfer.matrix(models, loader, patch, **settings)
    table.save(tmp_path / "matrix.json")
    loaded = advnoise.io.load_report(tmp_path / "matrix.json")
    (found,) = loaded.noises.values()
    assert loaded.target_rate.tolist() == [[1, 0]]
    assert torch.equal(found.pixels, green().pixels) and found.target == 1


def test_the_transform_patches_its_share_of_the_images():
    transform = advnoise.training.AddPatch(green(), probability=0.25)
    sums = torch.stack([transform(torch.zeros(3, 9, 9)).sum() for _ in range(400)])
    assert sums.unique().tolist() == [0, 20] and 70 < sums.count_nonzero() < 130


@pytest.mark.parametrize("placement", [Placement(), Placement(scale=(1.0, 1.1))])
def test_a_pixel_on_a_bound_still_has_a_gradient(placement):
    pixels = torch.randint(2, (1, 4, 4)).float().requires_grad_()
    pasted = placement.paste(torch.zeros(1, 1, 8, 8), pixels, PixelSpace((0, 1), None))
    assert (torch.autograd.grad(pasted.sum(), pixels)[0] > 0.5).all()


@pytest.mark.parametrize("target", [None, 1])
def test_a_noise_reaches_pixels_that_are_black_in_every_image(target):
    model = nn.Sequential(nn.Flatten(), nn.Linear(16, 2, bias=False))
    model[1].weight.data = torch.stack([torch.zeros(16), torch.ones(16)])
    batches = [(torch.zeros(8, 1, 4, 4), torch.zeros(8, dtype=torch.long))]
    noise = advnoise.universal_noise(model, batches, eps=0.1, budget=20, target=target, loss="ce")
    assert torch.allclose(noise, torch.tensor(0.1))


@pytest.mark.parametrize(("data", "loss"), [(True, "ce"), (False, "margin")])
def test_the_default_loss_of_an_untargeted_patch(data, loss, problem):
    model, loader = problem[0], [problem[1:]] if data else None
    settings = {"size": 6, "budget": 12, "shape": (3, 16, 16), "seed": 0}
    default, named = (
        advnoise.UniversalPatch(**settings, **more).fit(model, loader).pixels
        for more in ({}, {"loss": loss})
    )
    assert torch.equal(default, named)
