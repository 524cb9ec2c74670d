"""A model's answers on clean images, against which changed images are rated."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain

import torch
from torch import Tensor

from advnoise.attacks.base import Attack
from advnoise.backends.backend import Backend
from advnoise.data.loaders import Batch
from advnoise.engine.goals import goal_of
from advnoise.engine.search import Search
from advnoise.evaluation.report import Report, choose_topk
from advnoise.evaluation.walking import pooled
from advnoise.threat.goal import Goal, Target
from advnoise.threat.pixels import PixelSpace

Topk = int | Sequence[int] | None


class Baseline:
    """One batch. ``known`` holds the logits of its first images, if the model has seen them."""

    def __init__(
        self,
        backend: Backend,
        batch: Batch,
        space: PixelSpace,
        topk: Topk,
        known: Tensor | None = None,
    ) -> None:
        self.backend = backend
        self.images = images = batch.images.detach().to(backend.device)
        space.points(images)
        self.labels = None if batch.labels is None else backend.classes.read(batch.labels, images)
        if known is None and not backend.examined:
            backend.expect(images, 0)
            known = backend.logits(images)
            backend.examine(images, known, thorough=True)
        else:
            backend.expect(images)
        logits = [] if known is None else [known]
        unseen = images if known is None else images[len(known) :]
        self.logits = torch.cat([*logits, backend.logits(unseen)] if len(unseen) else logits)
        backend.check_classes(self.logits)
        self.logits = self._confirmed(images, self.logits)
        self.classes = backend.count_classes()
        self.topk = choose_topk(1 if topk is None and backend.labels_only else topk, self.classes)
        if backend.labels_only and max(self.topk) > 1:
            raise ValueError(f"topk={topk} needs scores, but the model gives only labels.")

    @classmethod
    def of_each(
        cls, backend: Backend, batches: Iterator[Batch], space: PixelSpace, topk: Topk, pool: bool
    ) -> Iterator["Baseline"]:
        """One for each batch or, if asked and the model allows it, for each pool of them."""
        for batch in batches:
            first = cls(backend, batch, space, topk)
            if not (pool and backend.examine(first.images).stable):
                yield first
                continue
            known: Tensor | None = first.logits
            for joined in pooled(chain([batch], _leaving_the_model(backend, batches))):
                yield cls(backend, joined, space, topk, known)
                known = None

    def rate(self, logits: Tensor, target: Tensor | None = None) -> Report:
        target = None if target is None else target.to(logits.device)
        report = Report.of(self.logits, logits, self.labels, self.topk, target)
        return replace(report, classes=self.classes, randomised=self.backend.randomised)

    def rate_images(self, images: Tensor, target: Tensor | None = None) -> Report:
        images = images.to(self.images.device)
        self.backend.expect(images)
        return self.rate(self._confirmed(images, self.backend.logits(images)), target)

    def target(self, target: Target | None) -> Tensor | None:
        return goal_of(self.backend, self.images, self.labels, target, 1, self.logits).target

    def search(self, attack: Attack, stop_early: bool) -> Search:
        return attack.search(self.backend, self.images, self.labels, stop_early, self.logits)

    def _confirmed(self, images: Tensor, logits: Tensor) -> Tensor:
        goal = Goal(self.logits.argmax(1) if self.labels is None else self.labels)
        return self.backend.confirmed(images, logits, goal.margin(logits))


def _leaving_the_model(backend: Backend, batches: Iterator[Batch]) -> Iterator[Batch]:
    """The batches, as long as reading them leaves the model as it is. A pool reads ahead."""
    before = backend.network.snapshot()
    for batch in batches:
        if backend.network.snapshot() != before:
            raise ValueError(
                "The loader changes the model between batches, which evaluate reads ahead of the "
                "work. Evaluate each part by itself, or do it under advnoise.speed(fuse=False)."
            )
        yield batch
        before = backend.network.snapshot()
