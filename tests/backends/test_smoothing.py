"""Surrogate gradients: the slopes, the untouched output, and every route."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from advnoise.backends.backend import Backend
from advnoise.backends.smoothing import Smoothed
from advnoise.threat.objective import linear
from tests.helpers import Wrapped
from tests.routes import force_bfloat16, force_fusing

WIDTH = 0.3


def slope_of(function, values):
    leaf = values.clone().requires_grad_()
    output = function(leaf.clone())
    return output.detach(), torch.autograd.grad(output.sum(), leaf)[0]


def softplus(values, at=0):
    width = WIDTH * values.detach().abs().mean(1, keepdim=True)
    return width * F.softplus((values - at) / width, threshold=100)


def in_place(values):
    values.relu_()
    return values


def through_a_view(values):
    values.unflatten(1, (5, -1)).relu_()
    return values


@pytest.mark.parametrize(
    ("function", "rounded_off"),
    [
        (torch.relu, softplus),
        (nn.ReLU(), softplus),
        (nn.ReLU(inplace=True), softplus),
        (in_place, softplus),
        (through_a_view, softplus),
        (torch.ops.aten.relu.default, softplus),
        (nn.LeakyReLU(0.2), lambda z: 0.2 * z + 0.8 * softplus(z)),
        (nn.ReLU6(inplace=True), lambda z: softplus(z) - softplus(z, 6)),
        (lambda z: F.leaky_relu_(z, 0.2), lambda z: 0.2 * z + 0.8 * softplus(z)),
        (lambda z: F.hardtanh_(z, -2, 1), lambda z: softplus(z, -2) - softplus(z, 1)),
        (F.relu6, lambda z: softplus(z) - softplus(z, 6)),
        (nn.Hardtanh(-2, 1), lambda z: softplus(z, -2) - softplus(z, 1)),
    ],
)
def test_a_kink_keeps_its_value_and_gets_the_slope_of_a_softplus(function, rounded_off):
    values = torch.randn(3, 50).double() * torch.tensor([[0.01], [1], [5]])
    output, slope = slope_of(Smoothed(function, WIDTH), values)
    assert torch.equal(output, function(values.clone()))
    assert torch.allclose(slope, slope_of(rounded_off, values)[1])


@pytest.mark.parametrize("width", [0, WIDTH])
@pytest.mark.parametrize(
    "rounding",
    [
        *(torch.round, torch.Tensor.floor, partial(torch.round, decimals=1), torch.fix),
        *(torch.Tensor.round_, torch.Tensor.ceil_, torch.trunc_, partial(torch.round_, decimals=1)),
    ],
)
def test_rounding_is_passed_straight_through(rounding, width):
    values = torch.randn(20)
    output, slope = slope_of(Smoothed(lambda z: rounding(7 * z), width), values)
    assert torch.equal(output, rounding(7 * values)) and (slope == 7).all()


@pytest.mark.parametrize("width", [0, WIDTH])
@pytest.mark.parametrize(
    "clamp", [torch.clamp, torch.Tensor.clip, torch.Tensor.clamp_, torch.clip_]
)
def test_a_clamp_has_the_slope_one_on_its_limits(clamp, width):
    values = torch.tensor([-1, 0, 0.5, 1, 2])
    output, slope = slope_of(Smoothed(lambda z: clamp(1 * z, 0, max=1), width), values)
    assert output.tolist() == [0, 0, 0.5, 1, 1] and slope.tolist() == [0, 1, 1, 1, 0]


@pytest.mark.parametrize(
    "layer",
    [
        *(
            kind(inplace=flag)
            for kind in (nn.ReLU, nn.ReLU6, nn.LeakyReLU)
            for flag in (False, True)
        ),
        *(torch.Tensor.ceil_, partial(torch.round, decimals=1), partial(torch.clamp, min=0, max=1)),
        *(partial(torch.clamp_min, min=0), partial(torch.Tensor.clamp_max_, max=1)),
    ],
)
def test_an_exported_module_gives_the_same_surrogate(layer):
    model = Wrapped(nn.Identity(), lambda z: layer(2 * z))
    values = torch.tensor([[-1, 0, 0.2, 0.5, 2.9, 4]])
    exported = torch.export.export(model, (values,)).module()
    found, expected = (slope_of(Smoothed(one, WIDTH), values) for one in (exported, model))
    assert all(map(torch.equal, found, expected))
    assert not torch.equal(found[1], slope_of(model, values)[1])


def surrogate_gradient(model, images, progress=0.0, rough=False):
    weights = torch.linspace(-1, 1, 10).expand(len(images), -1)
    with Backend.borrow(model) as backend, backend.smoothing(WIDTH):
        backend.expect(images, 2)
        backend.anneal(progress)
        for _ in range(2):
            probe = backend.gradient(images, linear(weights), rough)
        return probe.gradient, backend.route_name(rough)


@pytest.mark.parametrize(("force", "error"), [(force_fusing, 1e-4), (force_bfloat16, 0.05)])
def test_fast_routes_give_the_same_surrogate(force, error, problem, monkeypatch):
    model, images, _ = problem
    expected, (true, _) = (
        surrogate_gradient(model, images)[0],
        surrogate_gradient(model, images, progress=0.9),
    )
    force(monkeypatch)
    found, (route, *_) = surrogate_gradient(model, images, rough=True)
    assert route.startswith("fused")
    assert (found - expected).norm() < error * expected.norm() < (true - expected).norm()


def test_it_ends_as_the_true_gradient(problem):
    model, images, _ = problem
    true = slope_of(lambda x: model(x) * torch.linspace(-1, 1, 10), images)[1]
    assert torch.allclose(surrogate_gradient(model, images, progress=0.6)[0], true, atol=1e-6)


def test_a_checkpoint_gives_the_same_surrogate():
    layers = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 10))

    class Checkpointed(nn.Sequential):
        def forward(self, rows):
            return checkpoint(super().forward, rows, use_reentrant=False)

    rows = torch.rand(5, 8)
    found, expected = (surrogate_gradient(one, rows)[0] for one in (Checkpointed(layers), layers))
    assert torch.allclose(found, expected, atol=1e-6)


def test_a_model_that_fails_under_it_gets_true_gradients(log):
    class Picky(nn.Linear):
        def forward(self, rows):
            hidden = rows.relu()
            if hidden.requires_grad and "Relu" not in hidden.grad_fn.name():
                raise RuntimeError("not a ReLU")
            return super().forward(hidden)

    gradient, (*_, width) = surrogate_gradient(Picky(8, 10), torch.rand(5, 8))
    assert width is None and gradient.ne(0).all() and "Surrogate gradients are given up" in log.text
