"""The first universal perturbation, which is the baseline for later ones."""

import math
from dataclasses import dataclass
from itertools import islice
from typing import ClassVar

import torch

from advnoise._helpers.settings import check_count
from advnoise._helpers.state import rewinding
from advnoise.attacks.minimal.deepfool import DeepFool
from advnoise.data import loaders
from advnoise.data.loaders import Loader
from advnoise.threat.norms import NORMS
from advnoise.universal import stream
from advnoise.universal.base import Universal
from advnoise.universal.fitting import Epoch, Fitting, count_faults


@dataclass(frozen=True, kw_only=True)
class DeepFoolNoise(Universal):
    """The method of Moosavi-Dezfooli et al. (2017): add each unfooled image's DeepFool change.

    It goes one image at a time, so several ranks take turns, each with its share of the images. It
    refuses a model that mixes its rows.

    Args:
        epochs: The most passes over the loader.
        fooling_rate: Stop after a pass that leaves this share of predictions changed.
        budget: Also stop once this many image-gradients are spent.
        steps: DeepFool's most iterations per image.
        norm: ``"linf"`` or ``"l2"``.
        target: It takes none. :class:`UniversalNoise` does.

    Example:
        >>> noise = advnoise.DeepFoolNoise(epochs=1, seed=0).fit(model, loader)
    """

    epochs: int = 5
    fooling_rate: float = 0.8
    steps: int = 10

    norms: ClassVar[tuple[str, ...]] = ("linf", "l2")

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("epochs", self.epochs)
        check_count("steps", self.steps)
        if self.target is not None:
            raise ValueError("DeepFoolNoise has no target. Use UniversalNoise(target=...).")

    def learn(self, fitting: Fitting, loader: Loader | None) -> None:
        if loader is None or len(fitting.backends) > 1:
            raise ValueError("DeepFoolNoise needs a loader, and one source network.")
        if loaders.length(loader) is None:
            raise ValueError("DeepFoolNoise reads its loader many times, so it needs a length.")
        fit, ranks, budget = fitting.fit, fitting.ranks, self.budget or math.inf
        share = ranks.share(loader)
        count = _count(share)
        if not sum(ranks.gather(count)):
            raise ValueError(loaders.EMPTY)
        if any(ranks.gather(count and self._mixes_rows(fitting, share))):
            raise ValueError(
                "DeepFoolNoise goes one image at a time, but the model mixes its rows or takes one "
                "batch size only. Use UniversalNoise, which keeps the loader's batch size."
            )
        examples = stream.examples(share, self.epochs * count, fitting) if count else iter(())
        spent_elsewhere = 0
        for epoch in range(1, self.epochs + 1):
            for turn in range(ranks.size):
                for image, _ in islice(examples, count if turn == ranks.rank else 0):
                    if fit.gradients + spent_elsewhere < budget:
                        self._push(fitting, image[None])
                noise = ranks.gather(fit.noise.cpu())[turn]
                fit.noise = fit.noise if turn == ranks.rank else noise.to(fitting.device)
                spent_elsewhere = sum(ranks.gather(fit.gradients)) - fit.gradients
            rate = fitting.rate(share, fit.noise, ranks.size > 1 and "shards")[0].fooling_rate
            fit.history.append(Epoch(0, epoch, rate, {}))
            if rate >= self.fooling_rate or fit.gradients + spent_elsewhere >= budget:
                break
        fit.noises = [fit.noise]

    def _mixes_rows(self, fitting: Fitting, share: Loader) -> bool:
        """Whether an image by itself would meet another model than it does in its batch."""
        with rewinding():  # a loader draws a seed when it starts
            images = self.space.normalize(fitting.points(next(loaders.batches(share)).images))
        behaviour = fitting.backends[0].examine(images, thorough=True)
        return len(images) > 1 and not behaviour.independent

    def _push(self, fitting: Fitting, points: torch.Tensor) -> None:
        """Add the smallest change that fools the network on this image, if the noise does not."""
        (backend,), fit, space = fitting.backends, fitting.fit, self.space
        if not fit.noise.numel():
            fit.noise = torch.zeros_like(points[0])
        noisy = space.normalize((points + fit.noise).clamp(*self.bounds))
        attack = DeepFool(steps=self.steps, refine=0, **vars(space))
        search = attack.search(backend, noisy, fitting.predict(points), stop_early=True)
        before = backend.gradients
        found = attack.answer(search)
        if search.goal.met(search.verdict(found)).item():
            fit.noise = NORMS[self.norm].project(
                fit.noise + found - search.threat.origin, self.radius
            )[0]
        if backend.gradients > before:
            fitting.spend(backend.gradients - before, count_faults(search.gradients.largest))


def _count(share: Loader) -> int:
    """The images in one pass. A rank may have none."""
    items = loaders.indices(share)
    return sum(len(one.images) for one in loaders.batches(share)) if items is None else len(items)
