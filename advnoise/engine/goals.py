"""From the labels and target that a caller gives to a goal."""

import torch
from torch import Tensor

from advnoise.backends.backend import Backend
from advnoise.threat.goal import AUTOMATIC_TARGETS, Goal, Target, automatic_target, is_per_image
from advnoise.threat.labels import Labels, class_index


def needs_clean_pass(labels: Labels | None, target: Target | None) -> bool:
    return labels is None or (isinstance(target, str) and target in AUTOMATIC_TARGETS)


def goal_of(
    backend: Backend,
    images: Tensor,
    labels: Labels | None,
    target: Target | None,
    k: int = 1,
    clean_logits: Tensor | None = None,
) -> Goal:
    """Check what the caller gave, and run the model only for what is left to work out."""
    backend.classes.k = k
    classes = None if labels is None else backend.classes.read(labels, images)
    if isinstance(target, str) and target not in AUTOMATIC_TARGETS:
        target = class_index(target, backend.class_names)
    if classes is None or isinstance(target, str):
        clean_logits = backend.logits(images) if clean_logits is None else clean_logits
        backend.check_classes(clean_logits)
        classes = clean_logits.argmax(1) if classes is None else classes
        if isinstance(target, str):
            if backend.labels_only:
                raise ValueError(f"target={target!r} needs scores. Give a class index.")
            return Goal(classes, automatic_target(target, clean_logits, classes), k)
    if target is not None:
        if not is_per_image(target):
            target = torch.as_tensor(target).expand(len(images))
        target = backend.classes.read(target, images, "target")
    if clean_logits is not None:
        backend.check_classes(clean_logits)
    return Goal(classes, target, k)
