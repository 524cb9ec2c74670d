"""The one gradient loop, and the attacks that are settings of it: FGSM, BIM and PGD."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple

from torch import Tensor

from advnoise._helpers.settings import check_choice, check_count, check_positive
from advnoise.attacks.base import Attack
from advnoise.attacks.transforms import BY_ROWS, Chain, GradientTransform
from advnoise.backends.network import Probe
from advnoise.engine.queries import Transform, supplied
from advnoise.engine.runner import Algorithm, run
from advnoise.engine.search import Search
from advnoise.threat.goal import Goal
from advnoise.threat.losses import LOSSES, Loss, LossName, log_odds_tangent, own_logit, unmasked
from advnoise.threat.norms import LENGTHS
from advnoise.threat.objective import AnyObjective
from advnoise.threat.threat import Threat


def _logit_loss(logits: Tensor, classes: Tensor) -> Tensor:
    """How far the class is below the mean, which no offset of all the logits can change."""
    return -own_logit(unmasked(logits)[0], classes)


# The loop needs only a loss's gradient.
_LOSSES = LOSSES | {"ce": log_odds_tangent, "logit": _logit_loss}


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
    anneals: ClassVar[bool] = False

    def init(self, start: Tensor) -> BIMState:
        return BIMState(start, (None,) * len(self.transforms))

    def phases(self) -> list[None]:
        return [None] * self.steps

    def step(
        self, state: BIMState, probe: Probe, threat: Threat, goal: Goal, phase: None
    ) -> BIMState:
        gradient, states = probe.gradient, list(state.transforms)
        for index, transform in enumerate(self.transforms):
            transform = supplied(transform, points=state.points, origin=threat.origin)
            gradient, states[index] = transform(gradient, states[index])
        move = threat.step(gradient, self.size, state.points, self.steepest)
        return BIMState(threat.project(move.add_(state.points)), tuple(states))


@dataclass(frozen=True, kw_only=True)
class BIM(Attack):
    r"""The basic iterative method (`Kurakin et al., 2017 <https://arxiv.org/abs/1607.02533>`_).

    It steps along the gradient of the loss :math:`L`, and projects into the ball and the bounds.
    Under L2, the gradient divided by its norm stands for the sign.

    .. math:: x \leftarrow \Pi\left(x + \alpha \operatorname{sign} \nabla_x L(x)\right)

    Args:
        steps: The number of steps.
        step_size: :math:`\alpha`, in pixel units. By default ``2.5 * eps / steps``.
        loss: ``"ce"``, ``"margin"``, ``"dlr"``, ``"mse"`` (squared error of the softmax),
            ``"logit"`` (the mean logit less the class's), or a function of ``(logits, classes)``
            that is low when the model answers ``classes``.
        random_start: Start from a uniformly random point of the ball.
        steepest: Matters under L1 alone. If true, a step goes to the steepest pixels; if false,
            it is the gradient divided by its L1 norm.
        gradient_transforms: Applied to each gradient in turn: :class:`Smoothing`,
            :class:`Momentum` or your own function of ``(gradient, state)``. If that requires the
            keyword-only ``points`` or ``origin``, it gets the current or the clean pixels.
        input_transform: A differentiable change of the pixels on their way to the model, such as
            :class:`DiverseInputs`, or a list of them to apply in turn. Yours may require the
            keyword-only ``origin`` too.
        draws: Gradients to average in each step, for a randomised model or transform. With a
            built-in loss, the transformed copies of a small batch go through the model together.
        soft_relu: In the backward pass, give each ReLU the slope
            ``sigmoid(z / (soft_relu * mean|z|))``, and rounding the slope one.

    Example:
        >>> adversarial = advnoise.BIM(eps=4 / 255, steps=10)(model, images, labels)
    """

    steps: int = 10
    step_size: float | None = None
    loss: LossName | Literal["logit"] | Loss = "ce"
    random_start: bool = False
    steepest: bool = True
    gradient_transforms: Sequence[GradientTransform] = ()
    input_transform: Transform | Sequence[Transform] | None = None
    draws: int = 1
    soft_relu: float | None = None

    norms: ClassVar[tuple[str, ...]] = LENGTHS

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("steps", self.steps)
        check_count("draws", self.draws)
        check_positive("soft_relu", self.soft_relu)
        if self.eps:
            check_positive("eps", self.eps)
            check_positive("step_size", self.step_size)
        if self.norm == "linf" and (self.step_size or 0) >= self.space.width > 2 * self.eps:
            raise ValueError(f"step_size is in pixel units. Did you mean {self.step_size:g}/255?")
        if not callable(self.loss):
            check_choice("loss", self.loss, _LOSSES)

    @property
    def takes_any_batch(self) -> bool:
        return super().takes_any_batch and self._parts_go_by_rows

    @property
    def _input_parts(self) -> tuple[Transform, ...]:
        parts = self.input_transform
        return (parts,) if callable(parts) else tuple(parts or ())

    @property
    def _parts_go_by_rows(self) -> bool:
        parts = *self.gradient_transforms, *self._input_parts
        return all(type(part) in BY_ROWS for part in parts)

    def perturb(self, search: Search) -> Tensor:
        # An evaluation may run the attack at another eps, and the step keeps its proportion.
        size = self.step_share * search.threat.eps
        steps = BIMSteps(self.steps, size, self.steepest, tuple(self.gradient_transforms))
        objective = self.objective(search)
        with search.backend.smoothing(self.soft_relu):
            return run(
                search,
                steps,
                steps.init(self.start(search)),
                objective,
                draws=self.draws,
                transform=Chain(self._input_parts) if self._input_parts else None,
                whole=not self._parts_go_by_rows,
            )

    def start(self, search: Search) -> Tensor:
        return search.threat.sample() if self.random_start else search.threat.origin

    def objective(self, search: Search) -> AnyObjective:
        goal = search.goal
        return (
            goal.objective(self.loss) if callable(self.loss) else goal.by_rows(_LOSSES[self.loss])
        )

    @property
    def step_share(self) -> float:
        """The step as a share of ``eps``."""
        return self.step_size / self.eps if self.step_size and self.eps else self.default_share()

    def default_share(self) -> float:
        return 2.5 / self.steps


@dataclass(frozen=True, kw_only=True)
class PGD(BIM):
    r"""Projected gradient descent (`Madry et al., 2018 <https://arxiv.org/abs/1706.06083>`_).

    It is :class:`BIM`, with all its settings, from a random start near the clean :math:`x_0`:

    .. math:: x = \Pi(x_0 + u), \qquad u \sim U\{\lVert u \rVert \le \epsilon\}

    Args:
        random_start: On by default.

    Example:
        >>> adversarial = advnoise.PGD(eps=0.5, norm="l2", seed=0)(model, images, labels)
    """

    random_start: bool = True


@dataclass(frozen=True, kw_only=True)
class FGSM(BIM):
    r"""The fast gradient sign method (`Goodfellow et al., 2015 <https://arxiv.org/abs/1412.6572>`_).

    It is one step of :class:`BIM`, and has all its settings. Under L2 and L1, the gradient divided
    by its norm stands for the sign.

    .. math:: x = \Pi\left(x_0 + \epsilon \operatorname{sign} \nabla_x L(x_0)\right)

    Args:
        steps: One by default. Each is ``eps`` long, unless ``step_size`` is given.
        steepest: Off by default, so that an L1 step is spread over all pixels.

    Example:
        >>> adversarial = advnoise.FGSM(eps=1 / 255)(model, images, labels)
    """

    steps: int = 1
    steepest: bool = False

    def default_share(self) -> float:
        return 1
