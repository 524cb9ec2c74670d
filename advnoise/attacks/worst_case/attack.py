"""The settings of WorstCase, and its choice between a deterministic and a randomised model."""

from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from advnoise._helpers.settings import check_positive
from advnoise.attacks.base import Attack
from advnoise.attacks.worst_case.randomised import run_randomised
from advnoise.attacks.worst_case.rounds import Rounds
from advnoise.engine.search import Search, Stage


@dataclass(frozen=True, kw_only=True)
class WorstCase(Attack):
    r"""The attack to publish a robust accuracy with, under L-infinity, L2, L1 or L0.

    It runs rounds of short attacks, each longer than the last and each on the images that are
    nearer to breaking. A stage goes on to further images for as long as it finds something. Most
    stages take surrogate gradients: in the backward pass alone, a ReLU has the slope
    ``sigmoid(z / (width * mean|z|))``, with a width that falls to zero during a run, and rounding
    has the slope one. Others take the true gradient of a scale-free loss, seek the smallest change,
    or search at random. :doc:`/worst-case` lists them, and what a randomised model gets.

    It has no one paper. For the margin m, and the points :math:`U_s` that stage s finds within
    ``eps`` and the bounds, an image is robust if

    .. math:: \max_s \max_{u \in U_s} m(u) \le 0

    It builds on :class:`APGD`, :class:`FAB`, :class:`FMN`, :class:`SigmaZero`, :class:`Square` and
    :class:`SparseRS`, on the backward approximations of
    `Athalye et al. (2018) <https://arxiv.org/abs/1802.00420>`_, and on the choice of classes of
    `Melamed et al. (2024) <https://arxiv.org/abs/2407.02240>`_.

    Args:
        effort: Scales the length of every stage.

    Example:
        >>> result = advnoise.WorstCase(eps=8 / 255).run(model, images, labels)
    """

    effort: float = 1

    stops_early: ClassVar[bool] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_positive("eps", self.eps or None)
        check_positive("effort", self.effort)
        if self.norm == "l0":
            self.space.check_finite("L0")

    def perturb(self, search: Search) -> Tensor:
        if search.backend.examine(search.threat.source, thorough=True).randomised:
            return run_randomised(search, self.effort)
        _, rows = search.clean_logits, search.open_rows()
        if rows is None or len(rows):
            branch = search.branch(rows, stop_early=True)
            Rounds(branch, self.effort).run()
            search.merge(branch, rows)
            for name, robust in branch.stages:
                if rows is not None:
                    robust = robust.new_zeros(len(search)).index_copy(0, rows, robust)
                search.stages.append(Stage(name, robust))
        return search.best.points
