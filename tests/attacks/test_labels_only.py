"""RayS and CGBA, against the known boundary of a linear model."""

import math

import pytest
import torch

import advnoise
from advnoise.attacks.black_box.cgba import Arc, Chord
from advnoise.attacks.black_box.planes import LowFrequencies
from advnoise.backends.network import Probe
from advnoise.threat.norms import NORMS
from advnoise.threat.pixels import PixelSpace
from advnoise.threat.threat import Threat
from tests.helpers import linear_problem, loader_of, small_problem

BOTH = pytest.mark.parametrize("build", [advnoise.RayS, advnoise.CGBA])


def labelling(model):
    return lambda images: model(images).argmax(1)


def exact(model, images, dual):
    gap = model(images).detach().diff(dim=1)[:, 0].abs()
    return gap / model[1].weight.detach().diff(dim=0).norm(dual)


@pytest.mark.parametrize(
    ("attack", "dual", "slack"),
    [(advnoise.RayS(budget=600), 1, 1.02), (advnoise.CGBA(budget=1500), 2, 1.05)],
    ids=["RayS", "CGBA"],
)
def test_they_find_a_linear_models_distance(attack, dual, slack):
    model, images, labels = linear_problem(dtype=torch.float64)
    result = attack.run(labelling(model), images, labels)
    ratio = result.distance / exact(model, images, dual)
    assert result.success.all() and ratio.min() >= 1 and ratio.median() <= slack
    assert ratio.max() < 1.3


def test_rays_flips_the_papers_blocks_and_keeps_what_still_succeeds():
    model, images, labels = linear_problem(count=1, shape=(11,), dtype=torch.float64)
    seen = []
    advnoise.rays(lambda x: seen.append(x) or labelling(model)(x), images, labels, budget=120)
    changes = [x[0] - images[0] for x in seen if len(x) == 1][1:-1]
    blocks = [
        slice(at, at + size) for size in (11, 6, 3, 2, *[1] * 12) for at in range(0, 11, size)
    ]
    best, last, radius, kept = torch.ones(11).double(), torch.ones(11).double(), 1.0, 0
    for change in changes:
        crossed = labelling(model)(images + change) != labels
        if not torch.equal(change.sign(), last):
            last = best.clone()
            last[blocks.pop(0)] *= -1
            assert (
                torch.allclose(images + change, (images + radius * last).clamp(0, 1), atol=1e-9)
                or radius > 0.4
            )
            assert torch.equal(change.sign(), last)
            kept += int(crossed)
        if crossed:
            best, radius = last, change.abs().max().item()
    assert kept >= 3 and radius < 0.1


@pytest.mark.parametrize("algorithm", [Arc(30), Chord(40)], ids=["CGBA", "CGBA-H"])
def test_a_round_ends_where_geometry_says(algorithm):
    """The boundary is the line y = 0.6, met first 50 degrees off its normal."""
    origin, angle = torch.tensor([[0.5, 0.5]]).double(), math.radians(50)
    threat = Threat(origin, origin, torch.inf, NORMS["l2"], PixelSpace())
    boundary = origin + 0.1 * torch.tensor([[math.tan(angle), 1]], dtype=torch.float64)
    state = algorithm.init(threat, boundary, torch.tensor([[0.0, 1.0]]).double())
    for _ in algorithm.phases():
        crossed = (state.points[:, 1] > 0.6).double()
        state = algorithm.step(state, Probe(None, crossed, None), threat, None, None)
    left = angle / 2 if isinstance(algorithm, Chord) else 0
    assert state.points[0].tolist() == pytest.approx([0.5 + 0.1 * math.tan(left), 0.6])


def test_probes_are_orthonormal_and_of_low_frequency():
    from scipy.fft import dctn

    band = LowFrequencies.of(torch.zeros(1, 2, 8, 12).double(), 1 / 4)
    coefficients = band.draw(5)
    spectrum = torch.from_numpy(dctn(band.images(coefficients).numpy(), axes=(2, 3), norm="ortho"))
    assert torch.allclose(spectrum[..., :2, :3].flatten(1), coefficients)
    assert spectrum.square().sum().item() == pytest.approx(5)


def test_cgba_reaches_a_target_from_starts_that_noise_would_not_find():
    images, rows = torch.rand(4, 1, 6, 6) / 2, []

    def model(batch):
        rows.append(len(batch))
        return 2 * (batch.flatten(1)[:, :18].sub(0.7).abs().amax(1) < 0.1).long()

    with pytest.warns(advnoise.AdvnoiseWarning, match="no point.*4 of 4.*starts="):
        assert not advnoise.CGBA(target=2, budget=100).run(model, images).success.any()
    starts, rows = torch.stack([torch.full((1, 6, 6), v) for v in (0.4, 0.7, 1)]), []
    result = advnoise.CGBA(target=2, budget=600, starts=starts).run(model, images)
    assert (
        result.success.all()
        and (result.distance < 0.85 * (images - 0.7).flatten(1).norm(dim=1)).all()
    )
    assert sum(rows) == result.queries.sum() + 13 and result.queries.max() <= 600
    with pytest.raises(ValueError, match="starts has shape"):
        advnoise.cgba(model, images, target=2, starts=starts[0])
    # Another image of the batch serves as well, even one that evaluate has no work on.
    batch, attack = torch.cat([images, starts[1:2]]), advnoise.CGBA(target=2, budget=20)
    assert advnoise.evaluate(model, [batch], attack).target_rate == 1


@BOTH
def test_a_result_stands_clear_of_the_boundary(build):
    model, images, labels = linear_problem(count=64, shape=(2,), dtype=torch.float64)
    result = build(budget=300).run(labelling(model), images, labels)
    assert (labelling(model)(images.lerp(result.images, 1 - 9e-5)) != labels).all()


@BOTH
def test_scores_give_them_no_more_than_labels(build):
    model, images, labels = linear_problem(classes=4, dtype=torch.float64)
    runs = [build(budget=60, seed=0).run(one, images, labels) for one in (model, labelling(model))]
    assert (runs[0].distance / runs[1].distance - 1).abs().median() < 0.01


@BOTH
def test_they_work_on_the_grid_of_a_file(build):
    model, images, labels = small_problem()
    free, grid = (
        build(budget=300, seed=0, eight_bit=on).run(labelling(model), images, labels)
        for on in (False, True)
    )
    assert grid.success.all() and PixelSpace().on_grid(grid.images)
    assert (
        grid.distance.median()
        < 1.1 * free.distance.median() + (1 if build is advnoise.RayS else 8) / 255
    )


@pytest.mark.parametrize(("build", "dual"), [(advnoise.RayS, 1), (advnoise.CGBA, 2)])
def test_evaluate_breaks_the_breakable_and_stops_there(build, dual):
    model, images, labels = linear_problem(count=16)
    distance, rows = exact(model, images, dual), []
    eps = distance.median().item() * 0.999
    attack = advnoise.Cascade(build(budget=800, eps=eps, seed=0))
    report = advnoise.evaluate(
        lambda x: rows.append(len(x)) or labelling(model)(x), loader_of(images, labels), attack
    )
    assert (distance < eps / 1.2).sum() <= report.error[1].hits <= (distance < eps).sum()
    assert list(report.error) == [1] and sum(rows) < 0.8 * 16 * 800


def test_rays_refuses_a_target():
    with pytest.raises(ValueError, match="CGBA"):
        advnoise.RayS(target=1)
