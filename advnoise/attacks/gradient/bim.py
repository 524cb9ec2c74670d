"""The one gradient loop, and the attacks that are settings of it: FGSM, BIM and PGD."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from torch import Tensor

from advnoise._helpers.settings import check_choice, check_count, check_positive
from advnoise.attacks.base import Attack
from advnoise.attacks.transforms import GradientTransform, Momentum, Smoothing
from advnoise.backends.network import Probe
from advnoise.engine.queries import Transform
from advnoise.engine.runner import Algorithm, run
from advnoise.engine.search import Search
from advnoise.threat.goal import Goal
from advnoise.threat.losses import LOSSES, Loss, LossName, log_odds_tangent
from advnoise.threat.norms import LENGTHS
from advnoise.threat.objective import AnyObjective
from advnoise.threat.threat import Threat


class BIMState(NamedTuple):
    points: Tensor
    transforms: tuple[Any, ...]
    """The state of each gradient transform."""


@dataclass(frozen=True)
class BIMSteps(Algorithm[BIMState]):
    steps: int
    size: float
    steepest: bool
    transforms: tuple[GradientTransform, ...]

    rough_share: ClassVar[float] = 0.8  # the rest can cross half the ball, at the default step size

    def init(self, start: Tensor) -> BIMState:
        return BIMState(start, (None,) * len(self.transforms))

    def phases(self) -> list[None]:
        return [None] * self.steps

    def step(
        self, state: BIMState, probe: Probe, threat: Threat, goal: Goal, phase: None
    ) -> BIMState:
        gradient, states = probe.gradient, list(state.transforms)
        for index, transform in enumerate(self.transforms):
            gradient, states[index] = transform(gradient, states[index])
        move = threat.step(gradient, self.size, state.points, self.steepest)
        return BIMState(threat.project(move.add_(state.points)), tuple(states))


@dataclass(frozen=True, kw_only=True)
class BIM(Attack):
    """The basic iterative method (Kurakin et al., 2017): step along the gradient, then project.

    Args:
        steps: The number of gradients.
        step_size: In pixel units. By default ``2.5 * eps / steps``.
        loss: ``"ce"``, ``"margin"``, ``"dlr"``, ``"mse"`` (squared error of the softmax), or a
            function of ``(logits, classes)`` that is low when the model answers ``classes``.
        random_start: Start from a uniformly random point of the ball.
        steepest: Matters under L1 alone. If true, a step goes to the steepest pixels; if false,
            it is the gradient divided by its L1 norm.
        gradient_transforms: Applied to each gradient in turn: :class:`Smoothing`,
            :class:`Momentum` or your own.
        input_transform: A differentiable change of the pixels on their way to the model, such as
            :class:`DiverseInputs`.
        draws: Gradients to average in each step, for a randomised model or transform.

    Example:
        >>> adversarial = advnoise.BIM(eps=4 / 255, steps=10)(model, images, labels)
    """

    steps: int = 10
    step_size: float | None = None
    loss: LossName | Loss = "ce"
    random_start: bool = False
    steepest: bool = True
    gradient_transforms: Sequence[GradientTransform] = ()
    input_transform: Transform | None = None
    draws: int = 1

    norms: ClassVar[tuple[str, ...]] = LENGTHS

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("steps", self.steps)
        check_count("draws", self.draws)
        if self.eps:
            check_positive("eps", self.eps)
            check_positive("step_size", self.step_size)
        if self.norm == "linf" and (self.step_size or 0) >= self.space.width > 2 * self.eps:
            raise ValueError(f"step_size is in pixel units. Did you mean {self.step_size:g}/255?")
        if not callable(self.loss):
            check_choice("loss", self.loss, LOSSES)

    @property
    def takes_any_batch(self) -> bool:
        return super().takes_any_batch and self._built_in_parts and self.input_transform is None

    @property
    def _built_in_parts(self) -> bool:
        return all(type(part) in (Momentum, Smoothing) for part in self.gradient_transforms)

    def perturb(self, search: Search) -> Tensor:
        # An evaluation may run the attack at another eps, and the step keeps its proportion.
        size = self.step_share * search.threat.eps
        steps = BIMSteps(self.steps, size, self.steepest, tuple(self.gradient_transforms))
        objective = self.objective(search)
        return run(
            search,
            steps,
            steps.init(self.start(search)),
            objective,
            draws=self.draws,
            transform=self.input_transform,
            whole=not self._built_in_parts,
        )

    def start(self, search: Search) -> Tensor:
        return search.threat.sample() if self.random_start else search.threat.origin

    def objective(self, search: Search) -> AnyObjective:
        goal = search.goal
        return goal.by_rows(log_odds_tangent) if self.loss == "ce" else goal.objective(self.loss)

    @property
    def step_share(self) -> float:
        """The step as a share of ``eps``."""
        return self.step_size / self.eps if self.step_size and self.eps else self.default_share()

    def default_share(self) -> float:
        return 2.5 / self.steps


@dataclass(frozen=True, kw_only=True)
class PGD(BIM):
    """Projected gradient descent (Madry et al., 2018): :class:`BIM` from a random start.

    Example:
        >>> adversarial = advnoise.PGD(eps=0.5, norm="l2", seed=0)(model, images, labels)
    """

    random_start: bool = True


@dataclass(frozen=True, kw_only=True)
class FGSM(BIM):
    """The fast gradient sign method (Goodfellow et al., 2015): one :class:`BIM` step of ``eps``.

    Under L2 and L1, the step is the gradient divided by its norm.

    Example:
        >>> adversarial = advnoise.FGSM(eps=1 / 255)(model, images, labels)
    """

    steps: int = 1
    steepest: bool = False

    def default_share(self) -> float:
        return 1
