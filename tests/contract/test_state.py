"""The caller's model, tensors, generators and settings are left as they were."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tests.contract.entry_points import every_attack, every_entry_point, every_gradient_user
from tests.helpers import Wrapped, agreement, small_problem


def modes(model):
    return [module.training for module in model.modules()]


@every_entry_point
def test_a_training_model_is_attacked_in_eval_mode_and_restored(call, problem):
    model, images, labels = problem
    expected = call(model, images, labels, seed=0)
    model.train()[1].eval()
    before = modes(model)
    assert torch.equal(call(model, images, labels, seed=0), expected)
    assert modes(model) == before


@every_entry_point
@pytest.mark.parametrize("failure", [KeyboardInterrupt, OSError])
def test_state_is_restored_after_a_failure(call, failure, problem):
    network, images, labels = problem
    model = Wrapped(network, after=lambda logits: logits).train()
    network[1].eval()

    def fail(logits):
        raise failure

    model.after, before = fail, modes(model)
    with pytest.raises(failure):
        call(model, images, labels)
    assert modes(model) == before
    assert all(weight.requires_grad for weight in model.parameters())


class Observer(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("peak", torch.zeros(()))

    def forward(self, values):
        self.peak.copy_(values.detach().max())
        return values


@every_entry_point
def test_weights_buffers_gradients_and_hooks_are_untouched(call, problem):
    model, images, labels = problem
    F.cross_entropy(model(images), labels).backward()
    model.append(Observer()).train()
    model[0].bias.requires_grad, model[0].bias.grad = False, None

    def snapshot():
        tensors = [*model.parameters(), *model.buffers()]
        gradients = [None if t.grad is None else t.grad.tolist() for t in tensors]
        hooks = [len(m._forward_hooks) + len(m._forward_pre_hooks) for m in model.modules()]
        facts = [(id(t), t.data_ptr(), t.stride(), t.requires_grad, t.tolist()) for t in tensors]
        return facts, gradients, hooks

    before = snapshot()
    call(model, images, labels)
    assert snapshot() == before


@every_entry_point
def test_inputs_are_unchanged_even_if_the_model_works_in_place(call, problem):
    network, images, labels = problem
    originals = images.clone(), labels.clone()
    result = call(
        Wrapped(network, before=lambda x: x.mul_(2).div_(2)), images.requires_grad_(), labels
    )
    assert torch.equal(images, originals[0]) and torch.equal(labels, originals[1])
    assert images.grad is None and not result.requires_grad


@every_attack
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("eps", [0, 0.05])
def test_the_result_is_a_new_tensor_like_the_input(call, layout, eps, problem):
    model, images, labels = problem
    images = images.contiguous(memory_format=layout)
    result = call(model, images, labels, eps=eps)
    assert (result.shape, result.dtype, result.stride()) == (
        images.shape,
        images.dtype,
        images.stride(),
    )
    assert result.untyped_storage().data_ptr() != images.untyped_storage().data_ptr()


@every_entry_point
def test_weights_changed_in_place_are_attacked_next_time(call, problem):
    model, images, _ = problem
    call(model, images, None)
    other, *_ = small_problem(seed=1)
    for own, new in zip(model.state_dict().values(), other.state_dict().values(), strict=True):
        own.data.copy_(new)
    assert torch.equal(call(model, images, None, seed=0), call(other, images, None, seed=0))


@every_entry_point
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_autograd_may_be_off(call, mode, problem):
    expected = call(*problem, seed=0)
    with mode():
        model, images, labels = copy.deepcopy(problem)
        assert torch.equal(call(model, images, labels, seed=0), expected)
        assert torch.equal(call(problem[0], images, labels, seed=0), expected)
        assert not torch.is_grad_enabled()


@every_entry_point
def test_a_training_step_later_in_an_autocast_block_reaches_every_weight(call, problem):
    model, images, labels = problem
    with torch.autocast("cpu", torch.bfloat16):
        assert call(model, images, labels).isfinite().all()
        F.cross_entropy(model(images), labels).backward()
    assert all(weight.grad is not None and weight.grad.any() for weight in model.parameters())


@every_entry_point
def test_a_seed_repeats_and_leaves_the_global_generator(call, problem):
    state = torch.get_rng_state()
    first = call(*problem, seed=3)
    assert torch.equal(torch.get_rng_state(), state)
    torch.rand(1)
    assert torch.equal(call(*problem, seed=3), first)


@every_entry_point
def test_without_a_seed_manual_seed_governs(call, problem):
    torch.manual_seed(5)
    first = call(*problem)
    torch.manual_seed(5)
    assert torch.equal(call(*problem), first)


@every_entry_point
def test_global_settings_are_as_before(call, problem):
    def settings():
        cudnn = torch.backends.cudnn
        return (
            *(torch.get_num_threads(), cudnn.benchmark, cudnn.deterministic, cudnn.enabled),
            *(torch.get_float32_matmul_precision(), torch.is_autocast_cache_enabled()),
        )

    before = settings()
    call(*problem)
    assert settings() == before


@every_gradient_user
def test_hooks_change_the_attack_as_they_change_the_model(call, problem):
    model, images, _ = problem
    twin = copy.deepcopy(model)
    twin[0].weight.data.neg_(), twin[0].bias.data.neg_()
    model[0].register_forward_hook(lambda module, inputs, output: -output)
    assert (
        agreement(call(model, images, None, seed=0), call(twin, images, None, seed=0), 1e-3) > 0.95
    )
