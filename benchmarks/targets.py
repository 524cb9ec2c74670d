"""How many test images a targeted noise or patch turns into its target, as the mean over seeds.

    python -m benchmarks.targets --fit FOLDER --photos FOLDER [CASE ...]

Images of the target's own class are left out, and each image meets a patch at two random places.
"""

from functools import partial
from statistics import fmean

import numpy as np
import torch
from torch.utils.data import DataLoader

import advnoise
from benchmarks.common import DEVICE, hardware, parser_for, photographs, show, timed

# The targets of SGD-UAP's published noises, and those of a common baseline for patches.
NOISE_TARGETS = (611, 734, 854, 859)
PATCH_TARGETS = (1, 629, 779, 859, 953)
PATCH_SIDE, PLACES = 48, 2


@torch.no_grad()
def hits(model, target, change, repeats=1):
    images, labels = test
    if not callable(change):
        apply = advnoise.apply_patch if isinstance(change, advnoise.Patch) else advnoise.apply_noise
        return hits(model, target, lambda batch: apply(batch, change), repeats)
    torch.manual_seed(0)
    batches = images[labels != target].split(8) * repeats
    predictions = torch.cat([model(change(batch)).argmax(1) for batch in batches])
    return 100 * float((predictions == target).float().mean())


def row(model, target, method, fit, repeats=1):
    runs = [timed(partial(fit, target=target, seed=seed)) for seed in options.seeds]
    found = [hits(model, target, change, repeats) for change, _ in runs]
    result = {"target": f"{target}, {model.class_names[target]}", "method": method}
    result |= {"hits": f"{fmean(found):.1f}", "by seed": np.round(found, 1).tolist()}
    result["seconds"] = f"{fmean(seconds for _, seconds in runs):.3g}"
    print(result, flush=True)
    return result


def noises(name, budget, targets):
    model = advnoise.models.load(name, device=DEVICE)
    fit = partial(advnoise.universal_noise, model, fitting, eps=10 / 255, budget=budget)
    return [row(model, target, f"{name}, {budget}", fit) for target in options.targets or targets]


def patches(budget, targets):
    model = advnoise.models.load("resnet18.tv_in1k", device=DEVICE)
    fit = partial(advnoise.universal_patch, model, fitting, size=PATCH_SIDE, budget=budget)
    return [
        row(model, target, f"patch, {budget}", fit, PLACES) for target in options.targets or targets
    ]


def beside_art(target=859):
    """ART has no time limit, so it gets as many images as it has time for, and places its patch."""
    from art.attacks.evasion import AdversarialPatchPyTorch

    from benchmarks.peers import art_classifier

    rows = patches(1000, [target])
    model = advnoise.models.load("resnet18.tv_in1k", device=DEVICE)
    images, scale = photographs(options.fit)[0].cpu(), PATCH_SIDE / 224

    def fit(rate, batch_size, target, seed):
        torch.manual_seed(seed)
        np.random.seed(seed)  # noqa: NPY002
        attack = AdversarialPatchPyTorch(
            art_classifier(model, images.to(DEVICE)),
            *(0.0, scale, scale),
            learning_rate=rate,
            max_iter=1,
            batch_size=batch_size,
            patch_shape=(3, PATCH_SIDE, PATCH_SIDE),
            patch_type="square",
            verbose=False,
        )

        def on(count):
            chosen = images[torch.randperm(len(images)).repeat(10)[:count]]
            return timed(lambda: attack.generate(chosen.numpy(), np.full(count, target)))[1]

        spent = on(64)
        on(int(64 * (float(rows[0]["seconds"]) - spent) / spent))
        return lambda batch: torch.as_tensor(
            attack.apply_patch(batch.cpu().numpy(), scale), device=DEVICE
        )

    for rate, batch_size in ((5.0, 16), (0.1, 4)):  # as it comes, and for a short run
        method = f"ART, rate {rate}, batch {batch_size}"
        rows.append(row(model, target, method, partial(fit, rate, batch_size), PLACES))
    return rows


CASES = {
    "resnet18": lambda: noises("resnet18.tv_in1k", 2000, [859]),
    "resnet50": lambda: noises("resnet50.tv_in1k", 8000, NOISE_TARGETS),
    "patch": lambda: patches(4000, PATCH_TARGETS),
    "art": beside_art,
}

if __name__ == "__main__":
    parser = parser_for(__doc__, CASES, "fit", "photos")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
    parser.add_argument("--targets", type=int, nargs="+", help="in place of each case's own")
    options = parser.parse_args()
    fitting = DataLoader(advnoise.data.ImageFolder(options.fit, size=224), 32)
    test = photographs(options.photos)
    print(hardware())
    for case in options.cases or CASES:
        show(CASES[case]())
