"""A model's declared normalisation, and the wrappers that it passes through."""

import copy

import pytest
import torch
from torch import nn

import advnoise
from advnoise.models import Ensemble, Preprocessed, Restricted, normalization_of
from advnoise.models import declare_normalization as declare
from tests.helpers import small_network

STATED = (0.25, 0.5, 0.75), (0.5,)
WRAPPERS = {
    "copy": copy.deepcopy,
    "compiled": torch.compile,
    "parallel": nn.DataParallel,
    "sequential": lambda model: nn.Sequential(model, nn.Softmax(1)),
    "restricted": lambda model: Restricted(model, [1, 2], 10),
    "ensemble": lambda model: Ensemble(model, model),
}


@pytest.mark.parametrize("kind", WRAPPERS)
def test_a_declaration_holds_through_wrappers(kind):
    assert normalization_of(WRAPPERS[kind](small_network())) is None
    assert normalization_of(WRAPPERS[kind](declare(small_network(), *STATED))) == STATED


def test_a_declaration_leaves_the_model_as_it_is(problem):
    model, images, _ = problem
    before, keys = model(images), [*model.state_dict()]
    assert declare(model, *STATED) is model
    assert torch.equal(model(images), before) and [*model.state_dict()] == keys


def test_a_step_before_the_model_may_take_other_images():
    assert normalization_of(nn.Sequential(nn.Identity(), declare(small_network(), *STATED))) is None


def test_a_call_may_repeat_a_declaration_but_not_contradict_it():
    model = declare(small_network(), 0.1, 0.3)
    again = torch.tensor([0.1] * 3), [0.3] * 3
    assert normalization_of(model, given=again) is again
    with pytest.raises(ValueError, match="declared to take"):
        normalization_of(model, given=(0.1, 0.31))
    with pytest.raises(ValueError, match="declared to take"):
        Preprocessed(model, 0.2, 0.3)


def test_models_that_share_their_images_must_agree():
    marked, bare = declare(small_network(), *STATED), small_network()
    assert normalization_of(marked, bare, given=STATED) == STATED
    assert normalization_of(declare(small_network(), 0, 1), bare) is None
    with pytest.raises(ValueError, match="the same normalisation"):
        Ensemble(marked, bare)


def test_preprocessed_turns_a_declared_model_into_one_for_pixels(problem):
    model, images, _ = problem
    wrapped = Preprocessed(declare(model, 0.5, 0.25))
    assert torch.allclose(wrapped(images), model(4 * images - 2), atol=1e-5)
    assert normalization_of(wrapped) is None


def test_a_universal_layer_declares_for_the_network_that_it_begins():
    layer = advnoise.training.UniversalLayer((3, 16, 16), eps=0.1, normalization=STATED)
    assert normalization_of(nn.Sequential(layer, small_network())) == STATED
