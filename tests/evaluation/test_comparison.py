"""compare pairs the right images, and its test is McNemar's."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader

import advnoise
from tests.helpers import loader_of, small_problem

pytestmark = pytest.mark.filterwarnings("ignore:Clean top")


def report_of(right):
    """Each image holds its number, and the model has just these right."""
    images = torch.arange(len(right))[:, None].expand(-1, 2) / 64
    logits = torch.tensor([[float(one), 0.5] for one in right]) * 4 - 1
    loader = loader_of(images, torch.zeros(len(right)), batch_size=64, shuffle=True)
    return advnoise.evaluate(lambda x: logits[(64 * x[:, 0]).round().long()], iter(loader))


@given(st.lists(st.tuples(st.booleans(), st.booleans()), min_size=3, max_size=40))
def test_the_p_value_is_the_binomial_tail_of_the_disagreements(pairs):
    first, second = map(report_of, zip(*pairs, strict=True))
    (test,) = advnoise.compare({"a": first, "b": second}).tests
    lost, gained = pairs.count((True, False)), pairs.count((False, True))
    tail = sum(math.comb(lost + gained, count) for count in range(min(lost, gained) + 1))
    assert (test.only_first, test.only_second) == (lost, gained)
    assert test.p_value == pytest.approx(min(2 * tail / 2 ** (lost + gained), 1))
    assert test.difference == pytest.approx(first.error[1] - second.error[1])


def test_three_reports_get_holms_correction():
    reports = {str(n): report_of([row < n for row in range(12)]) for n in (2, 6, 11)}
    comparison = advnoise.compare(reports)
    assert [test.p_value for test in comparison.tests] == pytest.approx([2**-3, 2**-8, 2**-4])
    assert [test.p_holm for test in comparison.tests] == pytest.approx([2**-3, 3 / 256, 2**-3])
    assert "Holm" in str(comparison) and len(comparison.records()) == 3


def test_other_images_or_labels_are_refused(problem):
    model, images, labels = problem
    report = advnoise.evaluate(model, [(images, labels)])
    for batch in (
        (images[1:], labels[1:]),
        (images.flip(-1), labels),
        (images, labels.roll(1)),
        images,
    ):
        with pytest.raises(ValueError, match="not of the same images"):
            advnoise.compare({"a": report, "b": advnoise.evaluate(model, [batch])})
    with pytest.raises(ValueError, match="at least two"):
        advnoise.compare({"a": report})
    with pytest.raises(ValueError, match="the k"):
        advnoise.compare({"a": report, "b": report}, k=2)
    curve = advnoise.evaluate(model, [(images, labels)], advnoise.FGSM(eps=0.1), eps=[0])
    with pytest.raises(TypeError, match=r"curve\[eps\]"):
        advnoise.compare({"a": report, "b": curve})


def test_models_with_their_own_sizes_are_paired_by_file(tmp_path):
    model, images, _ = small_problem()
    advnoise.io.save_images(images, [tmp_path / f"{row}.png" for row in range(12)])
    loaders = {
        size: DataLoader(advnoise.data.ImageFolder(tmp_path, size=size), 4) for size in (16, 20)
    }
    attack = advnoise.FGSM(eps=0.004)
    comparison = advnoise.compare(
        {n: advnoise.evaluate(model, one, attack) for n, one in loaders.items()}
    )
    assert "same files" in comparison.notes[-1] and [*comparison.rates] == ["robust_accuracy"]


def test_what_was_not_aimed_at_is_not_called_robust_and_other_attacks_are_named(problem):
    model, loader = problem[0], [problem[1:]]
    attacks = {"plain": advnoise.FGSM(eps=0.004), "targeted": advnoise.FGSM(eps=0.004, target=1)}
    reports = {name: advnoise.evaluate(model, loader, one) for name, one in attacks.items()}
    comparison = advnoise.compare(reports, k=5)
    assert "robust" not in str(comparison) and "settings differ" in str(comparison)
    assert comparison.rates["attacked_accuracy"]["plain"] == 1 - reports["plain"].error[5]
    assert advnoise.compare({"a": reports["plain"], "b": reports["plain"]}).notes == []
