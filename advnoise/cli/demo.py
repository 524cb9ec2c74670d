"""The demo: the whole library on a few photographs that scikit-image ships."""

from pathlib import Path

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader
from torchvision.transforms import v2

import advnoise
from advnoise._helpers.extras import require

# None has a known copyright restriction; scikit-image's documentation gives the credits.
_SUBJECT = "chelsea.png"
_FITTING = ("astronaut.png", "rocket.jpg", "camera.png", "coins.png", "brick.png", "grass.png")
_TESTING = ("chelsea.png", "coffee.png", "clock_motion.png", "gravel.png")


def run_demo(picture: Path, device: torch.device) -> None:
    photographs = Path(require("skimage.data", "The demo").__file__).parent
    model = advnoise.models.load("resnet18.tv_in1k", device=device)

    image = advnoise.data.read_image(photographs / _SUBJECT, 224)[None].to(device)
    print(f"ResNet-18 sees: {_describe(model, image)}")
    unlikely = advnoise.targeted_bim(model, image, "least_likely", eps=2 / 255, steps=20)
    print(f"Aimed at its least likely class, within 2/255: {_describe(model, unlikely)}")
    shark = advnoise.targeted_bim(
        model, image, "great white shark", eps=5 / 255, steps=25, step_size=0.2 / 255, loss="mse"
    )
    print(f"Aimed at a shark, within 5/255: {_describe(model, shark)}")
    advnoise.plot.panels(model, image, shark).savefig(picture)
    print(f"The picture is in {picture}")

    torch.manual_seed(0)
    fitting, testing = (_crops(photographs, names) for names in (_FITTING, _TESTING))
    models = {
        "resnet18": model,
        "mobilenetv2": advnoise.models.load("mobilenetv2_100.ra_in1k", device=device),
    }
    print(f"\nFitting a universal noise for each network, on crops of {len(_FITTING)} photographs")
    recipe = advnoise.UniversalNoise(budget=300, seed=0)
    table = advnoise.transfer.matrix(models, testing, recipe, fit_loader=fitting)
    fooled = table.reports["resnet18"]["resnet18"].fooling_rate
    print(
        f"On crops of {len(_TESTING)} other photographs, ResNet-18's noise changes "
        f"{fooled.hits} of its {fooled.count} predictions.\n\n{table}"
    )


def _describe(model: nn.Module, image: Tensor) -> str:
    with torch.no_grad():
        confidence, index = model(image)[0].softmax(0).max(0)
    return f"{vars(model)['class_names'][index]} ({100 * confidence:.0f} %)"


def _crops(folder: Path, names: tuple[str, ...]) -> DataLoader[Tensor]:
    crop = v2.RandomResizedCrop(224, scale=(0.4, 1))
    wholes = [advnoise.data.read_image(folder / name) for name in names]
    return DataLoader([crop(whole).clamp(0, 1) for whole in wholes for _ in range(8)], 8)  # type: ignore[arg-type]
