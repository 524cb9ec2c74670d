"""What the pictures say, read back from their axes."""

import numpy as np
import pytest
import torch
from matplotlib.figure import Figure

import advnoise
from advnoise import plot
from advnoise.universal.fitting import Epoch, Fit


def texts(labels):
    return [label.get_text() for label in labels]


def scale(ax):
    return texts(ax.child_axes[0].get_xticklabels())


def curve_of(problem, radii, attack=advnoise.FGSM, **settings):
    model, images, labels = problem
    images = images * settings.get("bounds", (0, 1))[1]
    chosen = attack(eps=max(radii), **settings)
    return advnoise.evaluate(model, [(images, labels)], chosen, eps=radii, topk=1)


@pytest.mark.filterwarnings("ignore::advnoise.AdvnoiseWarning")
@pytest.mark.parametrize(
    ("radii", "settings", "symbol", "ticks"),
    [
        ([0, 1 / 255, 4 / 255], {}, r"L_\infty", "0 1/255 4/255"),
        ([0, 0.5 / 255, 16 / 255], {}, r"L_\infty", "0 4/255 8/255 12/255 16/255"),
        ([0, 0.1, 0.3], {}, r"L_\infty", "0 0.1 0.3"),
        ([0, 4], {"bounds": (0, 255)}, r"L_\infty", "0 4"),
        ([0, 128 / 255], {"norm": "l2"}, "L_2", "0 0.502"),
        ([0, 1500], {"norm": "l1", "bounds": (0, 255)}, "L_1", "0 1500"),
        ([1, 2], {"attack": advnoise.SparseRS, "budget": 5}, "L_0", "1 2"),
    ],
)
def test_the_axis_names_the_norm_and_writes_eps_as_given(problem, radii, settings, symbol, ticks):
    (ax,) = plot.accuracy(curve_of(problem, radii, **settings)).axes
    assert symbol in ax.get_xlabel() and texts(ax.get_xticklabels()) == ticks.split()
    assert ax.get_ylim() == (0, 100) and ax.get_legend() is None


def test_lines_differ_without_their_colours(problem):
    curve = curve_of(problem, [0, 0.01])
    (ax,) = plot.accuracy(dict.fromkeys("abcd", curve)).axes
    plot.accuracy(curve, ax=ax)
    assert len({line.get_marker() for line in ax.lines}) == 5
    assert len({line.get_linestyle() for line in ax.lines[:4]}) == 4
    assert [*ax.lines[0].get_ydata()] == [100 * one.robust_accuracy[1] for one in curve.values()]


def test_curves_that_share_no_axis_or_lack_a_k_are_refused(problem):
    linf, l2 = curve_of(problem, [0, 0.01]), curve_of(problem, [0, 0.01], norm="l2")
    with pytest.raises(ValueError, match="differ in their norm"):
        plot.accuracy({"a": linf, "b": l2})
    with pytest.raises(ValueError, match="topk=5"):
        plot.accuracy(linf, k=5)
    with pytest.raises(TypeError, match="eps"):
        plot.accuracy(linf[0])


def test_no_error_passes_100_per_cent():
    history = [Epoch(start, 1, 0.0, {1: error}) for start, error in enumerate([1, 1, 0.4])]
    history += [Epoch(0, 2, 1.0, {1: 1})]  # the other starts were broken off
    for given in (history, Fit(torch.zeros(1), history=history), {"net": history}):
        ax = plot.curves(given).axes[1]
        assert ax.get_ylim() == (0, 100) and [*ax.lines[0].get_ydata()] == pytest.approx([80, 100])
        assert ax.collections[0].get_paths()[0].vertices[:, 1].max() == 100


def test_panels_show_each_image_with_its_true_class_and_its_noises_scale(problem):
    model, images, _ = problem
    model.class_names = [f"kind {index}" for index in range(10)]
    adversarial = advnoise.fgsm(model, images[:2], eps=4 / 255)
    grid = np.reshape(plot.panels(model, images[:2], adversarial, [7, 3]).axes, (2, 3))
    assert [ax.get_xlabel() for ax in grid[:, 0]] == ["True class: kind 7", "True class: kind 3"]
    for (first, noise, last), before, after in zip(grid, images, adversarial, strict=False):
        for ax, image in ((first, before), (last, after)):
            assert f"kind {model(image[None]).argmax()} " in ax.get_title()
            assert np.allclose(ax.images[0].get_array(), image.permute(1, 2, 0), atol=1e-6)
        assert scale(noise) == ["\N{MINUS SIGN}4/255", "0", "+4/255"]
        assert last.get_xlabel() == r"$L_\infty$ distance 4/255"
    with pytest.raises(ValueError, match="out of range"):
        plot.panels(model, images[0], adversarial[0], 10)
    with pytest.raises(ValueError, match="differ in shape"):
        plot.panels(model, images, adversarial)


def test_panels_set_attacks_side_by_side_for_a_declared_model(problem):
    model, image = problem[0], torch.full((3, 16, 16), 0.5)
    dot = image.clone()
    dot[:, 0, :2] = 1
    advnoise.models.declare_normalization(model, 0.5, 0.25)
    attacks = {"none": 4 * image - 2, "dot": 4 * dot - 2}
    axes = plot.panels(model, 4 * image - 2, attacks, norm="l0").axes
    assert [ax.get_xlabel() for ax in axes[2::2]] == [f"$L_0$ distance {n} pixels" for n in (0, 2)]
    assert np.allclose(axes[4].images[0].get_array(), dot.permute(1, 2, 0))


def test_each_noise_has_its_own_scale():
    noise = torch.randn(3, 8, 8).sign()
    axes = plot.noises({"small": noise / 255, "large": noise * 10 / 255}).axes
    assert [scale(ax)[2] for ax in axes] == ["+1/255", "+10/255"]
    assert scale(plot.noises(8 * noise, bounds=(0, 255)).axes[0])[2] == "+8"
    with pytest.raises(ValueError, match="needs 4 axes"):
        plot.noises(dict.fromkeys("abcd", noise), axes=Figure().subplots(1, 3))


def test_matrices_stand_side_by_side_and_claim_no_clean_error_without_labels(problem):
    model, images, labels = problem
    tables = {
        name: advnoise.transfer.matrix({"net": model}, [batch], advnoise.FGSM(eps=0.01))
        for name, batch in (("labelled", (images, labels)), ("bare", images))
    }
    first, second, _ = plot.transfer(tables).axes
    assert texts(first.get_yticklabels()) == ["net", "(random noise)", "(clean)"]
    assert texts(second.get_yticklabels()) == ["net", "(random noise)"]
    assert first.texts[0].get_text() == f"{100 * tables['labelled'].error[1][0, 0]:.1f}"
