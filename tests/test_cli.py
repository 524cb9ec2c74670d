"""The command, from files to files."""

import json
import os
import shlex
import signal
import subprocess
import sys
from dataclasses import fields
from functools import partial
from itertools import count

import pytest
import timm
import torch
from torch.utils.data import DataLoader

import advnoise
from advnoise import cli
from advnoise.cli.options import Method
from tests.data.files import lay_out
from tests.helpers import Wrapped, error, small_network, small_problem, smooth_images, torchrun
from tests.test_own_models import save_clip

MODEL = "tests.helpers:small_network"


@pytest.fixture
def files(tmp_path):
    model, images, labels = small_problem()
    names = [f"{index:02}.png" for index in range(12)]
    names[1] = "00.bmp"  # would share 00.png's output
    advnoise.io.save_images(images, [tmp_path / "in" / name for name in names])
    rows = "".join(f"{name},{label}\n" for name, label in zip(names, labels.tolist(), strict=True))
    (tmp_path / "in" / "labels.csv").write_text(f"file,label\n{rows}")
    (tmp_path / "classes.txt").write_text("\n".join(f"kind {index}" for index in range(10)))
    torch.save(model.state_dict(), tmp_path / "net.pt")
    return [tmp_path / "in", "-m", MODEL, "--weights", tmp_path / "net.pt", "--device", "cpu"]


@pytest.fixture
def run(monkeypatch, capsys):
    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["advnoise", *map(str, arguments)])
        with pytest.raises(SystemExit) as ending:
            cli.main()
        output = capsys.readouterr().out
        return ending.value.code or output

    return call


def rate(output, rating="error", **where):
    wanted = {"rating": rating} | where
    return next(r["rate"] for r in json.loads(output)["records"] if wanted.items() <= r.items())


def test_help_and_import_load_nothing_heavy():
    script = (
        "import sys, advnoise.cli; assert 'torch' not in sys.modules;"
        "from advnoise import *;"
        "assert not {'matplotlib', 'timm', 'transformers'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_evaluate_matches_the_python_call(run, files, problem):
    model, images, labels = problem
    expected = advnoise.evaluate(model, [(images, labels)], advnoise.BIM(eps=2 / 255)).error[1]
    assert 0 < rate(run("evaluate", *files, "-a", "bim", "--eps", "2/255", "--json")) == expected
    assert rate(run("evaluate", *files, "--json")) == 0
    assert rate(run("evaluate", *files, "--eps", "0", "--eps", "0.1", "--json"), eps=0.1) == 1


def test_evaluate_runs_under_torchrun(run, files):
    arguments = ["evaluate", *files, "-a", "bim", "--eps", "2/255", "--json"]
    assert torchrun("advnoise", *arguments).stdout == run(*arguments)


def test_attack_reports_the_saved_pixels(run, files, tmp_path, problem):
    arguments = [
        "attack",
        *files,
        "--eps",
        "0.03",
        "--out",
        tmp_path / "out",
        "--classes",
        tmp_path / "classes.txt",
    ]
    output = run(*arguments, "--target", "Kind 3", "--json")
    before, after = (advnoise.data.ImageFolder(tmp_path / name) for name in ("in", "out/images"))
    assert [path.name for path in after.paths[:2]] == ["00-2.png", "00.png"] and len(after) == 12
    images, labels = torch.stack([image for image, _ in after]), torch.tensor(after.labels)
    assert (images[2:] - torch.stack([image for image, _ in before])[2:]).abs().max() <= 0.03
    assert rate(output) == pytest.approx(error(problem[0], images, labels))
    assert rate(output, "target_rate") == pytest.approx(1 - error(problem[0], images, 3))
    assert [path.name for path in (tmp_path / "out" / "pictures").iterdir()] == ["00.png"]
    assert "not empty" in run(*arguments)


def test_a_noise_goes_from_universal_to_evaluate_and_transfer(run, files, tmp_path):
    noise = tmp_path / "noise.safetensors"
    fitted = rate(
        run("universal", *files, "--budget", 50, "--out", noise, "--test", files[0], "--json")
    )
    assert advnoise.io.load_noise(noise).source == MODEL and fitted > 0.5
    assert rate(run("evaluate", *files, "--noise", noise, "--json")) == fitted
    assert rate(run("transfer", *files, "--noise", noise, "--json")) == fitted
    assert "(random noise)" in run("transfer", *files, "--fit", files[0], "--budget", 10)
    assert "exists already" in run("universal", *files, "--out", noise)


@pytest.fixture
def many(files, tmp_path, problem):
    """Enough images to hold some out, without labels."""
    paths = [tmp_path / "many" / f"{index}.png" for index in range(80)]
    advnoise.io.save_images(smooth_images(80, 16), paths)
    return [tmp_path / "many", *files[1:]]


@pytest.mark.parametrize("command", [["universal"], ["patch", "--patch-size", 8]], ids=str)
def test_a_fit_prints_its_held_out_score(run, many, tmp_path, problem, command):
    arguments = [*command, *many, "--budget", 400, "--target", 3, "--out"]
    build = (
        advnoise.UniversalNoise if len(command) == 1 else partial(advnoise.UniversalPatch, size=8)
    )
    loader = DataLoader(advnoise.data.ImageFolder(many[0]), 32)
    score = build(budget=400, target=3, seed=0).run(problem[0], loader).score
    assert f"It {score}." in run(*arguments, tmp_path / "a.safetensors")
    output = run(*arguments, tmp_path / "b.safetensors", "--json", "--test", many[0])
    assert json.loads(output)["score"] == score._asdict() and rate(output) > 0


def test_a_patch_goes_from_its_command_to_evaluate_and_transfer(run, files, tmp_path):
    file, picture = tmp_path / "patch.safetensors", tmp_path / "patch.png"
    arguments = ["patch", *files, "--patch-size", 8, "--target", 3, "--position", 2, 4]
    output = run(*arguments, "--budget", 200, "--out", file, "--test", files[0], "--json")
    saved, drawn = map(advnoise.io.load_patch, (file, picture))
    assert torch.allclose(saved.pixels, drawn.pixels) and drawn.shape == (3, 8, 8)
    assert drawn.target == 3 and drawn.placement.position == (2, 4)
    assert (fitted := rate(output, "target_rate")) > 0.5
    for command in ("evaluate", "transfer"):
        assert rate(run(command, *files, "--patch", picture, "--json"), "target_rate") == fitted
        assert "--eps has no effect" in run(command, *files, "--patch", picture, "--eps", 0.1)
    file.unlink()
    assert "patch.png exists already" in run(*arguments, "--out", file)
    assert "Lossy" in run(*arguments, "--out", tmp_path / "patch.jpg")


def test_evaluate_resumes_and_keeps_images(run, files, tmp_path, problem, monkeypatch):
    arguments = ["evaluate", *files, "--out", tmp_path / "run", "--keep-images", "--json", "--eps"]
    output = run(*arguments, "2/255")
    report = advnoise.io.load_report(tmp_path / "run")
    labels = torch.from_numpy(report.per_image["label"])
    assert 0 < rate(output) == pytest.approx(error(problem[0], report.images(), labels))
    monkeypatch.setattr(advnoise.PGD, "answer", lambda *_: pytest.fail("It attacked again."))
    assert run(*arguments, "2/255") == output
    assert "holds a run with other" in run(*arguments, "3/255")


@pytest.mark.filterwarnings("ignore::advnoise.AdvnoiseWarning")
def test_evaluate_is_a_gate(run, files, many, monkeypatch, problem):
    arguments = ["evaluate", *files, "-a", "bim", "--eps", 0, "--eps", "2/255", "--json"]
    output = run(*arguments)
    robust = round(12 * rate(output, "robust_accuracy", eps=2 / 255))
    assert 0 < robust < 12 and run(*arguments, "--fail-under", f"{robust}/12") == output
    assert run(*arguments, "--fail-under", f"{robust + 1}/12") == 3
    assert run("evaluate", *many, "--eps", 0, "--fail-under", 0) == 3
    rounding = Wrapped(problem[0], lambda images: (255 * images).round() / 255)
    monkeypatch.setattr(advnoise.models, "load", lambda *_, **__: rounding)
    assert rate(run(*arguments), "robust_accuracy", eps=2 / 255) == 1
    assert run(*arguments, "--fail-under", 0.5) == 3


def test_audit_takes_a_sample_and_its_page_has_the_command(run, files, tmp_path):
    page = tmp_path / "an audit" / "report.html"
    arguments = ["audit", *files, "--eps", "32/255", "--out", page.parent, "--limit", 7, "--json"]
    output = run(*arguments, "--fail-under", 0)
    rows = advnoise.io.load_report(page.parent)[32 / 255].per_image
    assert len(rows["index"]) == 7 and rows["index"].max() > 6 and "of 12" in page.read_text()
    assert run(*shlex.split(json.loads(output)["command"])[1:]) == output
    assert run(*arguments, "--fail-under", 0.5) == 3 and ">Failed<" in page.read_text()


def test_audit_runs_under_torchrun(many, tmp_path):
    arguments = ["--eps", "32/255", "--limit", 20, "--budget", 16, "--batch-size", 5, "--json"]
    output = torchrun("advnoise", "audit", *many, *arguments, "--out", tmp_path / "out").stdout
    counts = {row["change"]: row["count"] for row in json.loads(output)["records"]}
    assert counts == {"attack": 20, "random noise": 10, "universal noise": 10}
    assert "in 2 processes" in (tmp_path / "out" / "report.html").read_text()


@pytest.mark.parametrize(
    "command", ["demo", "audit", "attack", "universal", "patch", "evaluate", "study"]
)
@pytest.mark.parametrize("place", ["net.pt/out.png", "net.pt/new/out.png", f"new/{'x' * 300}.png"])
def test_an_output_is_checked_before_the_work(run, files, tmp_path, monkeypatch, command, place):
    monkeypatch.setattr(advnoise.models, "load", lambda *_, **__: pytest.fail("The work began."))
    given = {"demo": [], "patch": [*files, "--patch-size", 4], "study": files[:3]}
    arguments = given.get(command, [*files, "--eps", 0.1])
    assert "cannot be written" in run(command, *arguments, "--out", tmp_path / place)
    assert not (tmp_path / "new").exists()


def test_the_demo_needs_a_pictures_name(run, tmp_path):
    assert "is a folder" in run("demo", "--out", tmp_path)
    assert "Use .png" in run("demo", "--out", tmp_path / "picture.txt")


@pytest.fixture
def unhandled():
    """Without a handler of the command's, a signal fails the test and does not end pytest."""

    def handler(*_):
        pytest.fail("The command did not handle the signal.")

    before = {number: signal.signal(number, handler) for number in (signal.SIGINT, signal.SIGTERM)}
    yield handler
    for number, previous in before.items():
        signal.signal(number, previous)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=lambda number: number.name)
@pytest.mark.parametrize("stop_at", [30, None], ids=["fitting", "saving"])
def test_a_signal_saves_the_noise(run, files, tmp_path, monkeypatch, unhandled, number, stop_at):
    model, passes, save = small_problem()[0], count(), advnoise.io.save_noise

    def stop(*_):
        if next(passes) == stop_at:
            os.kill(os.getpid(), number)

    def stop_and_save(*arguments, **options):
        os.kill(os.getpid(), number)  # as when torchrun passes the first one on
        save(*arguments, **options)

    model.register_forward_hook(stop)
    monkeypatch.setattr(advnoise.models, "load", lambda *_, **__: model)
    monkeypatch.setattr(advnoise.io, "save_noise", stop_and_save)
    out, budget = tmp_path / "noise.safetensors", 100_000 if stop_at else 10
    assert run("universal", *files, "--budget", budget, "--out", out) == 128 + number
    assert advnoise.io.load_noise(out).noise.any() and signal.getsignal(number) is unhandled


@pytest.mark.filterwarnings("ignore::advnoise.AdvnoiseWarning")
def test_study(run, files, tmp_path, monkeypatch):
    monkeypatch.setattr(
        advnoise.models,
        "load",
        lambda *_, **__: advnoise.models.Preprocessed(small_problem()[0], size=16),
    )
    output = run(
        "study", files[0], "-m", "net", "--out", tmp_path / "s", "--sizes", 4, 4, 4, "--epochs", 1
    )
    assert "Table 3" in output and (tmp_path / "s" / "figure1.png").exists()


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        (["--eps", "8"], "8/255"),
        (["-a", "pgd"], "--eps 8/255"),
        (["--keep-images"], "without --out"),
        (["--fail-under", "50"], "such as 0.5"),
        (["--noise", "a", "--patch", "b"], "--patch has no effect"),
        (["--steps", "3"], "--steps has no effect"),
        (["-a", "square", "--eps", "0.1", "--loss", "ce"], "no --loss"),
        (["--labels", "nowhere.csv"], "nowhere.csv"),
        (["-m", "tests.helpers:nothing"], "nothing"),
        (["--eps", "0.1", "--target", "shark"], "class index"),
    ],
)
def test_an_error_is_short_and_names_the_fix(run, files, extra, message):
    text = run("evaluate", *files, *extra)
    assert text.startswith("Error: ") and message in text and text.count("\n") <= 1


@pytest.mark.filterwarnings("ignore::advnoise.AdvnoiseWarning")
@pytest.mark.parametrize("command", ["evaluate", "attack", "transfer", "universal"])
def test_imagenet_a_is_scored_on_its_own_classes(run, command, tmp_path, monkeypatch):
    model = small_network(classes=1000)
    bias = [*model.parameters()][-1].data
    bias[0], bias[6] = 200, 100  # a tench, which ImageNet-A lacks, and then a stingray
    monkeypatch.setattr(advnoise.models, "load", lambda *_, **__: model)
    folder = lay_out(tmp_path / "imagenet-a", "n01498041/a.png", "n01498041/b.png")
    out = ["--out", tmp_path / "out"]
    extra = {"attack": out, "universal": [*out, "--budget", 4, "--test", folder]}.get(command, [])
    output = run(command, folder, "-m", "net", "--eps", "1/255", "--json", *extra)
    assert rate(output) == 0


def test_version_and_traceback(run, files):
    assert run("--version") == f"advnoise {advnoise.__version__}\n"
    for arguments in (["--traceback", "evaluate", *files], ["evaluate", *files, "--traceback"]):
        with pytest.raises(ValueError, match="--steps has no effect"):
            run(*arguments, "--steps", 3)


@pytest.fixture
def normalised(files, tmp_path, problem):
    """The same classifier with weights for other images, and a file that builds it."""
    model = problem[0]
    with torch.no_grad():
        model[0].weight /= torch.tensor([4, 4, 5]).view(3, 1, 1)
    torch.save(model.state_dict(), tmp_path / "other.pt")
    (tmp_path / "my net.py").write_text("from tests.helpers import small_network as build")
    return [files[0], "-m", f"{tmp_path / 'my net.py'}:build", "--weights", tmp_path / "other.pt"]


@pytest.mark.parametrize(
    "std",
    [["0.25,0.25,1/5"], ["0.25", "0.25", "0.2"], ["[0.25,", "0.25,", "0.2]"], ["(.25, .25, .2)"]],
    ids=" ".join,
)
@pytest.mark.parametrize("command", ["evaluate", "transfer"])
def test_a_builder_gets_its_mean_and_std(run, normalised, command, std):
    arguments = [command, *normalised, "-a", "fgsm", "--eps", 0, "--json"]
    assert "normalises nothing" in run(*arguments)
    assert rate(run(*arguments, "--std", *std, "--mean", 0), "clean_error") == 0


def test_fine_tuned_weights_are_scored_on_their_class_folders(run, tmp_path):
    network = timm.create_model("test_resnet", num_classes=2).eval()
    network.fc.bias.data = torch.tensor([100.0, 0])
    torch.save(network.state_dict(), tmp_path / "pets.pt")
    (tmp_path / "classes.txt").write_text("dog\ncat\n")
    folder = lay_out(tmp_path / "pets", "cat/a.png", "cat/b.png", "cat/c.png", "dog/a.png")
    arguments = [folder, "-m", "test_resnet", "--weights", tmp_path / "pets.pt", "--size", 32]
    assert rate(run("evaluate", *arguments, "--json")) == 0.25
    assert (
        rate(run("evaluate", *arguments, "--classes", tmp_path / "classes.txt", "--json")) == 0.75
    )


@pytest.mark.filterwarnings("ignore:.*gives one answer")  # as this random CLIP does
def test_transfer_gives_each_model_the_options_that_apply_to_it(run, files, tmp_path):
    clip = save_clip(tmp_path / "clip")
    arguments = ["transfer", *files, "-m", clip, "--classes", tmp_path / "classes.txt", "--json"]
    arguments += ["-a", "square", "--eps", 0, "--budget", 3, "--mean", 0, "--std", 1]
    with pytest.warns(advnoise.AdvnoiseWarning, match="chance"):
        output = run(*arguments, "--weights", "-", "--prompt", "a {}")
    assert rate(output, "clean_error", target=f"{MODEL} ({files[4]})") == 0
    assert "where the class's name goes" in run(*arguments, "--prompt", "a")
    assert "once for each" in run(*arguments, "--weights", "-", "--weights", "-")
    assert "--prompt has no effect" in run("transfer", *files, "--eps", 0, "--prompt", "a {}")


def test_every_attack_of_the_package_can_be_chosen():
    exported = {name: getattr(advnoise, name) for name in advnoise.__all__}
    attacks = {
        name
        for name, one in exported.items()
        if isinstance(one, type) and issubclass(one, advnoise.Attack)
    }
    attacks.add("TransferAttack")
    assert attacks - {"Attack", "Cascade", "Custom", "Restarts"} == set(Method.__members__)


@pytest.mark.filterwarnings("ignore::advnoise.AdvnoiseWarning")
@pytest.mark.parametrize("method", Method, ids=lambda method: method.value)
def test_every_attack_runs_with_its_norm_and_effort(run, files, problem, method):
    home = advnoise.transfer if method.name == "TransferAttack" else advnoise
    build, model = getattr(home, method.name), problem[0]
    loader = DataLoader(advnoise.data.ImageFolder(files[0], model), 32)
    norm = build.norms[0 if method.name == "OnePixel" else -1]
    eps = {"linf": 0.05, "l2": 1, "l1": 10, "l0": 8}[norm]
    if method.name in ("AutoAttack", "WorstCase"):
        eps *= 8  # they end once every image is broken
    settings, known = {"norm": norm, "eps": eps}, {field.name for field in fields(build)}
    if "budget" in known:
        settings["budget"] = 120
    elif "steps" in known:
        settings["steps"] = 5
    options = [word for name, value in settings.items() for word in (f"--{name}", value)]
    output = run("evaluate", *files, "-a", method.value.upper(), *options, "--topk", 1, "--json")
    expected = advnoise.evaluate(model, loader, build(**settings), topk=1, seed=0)
    assert rate(output) == expected.error[1]
