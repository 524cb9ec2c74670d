"""Two real processes give what one does."""

from pathlib import Path

import pytest
import torch

import advnoise
from tests.helpers import loader_of, small_problem, torchrun
from tests.ranks import ATTACK, rows
from tests.sharings import COUNT, REFUSED


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    advnoise.io.save_images(small_problem()[1], [folder / "in" / f"{n:02}.png" for n in range(12)])
    run = torchrun("tests.ranks", folder)
    assert run.returncode == 0, run.stderr
    return [torch.load(folder / f"{rank}.pt") for rank in (0, 1)]


@pytest.fixture(scope="module")
def sharings(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sharings")
    (folder / "files" / "class").mkdir(parents=True)
    for number in range(COUNT):
        (folder / "files" / "class" / f"{number}.txt").touch()
    run = torchrun("tests.sharings", folder)
    assert run.returncode == 0, run.stderr
    return [torch.load(folder / f"{rank}.pt") for rank in (0, 1)]


@pytest.fixture
def alone():
    model, images, labels = small_problem(count=101)
    return model, loader_of(images, labels)


def test_any_sharding_gives_the_single_process_report(ranks, alone):
    expected = advnoise.evaluate(*alone, ATTACK).records()
    assert [
        name for rank in ranks for name, found in rank["reports"].items() if found != expected
    ] == []
    assert len(ranks[0]["reports"]) == 10


def test_the_rows_of_all_ranks_are_those_of_one_process(ranks, alone):
    expected, found = rows(advnoise.evaluate(*alone, ATTACK)), dict(ranks[0]["rows"])
    assert found == ranks[1]["rows"]
    export = found.pop("export")
    assert [Path(file).stem for file in export["file"]] == [f"{n:02}" for n in range(12)]
    saved = torch.stack([*map(advnoise.data.read_image, export["saved_file"])])
    assert alone[0](saved).argmax(1).tolist() == export["prediction"]
    indexed = [name for name, columns in found.items() if "index" in columns]
    assert indexed == ["padded", "dropping", "same", "shuffled"]
    for name, columns in found.items():
        keys = ["index"] * (name in indexed) + ["fingerprint", "clean_prediction", "robust"]
        first, second = (sorted(zip(*map(c.get, keys), strict=True)) for c in (columns, expected))
        assert first == second, name


def test_each_image_is_seen_once_or_every_rank_refuses(sharings):
    wrong = {}
    for name, (_, expected) in sharings[0]["seen"].items():
        parts = [rank["seen"][name][0] for rank in sharings]
        if any(isinstance(part, str) for part in parts):
            right = parts == [expected] * len(parts) == [REFUSED] * len(parts)
        else:
            numbers = sorted(number for part in parts for number in part)
            right = numbers == expected or len(numbers) == len(set(numbers)) == expected
        if not right:
            wrong[name] = parts
    assert wrong == {}


def test_nothing_is_read_twice_where_the_division_is_stated(sharings):
    assert [rank["reads"] for rank in sharings] == [[0, 0]] * 2


def test_comparing_leaves_the_global_generators_alone(sharings):
    assert all(rank["untouched"] for rank in sharings)


def test_a_rank_waits_longer_than_the_jobs_timeout(sharings):
    assert [rank["late"] for rank in sharings] == [2, 2]


def test_a_misspelt_value_is_refused_in_one_process_too(alone):
    with pytest.raises(ValueError, match="'shards'"):
        advnoise.evaluate(*alone, distributed="sharded")


def test_the_matrix_divides_its_work(ranks, alone):
    expected = advnoise.transfer.matrix({"net": alone[0]}, alone[1], ATTACK).error[1].tolist()
    assert [rank["matrix"] for rank in ranks] == [expected] * 2
    assert [rank["attacked"] for rank in ranks] == [51, 50]


def test_every_rank_ends_with_the_same_strong_noise(ranks, alone):
    assert all(torch.equal(ranks[0][name], ranks[1][name]) for name in ("noise", "paper"))
    assert ranks[0]["study"] == ranks[1]["study"] and ranks[0]["study"][0]["count"] == 7
    single = advnoise.universal_noise(*alone, budget=400, seed=0)
    shared, single = (
        advnoise.evaluate(*alone, noise).error[1] for noise in (ranks[0]["noise"], single)
    )
    assert shared > single - 0.08


@pytest.mark.parametrize("name", ["padded", "first rank empty"])
def test_deepfool_noise_goes_through_every_image_once(name, ranks):
    (noise, first, rate), (other, second, _) = (rank["deepfool"][name] for rank in ranks)
    assert sorted(first + second) == [*range(7)] and torch.equal(noise, other)
    model, *batch = small_problem(count=7)
    assert rate == advnoise.evaluate(model, [batch], noise).fooling_rate > 0


def test_training_under_ddp_matches_the_reference_loop(ranks):
    for rank in ranks:
        torch.testing.assert_close(rank["ours"], rank["by hand"])
    for run, name in (("two passes", "module.0.weight"), ("layer", "module.0.noise")):
        assert torch.equal(ranks[0][run][name], ranks[1][run][name]) and ranks[0][run][name].any()


def test_a_failing_rank_ends_the_job_with_its_error(tmp_path):
    run = torchrun("tests.ranks", tmp_path, "fail")
    assert run.returncode != 0 and "ZeroDivisionError" in run.stderr
