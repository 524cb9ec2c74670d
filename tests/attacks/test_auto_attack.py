"""AutoAttack does the reference's work, and says when its gradients were of no use."""

import math

import pytest
import torch

import advnoise
from advnoise.attacks import rivals
from advnoise.attacks.auto_attack import AutoAttack
from tests.attacks.test_iterates import setting, visits
from tests.helpers import Counting, Wrapped, linear_problem, small_problem


class BriefAutoAttack(AutoAttack):
    _steps, _rivals, _queries = 3, 2, 6


def test_a_robust_image_gets_all_the_references_passes():
    model, images, labels = linear_problem(classes=12, count=2)
    model = Counting(model)
    with advnoise.speed(fuse=False):
        report = advnoise.evaluate(model, [(images, labels)], AutoAttack(eps=1e-6), topk=1)
    assert report.survivors == (("APGD-CE", 2), ("APGD-T", 2), ("FAB-T", 2), ("Square", 2))
    assert 0 <= model.with_gradient - 2 * (100 + 900 + 900) < 20
    assert 0 <= model.forward_only - 2 * (10 + 900 + 5001) < 100


def test_squares_follow_the_schedule_of_ten_thousand_queries():
    class Squares(BriefAutoAttack):
        _queries = 250

    model, images, labels = setting(frequency=6, lead=30)
    seen = visits(Squares(eps=0.05), model, images, labels)[0, -252:-1]  # the last judges it
    kept, sides = seen[0], []
    margin = lambda x: (z := model(x[None])[0])[1:].max() - z[0]  # noqa: E731
    for point in seen[1:]:
        changed = ((point - kept).abs() > 1e-9).nonzero()
        sides.append((changed.amax(0) - changed.amin(0) + 1)[1:].max().item())
        kept = point if margin(point) >= margin(kept) else kept
    for halvings, (first, last) in enumerate([(0, 11), (11, 51), (51, 201), (201, 250)]):
        assert max(sides[first:last]) == round(math.sqrt(80 / 2**halvings))


def test_apgd_starts_and_steps_as_the_reference_code_does():
    reference = pytest.importorskip("pyautoattack.autopgd_base")

    class Steps(BriefAutoAttack):
        _steps = 100

    model, images, labels = setting(frequency=2, lead=12)
    model, images = model.float(), (10 * images - 4.5).clamp(0, 1).float()
    seen = visits(Steps(eps=0.5, norm="l2"), model, images, labels)
    ours = seen[:, (seen - images[:, None]).flatten(2).norm(dim=2).gt(0.1).all(0)][:, :20]
    peer = reference.APGDAttack(model, norm="L2", eps=0.5)
    peer.init_hyperparam(images)

    def from_our_start(watched, *batch):
        peer.model = watched
        peer.attack_single_run(*batch, x_init=ours[:, 0])

    assert torch.allclose(ours, visits(from_our_start, model, images, labels)[:, :20], atol=1e-3)

    grey = torch.full((4, 2), 0.5)
    network = torch.nn.Linear(2, 4)
    network.bias.data[0] = 10
    starts = visits(BriefAutoAttack(eps=0.1, norm="l2"), network, grey, labels) - grey[:, None]
    first = starts[:, starts.norm(dim=2).gt(0).all(0)][:, 0]
    assert torch.allclose(first.norm(dim=1), torch.tensor(0.1))


@pytest.mark.parametrize(("norm", "eps"), [("linf", 0.002), ("l2", 0.04)])
@pytest.mark.parametrize("side_by_side", [True, False])
def test_it_breaks_the_images_that_the_reference_does(norm, eps, side_by_side, monkeypatch):
    reference = pytest.importorskip("pyautoattack")

    class Shorter(AutoAttack):
        _steps, _rivals, _queries = 10, 3, 20

    if not side_by_side:
        monkeypatch.setattr(rivals, "_CPU_BOUND_VALUES", 1)
    model, images, labels = small_problem(count=24)
    peer = reference.AutoAttack(model, norm=norm.capitalize(), eps=eps, seed=0)
    peer.apgd.n_iter = peer.apgd_targeted.n_iter = peer.fab.n_iter = 10
    peer.apgd_targeted.n_target_classes, peer.fab.n_target_classes, peer.square.n_queries = 3, 3, 20
    theirs = peer.run_standard_evaluation(images, labels)[1] != labels
    ours = Shorter(eps=eps, norm=norm, seed=0).run(model, images, labels).success
    assert 3 < theirs.sum() < 21 and torch.equal(ours, theirs)


def test_a_missing_gradient_is_an_error(problem):
    model, images, labels = problem
    with pytest.raises(advnoise.NoGradientError):
        BriefAutoAttack(eps=0.05)(Wrapped(model, torch.Tensor.detach), images, labels)


def test_square_does_not_silence_a_zero_gradient(problem):
    model, images, _ = problem
    model = Wrapped(model, lambda x: (x * 255).round() / 255)
    with pytest.warns(advnoise.AdvnoiseWarning, match="zero for 1[0-2] of 12"):
        BriefAutoAttack(eps=1e-4)(model, images)


def test_it_says_when_square_beats_the_gradients():
    class Patient(BriefAutoAttack):
        _queries = 100

    def misleading(logits):
        return 2 * logits.detach() - logits

    model, images, labels = linear_problem(count=16)
    with torch.no_grad():
        model[1].bias[0] += 0.2
    model, attack = Wrapped(model, after=misleading), Patient(eps=0.15)
    with pytest.warns(advnoise.AdvnoiseWarning, match="masked"):
        report = advnoise.evaluate(model, [(images, 0 * labels)], attack, topk=1)
    assert report.survivors[2][1] > 8 > report.survivors[3][1]


@pytest.mark.parametrize("settings", [{"target": 1}, {"k": 2}, {"norm": "l1"}, {"eps": math.inf}])
def test_what_the_reference_does_not_define_is_refused(settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        AutoAttack(**{"eps": 0.1} | settings)
