"""The fast path gives the model's own gradient, whatever the model does."""

import gc

import pytest
import torch
import torchvision
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations
from torch.utils.checkpoint import checkpoint

import advnoise
from advnoise._helpers import torch_private
from advnoise.backends import fusion
from advnoise.backends.backend import Backend
from advnoise.backends.fusion import Fusion
from advnoise.backends.kernels import Convolution
from advnoise.threat.objective import Objective
from tests.routes import force_fusing


@pytest.fixture(autouse=True)
def _fused(monkeypatch):
    force_fusing(monkeypatch)


def wavy(logits):
    return logits.sin().sum(1)


def assert_same_gradient(model, images, tolerance=1e-9):
    """Compare with autograd, and tell whether the fused route lasted."""
    leaf = images.clone().requires_grad_()
    logits = model.eval()(leaf.clone())
    (expected,) = torch.autograd.grad(wavy(logits).sum(), leaf)
    with Backend.borrow(model) as backend:
        backend.expect(images, 2)
        for _ in range(2):
            probe = backend.gradient(images, Objective(wavy))
            assert (probe.logits - logits).norm() <= tolerance * logits.norm()
            assert (probe.gradient - expected).norm() <= tolerance * expected.norm()
    return backend.route_name(False)[0] == "fused"


def with_statistics(model):
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d) and module.track_running_stats:
            module.running_mean.normal_(0, 0.2), module.running_var.uniform_(0.5, 2)
            if module.affine:
                module.weight.data.normal_(1, 0.3), module.bias.data.normal_(0, 0.2)
    return model


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, values):
        return values

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


class Block(nn.Module):
    """A convolution and a BatchNorm, wired up by a function."""

    def __init__(self, wiring, **norm):
        super().__init__()
        self.conv, self.norm, self.wiring = (
            nn.Conv2d(3, 3, 3, padding=1),
            nn.BatchNorm2d(3, **norm),
            wiring,
        )
        self.whole = nn.Conv2d(3, 3, 8)
        self.second_norm, self.head = nn.BatchNorm2d(3), nn.Linear(3 * 8 * 8, 4)

    def forward(self, images):
        return self.head(self.wiring(self, images).reshape(len(images), -1))


def overwrites_input(m, x):
    constant = torch.ones_like(x)
    y = m.conv(constant)
    constant.mul_(2)
    return m.norm(y) * x


def writes_through_a_view(m, x):
    y = m.norm(m.conv(x))
    y.view(len(y), -1)[:, :20] = 0
    return y


def writes_to_a_copy(m, x):
    y = m.norm(m.conv(x))
    return y.permute(0, 2, 3, 1).contiguous().mul_(3).permute(0, 3, 1, 2) + y


def hooks_a_tensor(m, x):
    y = m.conv(x)
    z = m.norm(y)
    y.register_hook(lambda gradient: 3 * gradient)
    return z


FAST = {
    "plain": lambda m, x: m.norm(m.conv(x)).relu_(),
    "relu6": lambda m, x: F.relu6(9 * m.norm(m.conv(x)), inplace=True),
    "gelu": lambda m, x: F.gelu(m.conv(x)).mul_(F.gelu(x.mT, approximate="tanh")),
    "kernel covers its input": lambda m, x: x * m.norm(m.whole(x)) + m.whole(x).relu_(),
    "used twice": lambda m, x: m.norm(y := m.conv(x)) + y,
    "two norms": lambda m, x: m.norm(y := m.conv(x)) * m.second_norm(y),
    "called twice": lambda m, x: m.conv(m.norm(m.conv(x))),
    "changed before the norm": lambda m, x: m.norm(m.conv(x).relu_()),
    "control flow": lambda m, x: m.norm(y) if (y := m.conv(x)).sum() > -1e9 else y,
    "view": lambda m, x: m.norm(m.conv(x)).view(len(x), -1),
    "residual": lambda m, x: F.relu(m.norm(m.conv(x)).add_(x), inplace=True),
    "residual first": lambda m, x: F.relu6(x + m.norm(m.conv(x))),
    "gradient shared by two ReLUs": lambda m, x: m.conv(m.conv(x).relu() + (-m.conv(x.mT)).relu()),
    "ReLU with two readers": lambda m, x: m.conv(y := m.conv(x).relu()).relu() + y,
    "two branches": lambda m, x: (m.norm(m.conv(x)) + m.conv(x.mT)).relu(),
    "added to itself": lambda m, x: (y := m.conv(x)).add_(y).relu(),
    "read after its ReLU": lambda m, x: F.relu(y := m.norm(m.conv(x))) * y,
    "read after a ReLU in place": lambda m, x: F.relu(y := m.norm(m.conv(x)), True) * y,
    "broadcast residual": lambda m, x: (m.conv(x) + x.mean(1, True)).relu(),
    "in a list": lambda m, x: torch.stack([m.conv(x), x]).sum(0),
}
PLAIN = {
    "overwrites input": overwrites_input,
    "writes through a view": writes_through_a_view,
    "writes to a contiguous copy": writes_to_a_copy,
    "tensor hook": hooks_a_tensor,
    "checkpoint": lambda m, x: checkpoint(FAST["plain"], m, x, use_reentrant=False),
    "custom autograd": lambda m, x: m.norm(Reversed.apply(m.conv(x))),
    "strides": lambda m, x: m.conv(x).as_strided(x.shape, (192, 64, 8, 1)),
}


@pytest.mark.parametrize("name", FAST | PLAIN)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-9), (torch.float32, 1e-4)])
def test_any_wiring_keeps_its_gradient(name, dtype, tolerance):
    model = with_statistics(Block((FAST | PLAIN)[name])).to(dtype)
    images = torch.rand(5, 3, 8, 8, dtype=dtype)
    assert assert_same_gradient(model, images, tolerance) == (name in FAST)


@pytest.mark.parametrize(
    "change",
    [
        lambda m: m.conv.register_forward_hook(lambda _, __, output: output.tanh()),
        lambda m: m.conv.register_full_backward_hook(lambda _, inputs, __: (-inputs[0],)),
        lambda m: parametrizations.weight_norm(m.conv),
        lambda m: parametrizations.spectral_norm(m.conv),
        lambda m: setattr(m, "norm", nn.BatchNorm2d(3, track_running_stats=False).double()),
        lambda m: setattr(m, "norm", with_statistics(nn.BatchNorm2d(3, affine=False)).double()),
        lambda m: setattr(m, "conv", nn.Conv2d(3, 3, 3, padding="same").double()),
        lambda m: setattr(
            m, "conv", nn.Conv2d(3, 3, 3, padding=1, padding_mode="reflect").double()
        ),
    ],
    ids=[
        "hook",
        "backward hook",
        "weight norm",
        "spectral norm",
        "batch statistics",
        "no affine",
        "same",
        "reflect",
    ],
)
def test_any_layer_keeps_its_gradient(change, monkeypatch):
    monkeypatch.setattr(fusion, "_TYPICAL_OUTPUT", 400)
    model = with_statistics(Block(FAST["plain"])).double()
    change(model)
    assert_same_gradient(model, torch.rand(5, 3, 8, 8).double())


@given(
    channels=st.sampled_from([1, 3, 8]),
    kernel=st.tuples(st.integers(1, 7), st.integers(1, 4)),
    stride=st.sampled_from([1, 2, 2, 3, 4, (2, 1)]),
    padding=st.tuples(st.integers(0, 3), st.integers(0, 3)),
    dilation=st.sampled_from([1, 1, 2]),
    grouped=st.booleans(),
    size=st.tuples(st.integers(13, 18), st.integers(9, 14)),
)
def test_packed_kernels_match_any_convolution(
    channels, kernel, stride, padding, dilation, grouped, size
):
    layer = nn.Conv2d(
        channels, 2 * channels, kernel, stride, padding, dilation, channels if grouped else 1
    )
    model = with_statistics(nn.Sequential(layer, nn.BatchNorm2d(2 * channels), nn.Flatten()))
    images = torch.rand(2, channels, *size)
    assert assert_same_gradient(model, images, 1e-4)
    with torch.autocast("cpu"):
        assert_fusion_matches(model, images, 0.02)


def assert_fusion_matches(model, images, tolerance):
    """Without the back end, whose check would hide a wrong kernel. Give the operators that ran."""
    leaf, stored = images.clone().requires_grad_(), [*model.parameters(), *model.buffers()]
    with torch.autocast("cpu", enabled=False):
        logits = model.eval()(leaf)
        slope = torch.randn_like(logits)
        expected = logits, *torch.autograd.grad(logits, leaf, slope)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        logits = fusion.Fusion(stored).run(model, leaf).float()
        found = logits, *torch.autograd.grad(logits, leaf, slope)
    for one, true in zip(found, expected, strict=True):
        assert (one - true).norm() <= tolerance * true.norm()
    return " ".join(event.key for event in profile.key_averages())


def test_a_lowered_first_layer_sees_steps_that_16_bits_cannot_hold():
    edge = nn.Conv2d(1, 8, (1, 2), bias=False)
    edge.weight.data[:] = torch.tensor([1.0, -1.0])
    with torch.autocast("cpu"):
        assert_fusion_matches(edge, 0.75 + 1e-3 * torch.rand(2, 1, 8, 8), 0.01)


def test_a_lowered_first_layer_keeps_a_slope_that_16_bits_would_cancel():
    filters = nn.Conv2d(1, 2, 1, bias=False)
    filters.weight.data[:] = torch.tensor([1.001, -1]).view(2, 1, 1, 1)
    images = torch.rand(2, 1, 8, 8, requires_grad=True)
    with torch.autocast("cpu"):
        output = Fusion([filters.weight]).run(filters.requires_grad_(False), images)
    (slope,) = torch.autograd.grad(output.sum(), images)
    assert output.dtype == torch.bfloat16 and slope == pytest.approx(0.001, rel=0.01)


@pytest.mark.parametrize(
    ("settings", "written_out"),
    [
        ({}, True),
        ({"scale": 0.1, "dropout_p": 0.0, "attn_mask": None}, True),
        ({"is_causal": True}, False),
        ({"attn_mask": torch.ones(6, 6).tril().bool()}, False),
    ],
)
def test_lowered_attention_keeps_its_gradient(settings, written_out):
    class Attention(nn.Module):
        def forward(self, x):
            return F.scaled_dot_product_attention(x, x.flip(2), x.sin(), **settings)

    with torch.autocast("cpu"):
        operators = assert_fusion_matches(Attention(), torch.randn(2, 3, 6, 16), 0.02)
    assert ("scaled_dot_product" not in operators) == written_out


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize("bias", [True, False])
def test_large_linear_layers_keep_their_gradient_in_onednn(bias, monkeypatch):
    monkeypatch.setattr(torch_private, "onednn_beats_blas", lambda dtype: True)
    model = nn.Sequential(nn.Linear(128, 300, bias), nn.ReLU(inplace=True), nn.Linear(300, 2))
    assert "_linear_pointwise" in assert_fusion_matches(model, torch.randn(4, 2, 16, 128), 1e-4)


@pytest.mark.parametrize(
    "name", ["resnet18", "mobilenet_v2", "shufflenet_v2_x0_5", "squeezenet1_1"]
)
def test_real_architectures_keep_their_gradient(name):
    model = with_statistics(torchvision.models.get_model(name, num_classes=5)).double()
    assert assert_same_gradient(model, torch.rand(2, 3, 32, 32).double(), 1e-8)


def test_prepared_weights_are_freed_without_the_garbage_collector(problem):
    gc.collect()
    gc.disable()
    try:
        advnoise.bim(*problem, eps=0.01)
        assert not [found for found in gc.get_objects() if type(found) is Convolution]
    finally:
        gc.enable()


def test_norms_residuals_and_relus_are_really_fused():
    model, images = torchvision.models.resnet18().eval(), torch.rand(4, 3, 32, 32)
    with Backend.borrow(model) as backend:
        backend.expect(images)
        backend.logits(images)  # the first pass is checked by a plain one
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            backend.logits(images)
    names = " ".join(event.key for event in profile.key_averages())
    assert "aten::linear" in names and "batch_norm" not in names
    if torch.backends.mkldnn.is_available():
        assert not any(name in names for name in ("relu", "clamp", "aten::add_"))


def test_nothing_is_kept_for_weight_gradients():
    model = nn.Sequential(nn.Linear(6, 7), nn.Linear(7, 3))
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t.shape) or t, lambda t: t):
        advnoise.fgsm(model, torch.rand(5, 6), [0] * 5, eps=0.1)
    assert (7, 3) in kept and (5, 7) not in kept
