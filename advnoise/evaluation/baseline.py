"""A model's answers on clean images, against which changed images are rated."""

from collections.abc import Sequence

import torch
from torch import Tensor

from advnoise.attacks.base import Attack
from advnoise.backends.backend import Backend
from advnoise.data.loaders import Batch
from advnoise.engine.goals import goal_of
from advnoise.engine.search import Search
from advnoise.evaluation.report import Report, choose_topk
from advnoise.evaluation.rows import always_right, on_host
from advnoise.threat.goal import Goal, Target
from advnoise.threat.labels import predictions, rank
from advnoise.threat.norms import NORMS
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
        self.backend, self.space = backend, space
        self.images = images = batch.images.detach().to(backend.device)
        self.origin = space.points(images)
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

    def rate(self, logits: Tensor, distance: Tensor, target: Tensor | None = None) -> Report:
        """The rows of changed images with these logits. The walk adds the provenance."""
        classes = self.logits.argmax(1) if self.labels is None else self.labels
        columns = on_host(
            label=self.labels,
            target=target,
            clean_prediction=predictions(self.logits),
            prediction=predictions(logits),
            clean_rank=rank(self.logits, classes),
            rank=rank(logits, classes),
        )
        columns["robust"] = always_right(columns, self.topk[0])
        columns["distance"] = distance.cpu().numpy().astype(float)
        randomised = self.backend.randomised
        return Report(
            columns, self.topk, classes=self.classes, randomised=randomised, provenance={}
        )

    def logits_of(self, images: Tensor) -> Tensor:
        images = images.to(self.images.device)
        self.backend.expect(images)
        return self._confirmed(images, self.backend.logits(images))

    def distance(self, images: Tensor, norm: str) -> Tensor:
        """The size of each change, in pixel units."""
        return NORMS[norm].size(self.space.points(images).to(self.origin.device) - self.origin)

    def target(self, target: Target | None) -> Tensor | None:
        return goal_of(self.backend, self.images, self.labels, target, 1, self.logits).target

    def search(self, attack: Attack, stop_early: bool) -> Search:
        search = attack.search(self.backend, self.images, self.labels, stop_early, self.logits)
        search.recall_clean(self.logits)
        return search

    def _confirmed(self, images: Tensor, logits: Tensor) -> Tensor:
        goal = Goal(self.logits.argmax(1) if self.labels is None else self.labels)
        return self.backend.confirmed(images, logits, goal.margin(logits))
