"""The stages of WorstCase. All is ours, tuned on small MNIST and CIFAR-10 networks."""

from typing import Literal, NamedTuple

Aim = Literal["any class", "rivals", "refining", "scale-free", "reversed", "smallest", "corners"]


class Reach(NamedTuple):
    """Which of the standing images a stage begins with."""

    nearness: float
    """Those that have lost this share of their clean margin..."""
    least: float
    """...or the nearest share of all, if that is more."""


class Gradients(NamedTuple):
    reach: Reach
    aim: Aim
    steps: int
    runs: int = 1
    smoothing: float | None = None
    """The first width of its surrogate gradients, or None for true ones."""


class RandomSearch(NamedTuple):
    reach: Reach
    keeping_up: float
    """It takes the images where it has gained this share of what the gradients have."""
    first: float
    last: float
    """Its part of a whole run, which goes on from the points of the part before."""
    aim: str = "random search"


RIVALS = 9
REMEDIES = ("scale-free", "reversed", "smallest", "random search")
"""Aims that seldom find anything unless gradients are masked. One that does takes every image."""

ALL, _MANY, _SAMPLE, _NONE = Reach(0, 1), Reach(0.55, 0.2), Reach(2, 0.1), Reach(2, 0)
_NEAR, _NEARER, _NEAREST = Reach(0.78, 0.03), Reach(0.9, 0), Reach(0.94, 0)

AT_THE_NEAREST = Gradients(ALL, "rivals", 10, smoothing=0)
"""With many classes: for the images that have a linearised boundary within eps."""

ROUNDS: tuple[tuple[Gradients | RandomSearch, ...], ...] = (
    (
        Gradients(ALL, "any class", 15, smoothing=0.3),
        Gradients(ALL, "rivals", 10, runs=2, smoothing=0.5),
        Gradients(ALL, "corners", 3, runs=2),
        RandomSearch(ALL, 0, 0, 0.01),
    ),
    (
        Gradients(_MANY, "rivals", 10, runs=RIVALS, smoothing=0.3),
        Gradients(_SAMPLE, "scale-free", 25, runs=2),
        Gradients(_SAMPLE, "reversed", 20),
        Gradients(_SAMPLE, "smallest", 20, runs=2),
        RandomSearch(_MANY, 0.9, 0.01, 0.2),
    ),
    (
        Gradients(_NEAR, "any class", 40, smoothing=1),
        Gradients(_NEAR, "rivals", 40, runs=4, smoothing=0.15),
        Gradients(_NEAR, "scale-free", 40, runs=2),
        Gradients(_NEAR, "corners", 5, runs=RIVALS),
        Gradients(_NEAR, "reversed", 20),
        Gradients(_NONE, "scale-free", 100, runs=RIVALS),
        Gradients(_NONE, "smallest", 100, runs=RIVALS),
        Gradients(_NEAR, "refining", 40, runs=2, smoothing=0.1),
        RandomSearch(_NEAR, 1, 0.2, 1),
    ),
    (
        Gradients(_NEARER, "rivals", 80, runs=4, smoothing=0.5),
        Gradients(_NEARER, "rivals", 50, runs=8, smoothing=0.1),
        Gradients(_NEARER, "smallest", 50),
        Gradients(_NEARER, "refining", 50, runs=4, smoothing=0.1),
        RandomSearch(_NEARER, 1, 0, 1),
    ),
    (
        Gradients(_NEAREST, "rivals", 50, runs=16, smoothing=0.2),
        *(Gradients(_NEAREST, "refining", 50, 8, width) for width in (0.15, 0.05, 0.1, 0.03)),
    ),
)
