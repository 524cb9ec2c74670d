"""The study: its splits, its files, and resuming."""

import pytest
from torch.utils.data import TensorDataset

import advnoise
from advnoise.experiment.run import _splits
from tests.helpers import Counting, Wrapped, small_problem

SMALL = {"sizes": (12, 6, 6), "epochs": 2, "starts": 2, "batch_size": 6}


@pytest.fixture
def parts():
    model, images, labels = small_problem(count=30)
    return TensorDataset(images, labels), model


def test_splits_are_seeded_and_disjoint():
    fit, validation, test = _splits(50, (20, 10, 15), seed=1)
    assert len({*fit, *validation, *test}) == 45 and _splits(50, (20, 10, 15), 1)[2] == test
    assert _splits(50, (20, 10, 15), 2)[0] != fit
    with pytest.raises(ValueError, match="50 images"):
        _splits(50, (4000, 1000, 45_000), 0)


def test_a_killed_study_resumes_to_the_same_result(parts, tmp_path):
    images, model = parts

    def die(logits):
        raise KeyboardInterrupt

    whole = advnoise.experiment.study(
        images, tmp_path / "whole", {"alexnet": Wrapped(model), "b/c": Wrapped(model)}, **SMALL
    )
    with pytest.raises(KeyboardInterrupt):
        advnoise.experiment.study(
            images,
            tmp_path / "cut",
            {"alexnet": Wrapped(model), "b/c": Wrapped(model, after=die)},
            **SMALL,
        )
    networks = {"alexnet": Counting(model), "b/c": Counting(model)}
    resumed = advnoise.experiment.study(images, tmp_path / "cut", networks, **SMALL)

    assert [network.with_gradient for network in networks.values()] == [0, 2 * 2 * 12]
    assert resumed.records() == whole.records() and resumed.histories == whole.histories
    assert "(98.7 / 96.2)" in (tmp_path / "cut" / "tables.txt").read_text()
    assert {"figure1.png", "figure2.png", "results.csv"} <= {
        p.name for p in (tmp_path / "cut").iterdir()
    }


def test_other_settings_images_or_weights_are_refused(parts, tmp_path):
    images, model = parts
    advnoise.experiment.study(images, tmp_path, {"net": model}, **SMALL)
    flipped = TensorDataset(images.tensors[0].flip(0), images.tensors[1].flip(0))
    for data, network, changes, named in (
        (images, model, {"eps": 0.01}, "eps"),
        (flipped, model, {}, "images"),
        (images, small_problem(seed=1)[0], {}, "networks"),
    ):
        with pytest.raises(ValueError, match=f"other {named}"):
            advnoise.experiment.study(data, tmp_path, {"net": network}, **SMALL | changes)


def test_a_folder_with_other_files_is_left_alone(parts, tmp_path):
    (tmp_path / "results.csv").write_text("mine")
    with pytest.raises(FileExistsError):
        advnoise.experiment.study(parts[0], tmp_path, {"net": parts[1]}, **SMALL)
    assert (tmp_path / "results.csv").read_text() == "mine"
