"""Steps replayed as graphs: by the CPU twin everywhere, and by CUDA where there is a GPU."""

import copy
import gc
import random
import weakref
from dataclasses import dataclass
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torchvision import transforms
from torchvision.transforms import v2

import advnoise
from advnoise.backends import graphs, planning
from tests.helpers import Wrapped, agreement, small_problem
from tests.routes import REFUSED, force_fusing, force_graphs

no_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=[no_gpu, pytest.mark.cuda])])
def problem(request, monkeypatch):
    force_fusing(monkeypatch)
    force_graphs(monkeypatch)
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    monkeypatch.setattr(planning, "has_bfloat16", lambda device: False)
    model, *batch = (part.to(request.param) for part in small_problem())
    return model.double(), batch[0].double(), batch[1]


@pytest.fixture
def replays(monkeypatch):
    seen, replay = [], graphs.Graph.__call__
    monkeypatch.setattr(graphs.Graph, "__call__", lambda *call: seen.append(1) or replay(*call))
    return seen


def eagerly(call, *problem):
    with advnoise.speed(graphs=False):
        return call(*problem)


def fit(model, images, labels, **settings):
    return advnoise.universal_noise(model, [(images, labels)], batch_size=4, seed=0, **settings)


BIM = partial(advnoise.bim, eps=0.02, steps=40)
# None of these breaks an image, so the batch keeps its size and random draws fall alike.
WHOLE_STEPS = {
    "BIM": BIM,
    "momentum": partial(BIM, gradient_transforms=[advnoise.Smoothing(3), advnoise.Momentum()]),
    "normalised": partial(BIM, normalization=([0.0] * 3, [1.0] * 3), norm="l1", eps=1),
    "APGD": partial(advnoise.apgd, eps=1e-5, steps=40, seed=0),
    "Square": partial(advnoise.square, eps=1e-5, steps=60, seed=0),
    "Square, L2": partial(advnoise.square, eps=1e-4, steps=60, norm="l2", seed=0),
    "APGD-L1": partial(advnoise.apgd, eps=1e-3, norm="l1", steps=60, seed=0),
    "FAB": partial(advnoise.fab, steps=25, candidates=1),
    "FMN": partial(advnoise.fmn, steps=40),
    "SigmaZero": partial(advnoise.sigma_zero, steps=40),
    "CarliniWagner": partial(advnoise.carlini_wagner, steps=200, rounds=1, abort_early=False),
    "universal": partial(fit, budget=160),
}


@pytest.mark.parametrize("call", WHOLE_STEPS.values(), ids=WHOLE_STEPS)
def test_a_replayed_step_equals_the_eager_one(call, problem, replays):
    expected = eagerly(call, *problem)
    assert not replays
    assert agreement(call(*problem), expected, 1e-9) > 0.999
    assert len(replays) > 25


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.reads = self.sums = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.reads += func.overloadpacket in REFUSED - {torch.ops.aten.lift_fresh}
        self.sums += func.overloadpacket in (torch.ops.aten.add, torch.ops.aten.add_)
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize(
    ("call", "looks"),
    [
        (lambda steps, *batch: advnoise.bim(*batch, eps=0.02, steps=steps), 0),
        (lambda steps, *batch: advnoise.apgd(*batch, eps=1e-5, steps=steps), 2),
        (lambda steps, *batch: advnoise.square(*batch, eps=1e-5, steps=steps), 2),
    ],
    ids=["BIM", "APGD", "Square"],
)
def test_a_steady_step_is_one_replay_and_reads_nothing(call, looks, problem):
    counts = []
    for steps in (33, 63):
        for _ in range(3):  # so that every kind of step has its graph
            call(steps, *problem)
        with Operators() as seen:
            call(steps, *problem)
        counts.append((seen.reads, seen.sums))
    assert counts[1][0] - counts[0][0] <= looks and counts[1][1] == counts[0][1]


def test_a_fit_runs_its_arithmetic_in_the_graph(problem):
    counts = []
    for budget in (132, 252):
        for _ in range(3):
            fit(*problem, budget=budget)
        with Operators() as seen:
            fit(*problem, budget=budget)
        counts.append(seen.sums)
    assert counts[1] - counts[0] <= 30  # the count of faults, once a step


def test_a_shrinking_batch_finds_what_the_eager_one_does(problem, replays):
    model, images, labels = (part.to(problem[1].device) for part in small_problem(count=50))
    rate = partial(advnoise.evaluate, model, [(images, labels)], advnoise.BIM(eps=0.01, steps=30))
    report = rate()
    assert replays and 0 < report.error[1] < 1 and report == eagerly(rate)


@pytest.mark.parametrize(
    "call",
    [
        partial(BIM, loss=lambda logits, _: (logits.softmax(0) * logits.shape[0]).square().sum(1)),
        partial(BIM, input_transform=advnoise.DiverseInputs(), seed=0),
        partial(advnoise.lbfgs, steps=5, rounds=2),
        partial(advnoise.one_pixel, steps=9, population=4, eps=1e-5, seed=0),
    ],
    ids=["own loss", "input transform", "L-BFGS", "OnePixel"],
)
def test_other_attacks_replay_the_models_passes(call, problem, replays):
    assert agreement(call(*problem), eagerly(call, *problem), 1e-6) > 0.999 and len(replays) > 5


@pytest.mark.parametrize("kind", [transforms.Normalize, v2.Normalize])
def test_a_model_that_normalises_is_recorded(kind, problem, replays):
    network, *batch = problem
    model = nn.Sequential(kind([0.1, 0.0, 0.2], [0.9, 1.0, 1.1]), network)
    assert agreement(BIM(model, *batch), eagerly(BIM, model, *batch), 1e-9) > 0.999
    assert len(replays) > 30
    model[0].std = [-0.9, 1.0, 1.1]
    assert agreement(BIM(model, *batch), eagerly(BIM, model, *batch), 1e-9) > 0.999


def accumulates(images):
    total = torch.tensor(0.0, device=images.device)
    total += images.detach().mean() * 0
    return images + total


OBSTACLES = {
    "item": lambda x: x * (x.sum().item() > 0),
    "branch": lambda x: x if x.min() > -1 else -x,
    "mask": lambda x: x + 0 * x[x > 0.5].sum(),
    "list index": lambda x: x[:, [2, 1, 0]],
    "tolist": lambda x: x + 0 * x.flatten().tolist()[0],
    "host draw": lambda x: x + 0 * random.random(),
    "wait inside a kernel": lambda x: x + 0 * torch.linalg.inv(x[..., :1, :1].detach() + 1),
    "written constant": accumulates,
}


@pytest.mark.parametrize("before", OBSTACLES.values(), ids=OBSTACLES)
def test_what_cannot_be_captured_is_found_beforehand(before, problem, replays, log):
    network, *batch = problem
    model = Wrapped(network, before)
    assert agreement(BIM(model, *batch), eagerly(BIM, model, *batch), 1e-9) > 0.999
    assert not replays and ("No graphs" in log.text or "without a graph" in log.text)


def test_a_first_replay_that_differs_is_not_used(problem, monkeypatch, log):
    expected, assign = eagerly(BIM, *problem), graphs._assign
    monkeypatch.setattr(graphs, "_assign", lambda old, new: assign(old, [0 * one for one in new]))
    assert agreement(BIM(*problem), expected, 1e-9) > 0.999
    assert "first replay gave another result" in log.text


class Adjustable(nn.Module):
    def __init__(self, network):
        super().__init__()
        self.network, self.options = network, {"gain": 1.0}
        self.register_buffer("shift", network[0].weight.new_zeros(3, 1, 1))

    def forward(self, images):
        return self.network(self.options["gain"] * images + self.shift)


CHANGES = {
    "weight": lambda m: m.network[0].weight.data.neg_(),
    "statistics": lambda m: m.network[1].running_mean.add_(0.3),
    "buffer": lambda m: m.shift.add_(0.3),
    "new weight": lambda m: setattr(
        m.network[0], "weight", nn.Parameter(-m.network[0].weight.data)
    ),
    "nested attribute": lambda m: m.options.update(gain=1.01),
    "layer": lambda m: m.network.__setitem__(2, nn.Tanh()),
    "hook": lambda m: m.network[0].register_forward_hook(lambda _, __, output: -output),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_graph_outlives_its_call_only_while_it_matches(name, problem, log):
    network, *batch = problem
    model = Adjustable(network).eval()
    for _ in range(3):
        before = BIM(model, *batch)
    CHANGES[name](model)
    log.clear()
    result = BIM(model, *batch)
    assert "given up" not in log.text  # the rehearsal saw it, before any check had to
    assert ("one graph" in log.text) == (name in ("new weight", "nested attribute", "layer"))
    assert agreement(result, eagerly(BIM, copy.deepcopy(model), *batch), 1e-9) > 0.999
    assert agreement(result, before, 1e-9) < 0.999


def test_a_later_call_needs_no_rehearsal(problem, monkeypatch):
    for _ in range(3):
        expected = BIM(*problem)
    monkeypatch.setattr(graphs, "Rehearsal", None)
    assert agreement(BIM(*problem), expected, 1e-9) > 0.999


@pytest.mark.parametrize("forward", [torch.clone, lambda x: x], ids=["copy", "identity"])
def test_a_change_in_a_backward_of_the_models_own_is_seen(forward, problem, log):
    class Scaled(torch.autograd.Function):
        factor = 1.0
        forward = staticmethod(lambda _, images: through(images))
        backward = staticmethod(lambda _, gradient: Scaled.factor * gradient)

    through, model = forward, Wrapped(problem[0], Scaled.apply)
    for _ in range(3):
        BIM(model, *problem[1:])
    Scaled.factor = -1.0
    assert agreement(BIM(model, *problem[1:]), eagerly(BIM, model, *problem[1:]), 1e-9) > 0.999
    assert "given up" not in log.text


@dataclass(frozen=True, kw_only=True)
class Annealing(advnoise.Attack):
    def perturb(self, search):
        points, threat = search.threat.origin, search.threat
        for step in range(12):
            search.backend.model.options["gain"] = 1 - step / 8
            gradient = search.gradient(points, search.goal.margin).gradient
            points = threat.project(points + 0.002 * gradient.sign())
        return points


def test_an_attribute_that_changes_during_a_call_is_seen(problem):
    model, attack = Adjustable(problem[0]).eval(), Annealing(eps=0.05)
    assert (
        agreement(attack(model, *problem[1:]), eagerly(attack, model, *problem[1:]), 1e-9) > 0.999
    )


def test_a_loss_may_read_the_models_features(problem):
    network, *batch = problem
    features = {}
    model = Wrapped(network[3:], lambda x: features.update(last=network[:3](x)) or features["last"])
    model.stem = network[:3]
    call = partial(BIM, loss=lambda z, _: z[:, 0] + features["last"].square().sum((1, 2, 3)))
    assert agreement(call(model, *batch), eagerly(call, model, *batch), 1e-9) > 0.999


def test_kept_graphs_do_not_keep_their_model(problem):
    model = copy.deepcopy(problem[0])
    BIM(model, *problem[1:]), fit(model, *problem[1:], budget=40)
    assert planning._kept
    alive = weakref.ref(model)
    del model
    gc.collect()
    assert alive() is None and not planning._kept
