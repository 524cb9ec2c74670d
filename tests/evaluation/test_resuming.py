"""A run that is cut short goes on to the same rows, and only under the same conditions."""

import json
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import advnoise
from advnoise.backends import planning
from advnoise.evaluation import resuming
from tests.evaluation.runs import ATTACK, Mortal, setting
from tests.helpers import Wrapped, small_problem, torchrun


def rows(report):
    return {k: v.tolist() for k, v in report.per_image.items() if not k.endswith("_file")}


def interrupt(out, lifetime=100, attack=ATTACK, **settings):
    with pytest.raises(KeyboardInterrupt):
        advnoise.evaluate(*setting(lifetime), attack, out=out, **settings)


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*.*") if path.name != ".lock"}


UNPOOLED = replace(ATTACK, mask=torch.ones(16, 16))


@pytest.mark.parametrize(
    ("attack", "share"), [(ATTACK, 0), (ATTACK, 0.3), (ATTACK, 0.8), (UNPOOLED, 0.5)]
)
def test_ctrl_c_at_any_point_gives_the_same_rows(attack, share, tmp_path, monkeypatch):
    # Gradients turn to 16 bits partway through, and must do so in the same part.
    monkeypatch.setattr(planning, "has_bfloat16", lambda _: True)
    monkeypatch.setattr(planning, "VALUES_THAT_REPAY", 1 << 18)
    settings = {"eps": [0.004, 0.008], "keep_images": True}
    first, loader = setting()
    whole = advnoise.evaluate(first, loader, attack, out=tmp_path / "whole", **settings)
    interrupt(tmp_path / "run", share * first.with_gradient // 1, attack, **settings)
    model, loader = setting()
    resumed = advnoise.evaluate(model, loader, attack, out=tmp_path / "run", **settings)
    assert [*map(rows, resumed.values())] == [*map(rows, whole.values())]
    assert torch.equal(resumed[0.008].images(), whole[0.008].images())
    assert model.with_gradient <= (1.1 - share * 2 / 3) * first.with_gradient


def test_a_finished_run_is_not_attacked_again_and_may_move(tmp_path):
    first = advnoise.evaluate(*setting(), ATTACK, out=tmp_path / "a", keep_images=True)
    images = first.images()
    (tmp_path / "a").rename(tmp_path / "b")
    assert torch.equal(advnoise.io.load_report(tmp_path / "b").images(), images)
    again = advnoise.evaluate(*setting(lifetime=1), ATTACK, out=tmp_path / "b", keep_images=True)
    assert rows(again) == rows(first) and again.provenance == first.provenance


def test_a_shuffle_without_a_seed_resumes_and_leaves_the_generator_free(tmp_path):
    attack = advnoise.BIM(eps=0.008, steps=4)
    interrupt(tmp_path, attack=attack)
    model, loader = setting(generator=torch.Generator().manual_seed(5))
    resumed = advnoise.evaluate(model, loader, attack, out=tmp_path)
    assert rows(resumed)["robust"] == rows(advnoise.evaluate(model, loader, attack))["robust"]


def test_a_stream_that_augments_resumes_with_a_seed(tmp_path):
    def stream(batches=12):
        for images, labels in [*setting(shuffle=False)[1]][:batches]:
            yield (images + 0.001 * torch.rand_like(images)).clamp(0, 1), labels

    def run(out, *length, lifetime=None):
        return advnoise.evaluate(setting(lifetime)[0], stream(*length), ATTACK, out=tmp_path / out)

    with pytest.raises(KeyboardInterrupt):
        run("run", lifetime=100)
    assert rows(run("run")) == rows(run("whole"))
    run("short", 2)
    for out, batches in (("run", 2), ("run", 11), ("short", 3)):
        with pytest.raises(ValueError, match="other data"):
            run(out, batches)


@pytest.mark.parametrize("damage", [b"", b'{"advnoise_format":1,"reports":[{"per_im', b"\0" * 99])
def test_a_torn_write_costs_only_its_part(damage, tmp_path):
    whole = advnoise.evaluate(*setting(), ATTACK, out=tmp_path, keep_images=True)
    images, parts = whole.images(), sorted(tmp_path.glob("rank-0/part-*.json"))
    for file in (parts[1], parts[-1], tmp_path / "report.json"):
        file.write_bytes(damage)
    parts[2].with_suffix(".safetensors").unlink()
    (draft := tmp_path / "rank-0" / f".{'a' * 32}.part").write_bytes(damage)
    advnoise.evaluate(*setting(), ATTACK, out=tmp_path, keep_images=True)
    mended = advnoise.io.load_report(tmp_path)
    assert rows(mended) == rows(whole) and torch.equal(mended.images(), images)
    assert not draft.exists()


def one_weight(model, loader):
    weight = model.network[-1].weight.data
    weight[3, 77] = weight[3, 77].nextafter(torch.tensor(9.0))


def one_pixel(model, loader):
    loader.dataset.tensors[0][-1, 0, 0, 0] += 1e-3


def one_label(model, loader):
    loader.dataset.tensors[1][-1] ^= 1


def hidden_step(model, loader):
    model.network.register_forward_hook(lambda module, inputs, logits: 2 * logits)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"attack": replace(ATTACK, steps=5)}, "attack"),
        ({"attack": None}, "attack"),
        ({"eps": 0.01}, "eps"),
        ({"seed": 1}, "seed"),
        ({"topk": 1}, "topk"),
        ({"keep_images": True}, "keep_images"),
        ({"loader": setting(batch_size=6)[1]}, "batch size"),
        (one_weight, "weights"),
        (one_pixel, "data"),
        (one_label, "data"),
        (hidden_step, "weights"),
    ],
)
def test_anything_else_is_refused_and_nothing_is_lost(change, named, tmp_path):
    interrupt(tmp_path, 40)
    before, (model, loader) = snapshot(tmp_path), setting()
    changes = change(model, loader) or {} if callable(change) else change
    with pytest.raises(ValueError, match=f"with other .*{named}"):
        advnoise.evaluate(model, **{"loader": loader, "attack": ATTACK} | changes, out=tmp_path)
    assert snapshot(tmp_path) == before


def test_a_streams_labels_and_a_functions_answers_are_checked(problem, tmp_path):
    model, images, labels = problem

    def run(network, labels):
        batches = zip(images.split(4), labels.split(4), strict=True)
        return advnoise.evaluate(lambda x: network(x), batches, ATTACK, out=tmp_path)

    assert rows(run(model, labels)) == rows(run(model, labels))
    with pytest.raises(ValueError, match="other weights"):
        run(small_problem(seed=1)[0], labels)
    with pytest.raises(ValueError, match="other data"):
        run(model, torch.cat([labels[:-1], labels[-1:] ^ 1]))


def test_a_call_that_failed_at_once_does_not_claim_the_folder(problem, tmp_path):
    with pytest.raises(ValueError, match="k=20"):
        advnoise.evaluate(problem[0], [problem[1:]], topk=20, out=tmp_path)
    assert advnoise.evaluate(problem[0], [problem[1:]], out=tmp_path).count == 12


def test_someone_elses_report_is_left_alone(problem, tmp_path):
    (tmp_path / "report.json").write_text("mine")
    with pytest.raises(FileExistsError):
        advnoise.evaluate(problem[0], [problem[1:]], out=tmp_path)
    assert snapshot(tmp_path) == {tmp_path / "report.json": b"mine"}


def test_a_second_call_cannot_enter_a_folder_in_use(problem, tmp_path, monkeypatch):
    monkeypatch.setattr(resuming, "LOCK_SECONDS", 0)

    def stream():
        yield problem[1:]
        with pytest.raises(BlockingIOError, match="Another process"):
            advnoise.evaluate(*setting(), out=tmp_path)
        yield problem[1:]

    advnoise.evaluate(problem[0], stream(), out=tmp_path)
    assert advnoise.io.load_report(tmp_path).count == 24


def test_kill_9_gives_the_same_rows(tmp_path):
    command = [sys.executable, "-m", "tests.evaluation.runs", tmp_path, "killed"]
    assert subprocess.run(command, cwd=Path(__file__).parents[2]).returncode == -signal.SIGKILL
    state = json.loads((tmp_path / "run" / "rank-0" / "run.json").read_text())
    model, loader = setting()
    resumed = advnoise.evaluate(model, loader, ATTACK, out=tmp_path / "run")
    assert rows(resumed) == rows(advnoise.io.load_report(tmp_path / "whole, killed"))
    assert resumed.provenance["started"] == state["started"] and model.with_gradient < 150


def test_kill_9_of_one_rank_gives_the_same_rows(tmp_path):
    assert "SIGKILL" in torchrun("tests.evaluation.runs", tmp_path, "killed").stderr
    assert not (tmp_path / "run" / "report.json").exists()
    with pytest.raises(ValueError, match="other ranks"):
        advnoise.evaluate(*setting(), ATTACK, out=tmp_path / "run")
    run = torchrun("tests.evaluation.runs", tmp_path, "resumed")
    assert run.returncode == 0, run.stderr
    resumed, whole = (advnoise.io.load_report(tmp_path / one) for one in ("run", "whole, killed"))
    assert rows(resumed) == rows(whole) and rows(whole)["index"] == [*range(48)]
    assert rows(whole)["label"] == small_problem(count=48)[2].tolist()


def test_an_export_resumes_to_the_same_files(tmp_path):
    network, images, labels = small_problem()
    paths = [tmp_path / "in" / str(y) / f"{row}.png" for row, y in enumerate(labels.tolist())]
    advnoise.io.save_images(images, paths)
    originals = advnoise.data.ImageFolder(tmp_path / "in", network)

    def export(out, lifetime=None, attack=ATTACK):
        model.with_gradient, model.lifetime = 0, lifetime
        return advnoise.attack_folder(model, originals, attack, tmp_path / out, batch_size=3)

    def files(out):
        return {path.name: content for path, content in snapshot(tmp_path / out / "images").items()}

    model = Mortal(network)
    whole = export("whole")
    with pytest.raises(KeyboardInterrupt):
        export("run", lifetime=30)
    with pytest.raises(ValueError, match="other attack"):
        export("run", attack=replace(ATTACK, eps=0.02))
    (tmp_path / "run" / "images" / f".{'a' * 32}.part").touch()
    resumed = export("run")
    assert model.with_gradient == 6 * ATTACK.steps
    assert rows(resumed) == rows(whole) and files("run") == files("whole")
    saved = torch.stack([*map(advnoise.data.read_image, resumed.per_image["saved_file"])])
    assert network(saved).argmax(1).tolist() == rows(resumed)["prediction"]
    assert rows(resumed)["file"] == [*map(str, originals.paths)]
    for occupied in ("run", "whole/images"):
        with pytest.raises(FileExistsError, match="not empty"):
            export(occupied)


@pytest.mark.filterwarnings("ignore:The model is randomised")
def test_a_randomised_model_resumes_to_the_same_rows(tmp_path):
    def run(out, lifetime=None):
        model, loader = setting(lifetime)
        noisy = Wrapped(model, lambda x: x + 0.01 * torch.randn_like(x))
        return advnoise.evaluate(noisy, loader, ATTACK, out=tmp_path / out)

    with pytest.raises(KeyboardInterrupt):
        run("run", 100)
    assert rows(run("run")) == rows(run("whole"))


@pytest.mark.parametrize("holder", ["global", "dict", "attack"])
def test_a_function_that_reads_another_eps_is_refused(holder, problem, tmp_path):
    def attack_with(eps):
        options, inner = {"eps": eps}, advnoise.FGSM(eps=eps)
        return {
            "global": eval("lambda *batch: fgsm(*batch, eps=e)", {"fgsm": advnoise.fgsm, "e": eps}),
            "dict": lambda *batch: advnoise.fgsm(*batch, **options),
            "attack": lambda *batch: inner(*batch),
        }[holder]

    def rate(eps):
        return advnoise.evaluate(problem[0], [problem[1:]], attack_with(eps), out=tmp_path)

    assert rate(0.001) == rate(0.001)
    with pytest.raises(ValueError, match="attack"):
        rate(0.1)
