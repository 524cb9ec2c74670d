"""One batch under attack: a model, a threat, a goal and the best points so far."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from advnoise._helpers.trees import take
from advnoise.backends.backend import Backend
from advnoise.backends.network import Probe
from advnoise.engine.counting import QueryCount
from advnoise.engine.diagnostics import Faults, GradientLog
from advnoise.engine.queries import Transform, mean_of, pixel_probe, vjp
from advnoise.engine.tracker import Best, Criterion, Tracker
from advnoise.threat.goal import Goal
from advnoise.threat.objective import AnyObjective, Objective
from advnoise.threat.threat import Threat


class Stage(NamedTuple):
    name: str
    robust: Tensor
    """Whether each image was still so after it."""


class Search:
    """Runs the model on candidate points, and remembers the best point for each image.

    An attack always passes and receives whole batches. When stopping early, the search leaves
    decided images out of the model's passes by itself, so no attack tracks indices.

    Attributes:
        threat: What may change. ``threat.origin`` holds the clean images in pixel units.
        goal: What counts as success.
        queries: The passes of each image. Whoever calls the back end directly adds theirs.
    """

    def __init__(
        self,
        backend: Backend,
        threat: Threat,
        goal: Goal,
        stop_early: bool,
        clean_logits: Tensor | None = None,
        enough: float | None = None,
        depth: int = 0,
    ) -> None:
        self.backend, self.threat, self.goal = backend, threat, goal
        # A lucky draw of a randomised model decides nothing, nor does a pass whose rows mix.
        self.stopping = stop_early and backend.examine(threat.source, thorough=True).stable
        self.tracking = self.stopping or enough is not None
        """Whether every point that the model sees is offered to the tracker."""
        self.tracker = Tracker(Criterion(backend.resolution(threat.source), enough, depth))
        self.gradients = GradientLog.blank(threat.origin)
        self.queries = QueryCount(threat.origin)
        self.stages: list[Stage] = []
        """The finished stages of a composition."""
        self.last_logits: Tensor | None = None
        self._clean_logits = clean_logits
        if self.tracking and clean_logits is not None:
            self.tracker.update(threat.origin, clean_logits, threat, goal)

    def __len__(self) -> int:
        return self.threat.origin.shape[0]

    @property
    def clean_logits(self) -> Tensor:
        if self._clean_logits is None:
            self._clean_logits = self._query(self.threat.source, None)
        return self._clean_logits

    def recall_clean(self, logits: Tensor) -> None:
        """Count a pass of the clean images that came before the search, and save another."""
        self._clean_logits = logits
        self.queries.add(None)

    @property
    def best(self) -> Best:
        """The best points so far, which at first are the clean images."""
        if self.tracker.best is None:
            self.tracker.update(self.threat.origin, self.clean_logits, self.threat, self.goal)
        assert self.tracker.best is not None
        return self.tracker.best

    @property
    def done(self) -> bool:
        """Whether every image is decided, so that a loop may end."""
        rows = self.open_rows()
        return rows is not None and not len(rows)

    def open_rows(self, wanted: Tensor | None = None) -> Tensor | None:
        """The indices of the wanted images that are not decided, or None if that is all of them."""
        if self.stopping and self.tracker.best is not None:
            undecided = ~self.tracker.criterion.decided(self.tracker.best)
            wanted = undecided if wanted is None else wanted & undecided
        if wanted is None or not self.backend.examine(self.threat.source).independent:
            return None
        rows = wanted.nonzero()[:, 0]
        return None if len(rows) == len(self) else rows

    def open_indices(self, wanted: Tensor | None = None) -> Tensor:
        """:meth:`open_rows`, as indices even if that is all of them."""
        rows = self.open_rows(wanted)
        return torch.arange(len(self), device=self.threat.origin.device) if rows is None else rows

    def logits(self, points: Tensor) -> Tensor:
        """The model's logits. Decided images get those of their best point.

        Args:
            points: One candidate per image.
        """
        rows = self.open_rows()
        if rows is not None and not len(rows):
            return self.best.logits.clone()
        self.backend.expect(self.threat.source)
        logits = self._query(self.threat.images(points), rows)
        if self.tracking:
            self._offer(_rows(points, rows), logits, rows)
        return self._spread(logits, rows)

    def gradient(
        self,
        points: Tensor,
        objective: AnyObjective,
        transform: Transform | None = None,
        draws: int = 1,
    ) -> Probe:
        """The logits, the objective and its gradient, which is zero for decided images.

        Args:
            points: One candidate per image.
            objective: Gets the logits of the whole batch, and gives one value per image. The rows
                of decided images hold the logits of their best point.
            transform: A differentiable change of the points on their way to the model.
            draws: The number of passes to average, for a random model or transform.
        """
        self.backend.expect(self.threat.source, draws)
        return mean_of(lambda: self.probe(points, objective, transform), draws)

    def probe(
        self,
        points: Tensor,
        objective: AnyObjective,
        transform: Transform | None = None,
        rough: bool = False,
        wanted: Tensor | None = None,
    ) -> Probe:
        """One pass of :meth:`gradient`, perhaps at reduced precision or for some images only."""
        rows, space = self.open_rows(wanted), self.threat.space
        if rows is not None and not len(rows):
            logits = self.best.logits.clone()
            loss = self._per_image(objective(logits))
            return Probe(logits, loss, points.new_zeros(*loss.shape, *points.shape[1:]))
        moved, carry_back = (points, None) if transform is None else vjp(transform, points)
        images = self.threat.images(points) if transform is None else space.normalize(moved)
        rough = rough and self.backend.rough is not None
        (logits, loss, gradient), size = pixel_probe(
            self.backend, space, _rows(images, rows), self._for_rows(objective, rows), rough=rough
        )
        self.queries.add(rows)
        self.gradients = self.gradients.merge(_rows(self.gradients, rows).record(size), rows)
        self.last_logits = whole = self._spread(logits, rows)
        if rows is not None:
            loss = self._per_image(objective(whole)).to(loss.dtype)
            gradient = gradient.new_zeros(len(self), *gradient.shape[1:]).index_copy_(
                0, rows, gradient
            )
        if self.tracking and transform is None and not rough:
            self._offer(_rows(points, rows), logits, rows)
        elif self.tracking:
            self.judge(points, self.goal.met(whole))
        return Probe(whole, loss, gradient if carry_back is None else carry_back(gradient))

    def judge(self, points: Tensor, wanted: Tensor | None = None) -> None:
        """Offer the open images' points to the tracker, with the model's logits for them."""
        rows = self.open_rows(wanted)
        if rows is None or len(rows):
            logits = self._query(self.threat.images(points), rows)
            self._offer(_rows(points, rows), logits, rows)

    def commit(
        self, points: Tensor, logits: Tensor, rows: Tensor | None, check: bool = False
    ) -> None:
        """Offer the points of ``rows``, with logits of the model's own precision."""
        if rows is not None or check:
            _ = self.best  # so that every row holds a real point
        self.tracker.update(points, logits, self.threat, self.goal, rows, check)

    def branch(
        self,
        rows: Tensor | None,
        *,
        eps: float | None = None,
        goal: Goal | None = None,
        stop_early: bool | None = None,
        enough: float | None = None,
        depth: int = 0,
    ) -> "Search":
        """A fresh search on some of the images, from their originals."""
        threat, goal, clean = _rows((self.threat, goal or self.goal, self._clean_logits), rows)
        threat = threat if eps is None else replace(threat, eps=eps)
        stop_early = self.stopping if stop_early is None else stop_early
        branch = Search(self.backend, threat, goal, stop_early, clean, enough, depth)
        branch.queries = QueryCount(threat.origin, self.queries, rows)
        return branch

    def merge(self, branch: "Search", rows: Tensor | None) -> None:
        """Take over what a branch on ``rows`` has found."""
        points = branch.threat.snapped(branch.best.points)
        self.commit(points, branch.best.logits, rows, check=branch.threat.eps > self.threat.eps)
        self.gradients = self.gradients.merge(branch.gradients, rows)

    def delegate(
        self,
        algorithm: Callable[["Search", Tensor | slice], Tensor],
        wanted: Tensor | None = None,
        *,
        eps: float | None = None,
    ) -> Tensor:
        """Run ``algorithm(branch, rows)`` on the open images, and keep what it finds.

        This gives the best margin that it reached for each image, or minus infinity.
        """
        rows = self.open_rows(wanted)
        margin = self.threat.origin.new_full((len(self),), -torch.inf)
        if rows is None or len(rows):
            branch = self.branch(rows, eps=eps, depth=self.tracker.criterion.depth)
            index = slice(None) if rows is None else rows
            points = algorithm(branch, index)
            if not branch.holds(points):
                branch.judge(points)
            self.merge(branch, rows)
            margin[index] = branch.best.merit.to(margin.dtype)
        return margin

    def outcome(self, points: Tensor) -> Tensor:
        """A run's answer or, if the tracker has seen all its points, the best of those."""
        return self.best.points if self.stopping else points

    def holds(self, points: Tensor) -> bool:
        """Whether these are the tracker's own best points, which have been judged already."""
        return self.tracker.best is not None and points is self.tracker.best.points

    def robust(self) -> Tensor:
        """Whether each image's best point falls short of the goal."""
        lucky = self.backend.randomised  # the tracker then holds each image's luckiest draw
        return ~self.goal.met(self.verdict(self.best.points) if lucky else self.best.logits)

    def count_robust(self) -> int:
        return int(self.robust().sum())

    def verdict(self, points: Tensor) -> Tensor:
        """The logits for an attack's answer. A close call goes to the model's own code."""
        images = self.threat.images(points)
        known = self.holds(points) and self.backend.examine(images).stable
        logits = self.best.logits if known else self._query(images, None)
        return self.backend.confirmed(images, logits, self.goal.margin(logits))

    def faults(self) -> Faults:
        return Faults() if self.gradients.healthy else Faults(*self.fault_flags().sum(1).tolist())

    def fault_flags(self) -> Tensor:
        """Which images have each of the :class:`Faults`, shape (3, N)."""
        stalled, never = self.gradients.stalled, self.gradients.largest == 0
        if self.tracker.best is not None:
            stalled = stalled & ~self.goal.met(self.tracker.best.logits)
        elif self.last_logits is not None:
            stalled = stalled & (never | ~self.goal.met(self.last_logits))
        return torch.stack([stalled, self.gradients.nonfinite, self.gradients.masked])

    def _query(self, images: Tensor, rows: Tensor | None) -> Tensor:
        self.queries.add(rows)
        return self.backend.logits(_rows(images, rows))

    def _offer(self, points: Tensor, logits: Tensor, rows: Tensor | None) -> None:
        """Commit an attack's points, which may have strayed from the ball."""
        inside = bool(_rows(self.threat, rows).contains(points).all())
        self.commit(points, logits, rows, check=not inside)

    def _spread(self, logits: Tensor, rows: Tensor | None) -> Tensor:
        """The logits of some rows, in their places among those of the best points."""
        return logits if rows is None else self.best.logits.index_copy(0, rows, logits)

    def _per_image(self, loss: Tensor) -> Tensor:
        return loss if loss.ndim else loss.expand(len(self))

    def _for_rows(self, objective: AnyObjective, rows: Tensor | None) -> AnyObjective:
        if isinstance(objective, Objective):
            return _rows(objective, rows)

        def on_the_whole_batch(logits: Tensor) -> Tensor:
            return _rows(self._per_image(objective(self._spread(logits, rows))), rows)

        return on_the_whole_batch


def _rows[T](nest: T, rows: Tensor | None) -> T:
    return nest if rows is None else take(nest, rows)
