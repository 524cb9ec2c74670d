"""What all attacks share: their common settings, and the way from a call to a search and back."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from advnoise._helpers.settings import check_count, with_settings
from advnoise._helpers.state import entry_point, seeded
from advnoise._helpers.torch_private import holds_data
from advnoise.attacks.settings import CommonSettings
from advnoise.backends.backend import Backend
from advnoise.engine.diagnostics import warn
from advnoise.engine.goals import goal_of, needs_clean_pass
from advnoise.engine.search import Search
from advnoise.models.function import Model
from advnoise.threat.goal import Target, is_per_image
from advnoise.threat.labels import Labels
from advnoise.threat.norms import NORMS
from advnoise.threat.pixels import check_batch, in_layout_of
from advnoise.threat.threat import Threat, broadcast_mask

_ONE_LEVEL = 1 - 1e-6  # ours: an eps of 1/255 may have been rounded down in float32


@dataclass(frozen=True)
class Result:
    """What :meth:`Attack.run` found, on the device of the images that it was given."""

    images: Tensor
    """The adversarial images."""
    success: Tensor
    """Whether each meets the goal, shape (N,). One that met it before the attack counts."""
    distance: Tensor
    """The size of each change in the attack's norm, shape (N,). L0 counts pixels."""
    queries: Tensor | None = None
    """How often the model saw each image or a change of it, shape (N,), with the clean pass and the
    confirmation. :doc:`/black-box` lists the few passes that belong to no image. None if a plain
    function attacked, whose passes cannot be seen."""


@dataclass(frozen=True, kw_only=True)
class Attack(CommonSettings, ABC):
    r"""The settings that every attack has. Subclasses add theirs, and define :meth:`perturb`.

    For an image x of class y and the logits f, an attack seeks a point u within ``eps`` of x and
    within ``bounds`` whose *margin* m is above zero. Without a target, and with a target t:

    .. math::

        m(u) = \max_{j \ne y} f_j(u) - f_y(u)

        m(u) = f_t(u) - \max_{j \ne t} f_j(u)

    With ``k``, the k-th largest takes the place of the maximum.

    Args:
        k: Push the label out of the top k classes, or pull the target into them.
        mask: Ones where pixels may change, in any shape that broadcasts against the images.
        eight_bit: Keep to the 256 levels of an image file, so that saving loses nothing and success
            is that of the saved pixels.

    Example:
        >>> class Guess(advnoise.Attack):
        ...     def perturb(self, search):
        ...         return search.threat.sample()
        >>> Guess(eps=8 / 255)(model, images, labels).shape
        torch.Size([4, 3, 32, 32])
    """

    k: int = 1
    mask: Tensor | None = field(default=None, repr=False)
    eight_bit: bool = False

    stops_early: ClassVar[bool] = False
    """Whether a plain call returns each image as soon as it meets the goal."""
    seeks_smallest: ClassVar[bool] = False
    """Whether it looks for the smallest change, and so answers for every eps at once."""
    needs_scores: ClassVar[bool] = True
    """Whether it must refuse a model that gives only labels."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("k", self.k)
        if self.eight_bit:
            self.space.check_finite("eight_bit")
            if self.norm != "l0" and 0 < self.eps < _ONE_LEVEL * self.space.width / 255:
                raise ValueError(
                    f"eps={self.eps:g} is less than one level of an 8-bit file, "
                    f"{self.space.width:g}/255, so no saved pixel could change."
                )

    @property
    def needs_draws(self) -> bool:
        """Whether it could average its gradients over a randomised model's draws, and does not."""
        return getattr(self, "draws", None) == 1

    @property
    def follows_k(self) -> bool:
        """Whether it aims at whatever k its goal has."""
        return True

    @property
    def takes_any_batch(self) -> bool:
        """Whether nothing in the settings, and no code of the user's, is tied to one batch size."""
        built_in = type(self).perturb.__module__.startswith("advnoise.")
        return (
            built_in
            and self.mask is None
            and not is_per_image(self.target)
            and not callable(getattr(self, "loss", 0))
        )

    @abstractmethod
    def perturb(self, search: Search) -> Tensor:
        """The algorithm: give one point, in pixel units, for each image of ``search``."""

    def __call__(
        self,
        model: Model,
        images: Tensor,
        labels: Labels | None = None,
        *,
        target: Target | None = None,
    ) -> Tensor:
        """Give adversarial images, with the shape, dtype, device and layout of ``images``.

        Args:
            model: Any module or function from images to logits or probabilities or, for an attack
                that needs no more, to labels. A module is left as it was.
            images: A batch of any shape, (N, ...).
            labels: The true classes. Without them, the model's own predictions stand in.
            target: Replaces the setting of that name for this call.
        """
        return with_settings(self, target=target).generate(model, images, labels, self.stops_early)

    @entry_point
    def run(
        self,
        model: Model,
        images: Tensor,
        labels: Labels | None = None,
        *,
        target: Target | None = None,
    ) -> Result:
        """Like a call, but also tell for each image whether it succeeded, and by what change.

        Args:
            model, images, labels, target: As for :meth:`__call__`.
        """
        check_batch(images)
        self = self.for_models(model)
        if not len(images):
            empty = images.new_zeros(0)
            return Result(images.detach().clone(), empty.bool(), empty, empty.long())

        def report(search: Search) -> Result:
            points = self.answer(search)
            adversarial = search.threat.images(points)
            logits = search.backend.logits(adversarial, own=True)
            search.queries.add(None)
            distance = search.threat.distance(self.space.points(adversarial))
            queries = search.queries.per_image()
            return Result(
                in_layout_of(images, adversarial),
                search.goal.met(logits).to(images.device),
                distance.to(images.device),
                None if queries is None else queries.to(images.device),
            )

        return with_settings(self, target=target)._on_batch(
            model, images, labels, self.stops_early, report
        )

    @entry_point
    def generate(
        self, model: Model, images: Tensor, labels: Labels | None, stop_early: bool
    ) -> Tensor:
        """A call in which the caller decides about stopping early."""
        check_batch(images)
        self = self.for_models(model)
        if not len(images):
            return images.detach().clone()
        adversarial = self._on_batch(
            model, images, labels, stop_early, lambda s: s.threat.images(self.answer(s))
        )
        return in_layout_of(images, adversarial)

    def search(
        self,
        backend: Backend,
        images: Tensor,
        labels: Labels | None,
        stop_early: bool,
        clean_logits: Tensor | None = None,
    ) -> Search:
        """Check a batch and set it up for this attack, on the model's device."""
        space = self.space
        source = images.detach().to(backend.device, copy=images.is_inference())
        origin = space.points(source)
        mask = None if self.mask is None else broadcast_mask(self.mask, origin)
        threat = Threat(source, origin, self.eps, NORMS[self.norm], space, mask, self.eight_bit)
        if self.eight_bit and not space.on_grid(origin):
            raise ValueError("eight_bit needs images that are 8-bit themselves: round them first.")
        asks = clean_logits is None and needs_clean_pass(labels, self.target)
        clean = backend.logits(source) if asks else clean_logits
        goal = goal_of(backend, source, labels, self.target, self.k, clean)
        search = Search(backend, threat, goal, stop_early, clean_logits)
        if asks and clean is not None:
            search.recall_clean(clean)
        return search

    def answer(self, search: Search) -> Tensor:
        """Run the algorithm, and give each image's final point."""
        points = self.perturb(search) if search.threat.eps else search.threat.origin
        if points.shape != search.threat.origin.shape:
            raise ValueError(
                f"{self.name} returned shape {tuple(points.shape)} for images of shape "
                f"{tuple(search.threat.origin.shape)}."
            )
        if search.holds(points):
            return points
        points = search.threat.project(points.detach())
        if not search.stopping:
            return points
        search.judge(points)
        return search.best.points

    def _on_batch[T](
        self,
        model: Model,
        images: Tensor,
        labels: Labels | None,
        stop_early: bool,
        work: Callable[[Search], T],
    ) -> T:
        with (
            Backend.borrow(model, self.needs_scores) as backend,
            seeded(self.seed, backend.device or images.device),
        ):
            search = self.search(backend, images, labels, stop_early)
            result = work(search)
        if holds_data(images):
            randomised = backend.randomised and getattr(self, "draws", 1) == 1
            for note in search.faults().notes(len(search), randomised, self.needs_draws):
                warn(note, model)
        return result


@dataclass(frozen=True)
class Custom(Attack):
    """A plain function ``(model, images, labels) -> images`` as an attack.

    Every place that takes an attack wraps such a function by itself. Wrap it yourself to state an
    ``eps``, which is then enforced, or other ``bounds``.

    Args:
        function: The attack. With a ``target``, it gets that in place of the labels.
        eps: Optional. The function's answer is projected into this ball.

    Example:
        >>> def darken(model, images, labels):
        ...     return images * 0.5
        >>> result = advnoise.Custom(darken, eps=0.1).run(model, images, labels)
        >>> round(result.distance.max().item(), 3)
        0.1
    """

    function: Callable[[nn.Module, Tensor, Tensor], Tensor]
    eps: float = field(default=torch.inf, kw_only=True)

    needs_scores: ClassVar[bool] = False

    @property
    def name(self) -> str:
        return getattr(self.function, "__name__", type(self.function).__name__)

    @property
    def follows_k(self) -> bool:
        return False

    @property
    def takes_any_batch(self) -> bool:
        return False

    def perturb(self, search: Search) -> Tensor:
        search.queries.lose_track()
        source, classes = search.threat.source.clone(), search.goal.classes.clone()
        return search.threat.space.points(self.function(search.backend.model, source, classes))


AnyAttack = Attack | Callable[[nn.Module, Tensor, Tensor], Tensor]


def as_attack(attack: AnyAttack, **settings: Any) -> Attack:
    """An attack object, with those of ``settings`` that are not None."""
    if isinstance(attack, type) or not callable(attack):
        raise TypeError(
            f"{attack!r} is not a per-image attack. Give an object such as PGD(eps=4/255), or a "
            "function (model, images, labels) -> images."
        )
    return with_settings(attack if isinstance(attack, Attack) else Custom(attack), **settings)
