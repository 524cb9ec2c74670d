"""Every query of Sparse-RS against the paper's rule, and its strength beside that rule."""

import random
from functools import partial

import pytest
import torch

import advnoise
from advnoise.attacks.black_box.sparse_rs import run_sparse_rs, share_at
from tests.attacks.test_iterates import margin, setting, visits
from tests.helpers import Wrapped, linear_problem, sizes


def moved_by_the_paper(step, steps, pixels, alpha):
    marks = zip(
        (50, 200, 500, 1000, 2000, 4000, 6000, 8000, 10_000),
        (2, 4, 5, 6, 8, 10, 12, 15, 20),
        strict=True,
    )
    divisor = next(divisor for mark, divisor in marks if 10_000 * step / steps <= mark)
    return max(int(alpha / divisor * pixels), 1)


@pytest.mark.parametrize("target", [None, 3])
def test_each_query_moves_the_scheduled_pixels_of_the_best_point(target):
    model, images, labels = setting(frequency=2, lead=100)
    steps, pixels, moved, scheduled = 300, 20, 0, 0
    attack = advnoise.SparseRS(eps=pixels, steps=steps, alpha=1.5, target=target)
    seen = visits(attack, model, images, labels)[:, -steps:]

    def score(point):
        return model(point[None]).log_softmax(1)[0, 3] if target else margin(model, point)

    for image, points in zip(images, seen, strict=True):
        kept = points[0]
        for step, point in enumerate(points[1:], 1):
            painted, before = (point != image).any(0), (kept != image).any(0)
            assert painted.sum() == pixels and set(point[:, painted].unique().tolist()) <= {0, 1}
            count = moved_by_the_paper(step, steps, pixels, 1.5)
            left, recoloured = before & ~painted, before & painted & (point != kept).any(0)
            assert left.sum() + recoloured.sum() == count
            moved, scheduled = moved + left.sum(), scheduled + count
            kept = point if score(point) >= score(kept) else kept
    assert 0.72 < moved / scheduled < 0.83  # a fifth of the places are taken


def by_the_paper(score, image, pixels, steps):
    def painted(colours):
        point = image.flatten(1).clone()
        point[:, list(colours)] = torch.stack(list(colours.values()), 1)
        return point.view_as(image)

    def corners(places):
        return {place: torch.rand(len(image)).round().double() for place in places}

    everywhere = range(image[0].numel())
    kept = corners(draws.sample(everywhere, pixels))
    best = score(painted(kept))
    for step in range(1, steps):
        count = moved_by_the_paper(step, steps, pixels, 0.3)
        trial = {place: kept[place] for place in draws.sample(list(kept), pixels - count)}
        trial |= corners(draws.sample([one for one in everywhere if one not in kept], count))
        if (value := score(painted(trial))) > best:
            kept, best = trial, value
    return best


draws = random.Random(0)


@torch.no_grad()
def test_it_gains_as_much_as_the_papers_rule():
    model, images, labels = setting(frequency=2, lead=100)
    images, labels, score = images.repeat(8, 1, 1, 1), labels.repeat(8), partial(margin, model)
    clean = sum(map(score, images))
    theirs = sum(by_the_paper(score, image, 8, 200) for image in images)
    ours = sum(map(score, advnoise.sparse_rs(model, images, labels, eps=8, steps=200)))
    assert ours - clean > 0.95 * (theirs - clean) > 0


@pytest.mark.parametrize("shape", [(30,), (1, 6, 6), (3, 2, 4, 4)])
def test_it_finds_the_best_allowed_pixels_of_a_linear_model(shape):
    model, images, labels = linear_problem(count=4, shape=shape)
    slope = model[1].weight.detach().diff(dim=0).view(shape)
    model = Wrapped(model, after=lambda logits: logits + torch.tensor([100, 0]))
    mask = (torch.arange(shape[-1]) % 2 == 0).expand_as(images)
    gains = mask * slope * ((slope > 0).float() - images)
    gains = (gains.sum(1) if len(shape) > 1 else gains).flatten(1)
    found = advnoise.sparse_rs(model, images, 0 * labels, eps=2, steps=1500, mask=mask)
    gained = (slope * (found - images)).flatten(1).sum(1)
    assert torch.allclose(gained, gains.topk(2).values.sum(1), atol=1e-5)


def test_a_mask_of_fewer_pixels_than_eps_is_painted_whole():
    model, images, labels = setting(frequency=2, lead=100)
    mask = torch.zeros_like(images)
    mask[1:, :, 0, :3] = 1
    found = advnoise.sparse_rs(model, images, labels, eps=500, steps=20, mask=mask)
    assert sizes(found - images, "l0").tolist() == [0, 3, 3, 3]


def test_it_goes_on_from_a_start():
    model, images, labels = setting(frequency=2, lead=100)
    start = images.clone()
    start[..., 4, :3] = 0.9

    class GoesOn(advnoise.Attack):
        def perturb(self, search):
            return run_sparse_rs(search, [share_at(0.5)] * 40, start)

    seen = visits(GoesOn(eps=5, norm="l0"), model, images, labels)[:, -41:]
    assert torch.equal(seen[:, 0], start) and (sizes(seen[:, 1] - start, "l0") <= 2).all()
    assert sizes((seen - images[:, None]).flatten(0, 1), "l0").max() == 5


def test_it_keeps_to_a_budget_on_a_plain_function():
    model, images, labels = setting(frequency=2, lead=100)
    result = advnoise.SparseRS(eps=3, budget=50).run(lambda x: model(x).numpy(), images, labels)
    assert 48 < result.queries.min() <= result.queries.max() <= 50
    assert result.distance.tolist() == [3] * 4
