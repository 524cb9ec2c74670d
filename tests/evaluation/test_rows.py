"""Each row is of the image that it names, and says what the model really does with it."""

import os

import numpy as np
import pytest
import torch
import torchvision
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader, Subset, TensorDataset, default_collate

import advnoise
from advnoise.data.fingerprints import image_fingerprints, tensors_fingerprint
from tests.helpers import Counting, Wrapped, linear_problem, loader_of, sizes, small_problem

ATTACK = advnoise.BIM(eps=0.006)


def mislabelled(count=30):
    model, images, labels = small_problem(count=count)
    labels[::7] = (labels[::7] + 1) % 10
    return model, images, labels


@pytest.mark.parametrize(
    "attack",
    [ATTACK, advnoise.PGD(eps=0.08, norm="l2"), advnoise.BIM(eps=0.02, target=3), "noise", None],
)
def test_the_model_confirms_every_row_on_the_kept_images(attack, tmp_path):
    model, images, labels = mislabelled()
    attack = 0.05 * torch.randn(3, 16, 16).sign() if attack == "noise" else attack
    loader = loader_of(images, labels, shuffle=True)
    report = advnoise.evaluate(model, loader, attack, out=tmp_path, keep_images=True)
    rows, attacked = report.per_image, report.images()
    before, after = model(images).argmax(1), model(attacked).argmax(1)
    assert torch.equal(report.originals(), images) and rows["index"].tolist() == [*range(30)]
    assert rows["label"].tolist() == labels.tolist()
    assert rows["clean_prediction"].tolist() == before.tolist()
    assert rows["prediction"].tolist() == after.tolist()
    assert rows["robust"].tolist() == ((before == labels) & (after == labels)).tolist()
    assert 0 < rows["robust"].sum() == report.robust_accuracy[1].hits < 30
    in_top_five = (model(attacked).topk(5).indices == labels[:, None]).any(1)
    assert (rows["rank"] < 5).tolist() == in_top_five.tolist()
    expected = sizes(attacked - images, (getattr(attack, "norms", None) and attack.norm) or "linf")
    assert rows["distance"] == pytest.approx(expected.numpy(), rel=1e-5)


def test_a_curve_keeps_each_image_once(tmp_path):
    model, images, labels = small_problem()
    radii, attack = [0, 0.004, 0.01, 0.5], advnoise.FMN(norm="linf", steps=20)
    settings = {"eps": radii, "topk": 1, "out": tmp_path, "keep_images": True}
    curve = advnoise.evaluate(model, [(images, labels)], attack, **settings)
    for eps, report in curve.items():
        assert model(report.images()).argmax(1).tolist() == report.per_image["prediction"].tolist()
        assert sizes(report.images() - images).max() <= eps + 1e-7
    assert sum(map(os.path.getsize, tmp_path.rglob("*.safetensors"))) < 2.05 * images.nbytes
    with pytest.raises(ValueError, match="out="):
        advnoise.evaluate(model, [images], keep_images=True)
    with pytest.raises(ValueError, match="keep_images"):
        advnoise.evaluate(model, [images]).images()


@pytest.fixture
def photos(tmp_path):
    _, images, labels = small_problem(count=20)
    for label in range(10):
        (tmp_path / str(label)).mkdir()
    paths = [tmp_path / str(label) / f"{row}.png" for row, label in enumerate(labels.tolist())]
    advnoise.io.save_images(images, paths)
    return tmp_path


def torchvisions(root, kind=torchvision.datasets.ImageFolder):
    return kind(root, torchvision.transforms.ToTensor(), allow_empty=True)


@pytest.mark.parametrize("folder", [advnoise.data.ImageFolder, torchvisions])
@pytest.mark.parametrize(
    "options",
    [{}, {"shuffle": True, "drop_last": True}, {"shuffle": True, "num_workers": 1}],
    ids=["in order", "shuffled", "worker"],
)
def test_index_and_file_are_those_of_the_image(folder, options, photos, problem):
    dataset = Subset(Subset(folder(photos), torch.randperm(20)), [19, 3, 8, 0, 11, 12, 5])
    rows = advnoise.evaluate(problem[0], DataLoader(dataset, 3, **options)).per_image
    assert len(set(rows["index"])) == 7 - options.get("drop_last", 0)
    by_index = torch.stack([dataset[index][0] for index in rows["index"]])
    by_file = torch.stack([advnoise.data.read_image(path) for path in rows["file"]])
    assert torch.equal(by_index, by_file)
    assert image_fingerprints(by_file).tolist() == rows["fingerprint"].tolist()


def test_what_is_not_certain_is_absent(photos, problem):
    class Shifted(torchvision.datasets.ImageFolder):
        def __getitem__(self, index):
            return super().__getitem__(index - 1)

    class Backwards(DataLoader):
        def __iter__(self):
            return reversed([*super().__iter__()])

    def known(loader):
        return {"index", "file"} & advnoise.evaluate(problem[0], loader).per_image.keys()

    dataset = torchvisions(photos)
    assert known(DataLoader(torchvisions(photos, Shifted), 4)) == {"index"}
    assert known(Backwards(dataset, 4)) == set()
    assert known(DataLoader(dataset, 4, collate_fn=lambda s: default_collate(s[::-1]))) == set()
    first, second = (advnoise.evaluate(problem[0], DataLoader(dataset, 4)) for _ in range(2))
    assert {"index", "file"} & (first + second).per_image.keys() == {"file"}


def test_a_data_set_may_have_keys_of_any_kind(problem):
    model, images, labels = problem
    dataset = {f"image {row}": item for row, item in enumerate(TensorDataset(images, labels))}
    report = advnoise.evaluate(model, DataLoader(dataset, 5, sampler=iter(dataset)))
    assert report.count == 12 and "index" not in report.per_image


def test_the_stage_is_the_first_that_breaks_the_image():
    model, images, labels = mislabelled()
    weak, strong = advnoise.FGSM(eps=0.003), advnoise.BIM(eps=0.01)
    broken = [model(images).argmax(1) != labels]
    broken += [one.run(model, images, labels).success for one in (weak, strong)]
    names = ["clean", "FGSM", "BIM", ""]
    expected = [names[[*flags, True].index(True)] for flags in torch.stack(broken, 1).tolist()]
    assert set(expected) == set(names)
    report = advnoise.evaluate(model, loader_of(images, labels), advnoise.Cascade(weak, strong))
    assert report.per_image["stage"].tolist() == expected
    assert report.survivors[-1] == ("BIM", expected.count(""))


def test_a_curve_remembers_the_stage_from_the_smaller_eps():
    model, images, labels = mislabelled()
    attack = advnoise.Cascade(advnoise.FGSM(eps=0.001), advnoise.BIM(eps=0.01))
    low, high = advnoise.evaluate(model, [(images, labels)], attack, eps=[0.006, 0.01]).values()
    broken = ~low.per_image["robust"]
    assert "BIM" in low.per_image["stage"]
    assert (high.per_image["stage"] == low.per_image["stage"])[broken].all()


def test_worst_case_names_its_rounds_among_images_that_were_wrong():
    model, images, labels = mislabelled(14)
    attack = advnoise.WorstCase(eps=0.006, effort=0.05)
    rows = advnoise.evaluate(model, [(images, labels)], attack, topk=1).per_image
    assert np.flatnonzero(rows["stage"] == "clean").tolist() == [0, 7]
    assert ((rows["stage"] == "") == rows["robust"]).all() and "round 1" in rows["stage"]


def test_queries_are_the_passes_that_the_model_saw():
    network, images, labels = mislabelled()
    model = Counting(network)
    with advnoise.speed(fuse=False):
        advnoise.evaluate(model, [(images, labels)], topk=1)
        examination, model.forward_only = model.forward_only - 30, 0
        rows = advnoise.evaluate(model, [(images, labels)], ATTACK, topk=1).per_image
    assert rows["queries"].sum() == model.with_gradient + model.forward_only - examination
    assert (rows["queries"][::7] == 1).all() and rows["queries"][rows["robust"]].min() > 10
    assert "queries" not in advnoise.evaluate(model, [images], lambda m, x, y: x).per_image


def test_failures_come_by_their_true_distance_from_the_boundary():
    model, images, labels = linear_problem(count=20)
    exact = (model(images).diff().abs().flatten() / model[1].weight.diff(dim=0).norm()).detach()
    attack = advnoise.FMN(norm="l2", steps=60)
    failures = advnoise.evaluate(model, loader_of(images, labels), attack).failures().per_image
    assert failures["distance"] == pytest.approx(exact.sort().values.numpy(), rel=0.02, abs=1e-4)
    assert failures["index"][0] == exact.argmin()


def test_classes_and_confusions():
    # The model answers with its input's largest entry, and the noise favours class 1.
    rows = torch.tensor([[0.9, 0.1, 0], [0.5, 0.4, 0], [0.5, 0.4, 0], [0, 0.4, 0.5], [0.6, 0, 0.1]])
    loader = [(rows, torch.tensor([0, 0, 0, 2, 2]))]
    report = advnoise.evaluate(torch.nn.Identity(), loader, torch.tensor([0, 0.2, 0]))
    by_class = [(c, r.clean_error[1], r.robust_accuracy[1]) for c, r in report.by_class().items()]
    assert by_class == [(2, 0.5, 0), (0, 0, 1 / 3)]
    assert report.confusions() == [(0, 1, 2), (2, 1, 1)]
    unbroken = report.select([0])
    assert unbroken.confusions() == [] and "0 images" in str(unbroken.failures())


def test_a_matrix_has_the_rows_of_each_cell():
    (first, images, labels), (second, *_) = small_problem(), small_problem(seed=1)
    attack, loader = advnoise.BIM(eps=0.02), DataLoader(images, 5, shuffle=True)
    table = advnoise.transfer.matrix({"a": first, "b": second}, loader, attack)
    cell = table.reports["a"]["b"]
    assert cell.per_image["prediction"].tolist() == second(attack(first, images)).argmax(1).tolist()
    assert cell.per_image["distance"] == pytest.approx(0.02, rel=1e-4)
    assert table.reports["a"]["a"].per_image["clean_prediction"].tolist() == labels.tolist()
    models = table.provenance["model"]
    assert cell.provenance["attack"]["source_model"] == models["a"] != models["b"]
    assert cell.provenance["model"] == models["b"]


def test_doubts_have_codes(problem):
    model, images, labels = problem
    assert advnoise.evaluate(model, [(images, labels)], ATTACK).doubts == []
    rounding = Wrapped(model, lambda x: (255 * x).round() / 255)
    with pytest.warns(advnoise.AdvnoiseWarning):
        curve = advnoise.evaluate(rounding, [(images, labels)], ATTACK, eps=[0, 0.01])
        shifted = advnoise.evaluate(model, [(images, (labels + 1) % 10)])
    assert [code for code, _ in curve.doubts] == ["zero_gradients"]
    assert curve[0.01].per_image["zero_gradient"].all()
    assert [doubt["code"] for doubt in shifted.summary()["doubts"]] == ["chance_accuracy"]


def test_the_bar_shows_the_running_robust_accuracy(capsys):
    model, images, labels = mislabelled()
    report = advnoise.evaluate(model, loader_of(images, labels), ATTACK, progress=True)
    assert (
        f"robust accuracy, top-1: {100 * report.robust_accuracy[1]:.1f} %"
        in capsys.readouterr().err
    )


@given(size=st.integers(1, 300_000), data=st.data())
def test_a_fingerprint_changes_with_any_bit(size, data):
    values = torch.zeros(size + 1, dtype=torch.uint8)[1:] if size % 2 else torch.zeros(size)
    other, bytes_ = values.clone(), values.nbytes
    assert tensors_fingerprint([values]) == tensors_fingerprint([other])
    other.view(torch.uint8)[data.draw(st.integers(0, bytes_ - 1))] = 1 << data.draw(
        st.integers(0, 7)
    )
    assert tensors_fingerprint([values]) != tensors_fingerprint([other])


def test_image_fingerprints_are_the_stated_sums():
    images = torch.rand(3, 2, 4, 4).contiguous(memory_format=torch.channels_last)
    factors = [int(word) | 1 for word in np.random.PCG64(0).random_raw(32)]
    for image, found in zip(images, image_fingerprints(images).tolist(), strict=True):
        words = image.flatten().view(torch.int32).tolist()
        total = sum(word * factor for word, factor in zip(words, factors, strict=True))
        assert found % 2**53 == total % 2**64 >> 11
