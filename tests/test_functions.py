"""Plain functions as models: their scores or their labels, as tensors or as arrays."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest
import torch

import advnoise
from advnoise.backends.network import NoGradientError
from advnoise.models.function import as_module
from tests.helpers import Wrapped, small_problem

SQUARE = advnoise.Square(eps=0.03, steps=30, seed=0)
RAYS = advnoise.RayS(budget=40)


def session(model, after=lambda scores: scores):
    """Like a runtime outside torch, it takes and gives arrays."""
    return lambda images: after(model(torch.from_numpy(images.numpy())).numpy())


@pytest.mark.parametrize(
    "after",
    [lambda z: z, lambda z: [z, z.argmax(1)], lambda z: {"logits": z}, np.ndarray.tolist],
    ids=["array", "outputs", "dict", "lists"],
)
def test_scores_give_the_attack_of_the_module(after, problem):
    model, *batch = problem
    function = session(model, after)
    assert torch.equal(SQUARE(function, *batch), SQUARE(model, *batch))
    found, expected = (advnoise.evaluate(one, [batch], SQUARE) for one in (function, model))
    assert found.error == expected.error and 0 < found.error[1] < 1


@pytest.mark.parametrize(
    "form",
    [lambda y: y, lambda y: y[:, None].astype(np.uint8), np.ndarray.tolist, lambda y: y == 1],
    ids=["array", "uint8 column", "list", "bool"],
)
def test_labels_of_two_classes_are_labels_and_no_logit(form):
    model, images, labels = small_problem(classes=2)
    function = session(model, lambda z: form(z.argmax(1)))
    result = RAYS.run(function, images)
    assert result.success.all() and (model(result.images).argmax(1) != labels).all()
    assert advnoise.evaluate(function, [(images, labels)]).clean_error == {1: 0}


@pytest.mark.parametrize(
    "attack",
    [
        SQUARE,
        advnoise.OnePixel(),
        advnoise.FGSM(eps=0.1),
        advnoise.FMN(),
        advnoise.WorstCase(eps=0.1),
        advnoise.Cascade(RAYS, SQUARE),
    ],
    ids=lambda attack: attack.name,
)
def test_what_needs_scores_refuses_labels(attack, problem):
    model, *batch = problem
    for labelling in (
        session(model, lambda z: z.argmax(1)),
        Wrapped(model, after=lambda z: z.argmax(1)),
    ):
        with pytest.raises(TypeError, match=r"RayS.*CGBA"):
            attack(labelling, *batch)
        with pytest.raises(TypeError, match=r"RayS.*CGBA"):
            advnoise.evaluate(labelling, [batch], attack)


@pytest.mark.parametrize(
    ("after", "settings", "message"),
    [
        (lambda y: y.astype(np.float32), {}, "labels as integers"),
        (lambda y: y - 1, {}, "label -1"),
        (lambda y: y, {"k": 2}, "k=2 needs scores"),
        (lambda y: y, {"target": "least_likely"}, "needs scores"),
        (lambda y: y.astype(str), {}, "integer label"),
    ],
)
def test_labels_that_cannot_serve_are_named(after, settings, message, problem):
    function = session(problem[0], lambda z: after(z.argmax(1)))
    with pytest.raises((ValueError, TypeError), match=message):
        advnoise.cgba(function, *problem[1:], budget=60, **settings)


def test_labels_have_no_top_five(problem):
    with pytest.raises(ValueError, match="needs scores"):
        advnoise.evaluate(session(problem[0], lambda z: z.argmax(1)), [problem[1:]], topk=(1, 5))


def test_a_gradient_is_used_if_there_is_one_and_missed_if_not(problem):
    model, *batch = problem
    bim = partial(advnoise.bim, eps=0.03, steps=3)
    assert torch.allclose(bim(lambda x: model(x), *batch), bim(model, *batch))
    assert all(weight.grad is None for weight in model.parameters())
    with pytest.raises(NoGradientError):
        bim(session(model), *batch)


def test_a_runtime_may_take_one_batch_size_and_reuse_its_buffer(problem):
    class InvalidArgument(Exception):
        pass

    @dataclass  # so it has no hash
    class Runtime:
        def __call__(self, batch):
            if len(batch) != 12:
                raise InvalidArgument
            return buffer.copy_(model(batch))

    (model, images, labels), buffer = problem, torch.empty(12, 10)
    for attack in SQUARE, advnoise.CGBA(budget=60):
        result = attack.run(Runtime(), images, labels)
        assert result.success.any()
        assert torch.equal(result.success, model(result.images).argmax(1) != labels)


def test_a_randomised_function_is_noticed(problem):
    model, *batch = problem
    with pytest.warns(advnoise.AdvnoiseWarning, match="randomised"):
        SQUARE(lambda x: model(x + 0.01 * torch.randn_like(x)), *batch)


def test_an_answer_outlives_the_runtimes_buffer():
    buffer = torch.empty(1, 2)
    model = as_module(buffer.copy_)
    first, _ = model(torch.zeros(1, 2)), model(torch.ones(1, 2))
    assert not first.any()
