"""How a network wants photographs brought to its size. ``data.resizing`` carries it out."""

from dataclasses import dataclass
from typing import Literal

from PIL import Image
from torch import nn

from advnoise._helpers.settings import check_choice, check_count


@dataclass(frozen=True, kw_only=True)
class Resizing:
    """A resize and a centre crop. The default is ImageNet's usual one, as in torchvision.

    Args:
        resize: A side, or (height, width). For images of another size than ``crop``, it changes
            in proportion.
        crop: A side, or (height, width).
        interpolation: The name of a Pillow filter, such as ``"bilinear"`` or ``"bicubic"``.
        mode: As timm's ``crop_mode``. The image covers ``resize`` (``"center"``), is stretched to
            it (``"squash"``), or fits within it (``"border"``).
        fill: The 8-bit colour where the crop reaches beyond the image.
        round_down: Where the centre falls between two pixels, go up and left as transformers does.
        margin: Further pixels on each side, at the same scale, for a random crop to choose from.
            They mirror the image where it ends.

    Example:
        >>> resizing = advnoise.models.Resizing(resize=36, crop=32, interpolation="bicubic")
        >>> advnoise.models.Preprocessed(model, resizing=resizing).input_size
        (32, 32)
    """

    resize: int | tuple[int, int] = 256
    crop: int | tuple[int, int] = 224
    interpolation: str = "bilinear"
    mode: Literal["center", "squash", "border"] = "center"
    fill: tuple[int, ...] = (0, 0, 0)
    round_down: bool = False
    margin: int = 0

    def __post_init__(self) -> None:
        for name in ("resize", "crop"):
            given = getattr(self, name)
            height, width = (given, given) if isinstance(given, int) else given
            check_count(name, min(height, width))
            object.__setattr__(self, name, height if height == width else (height, width))
        check_choice("interpolation", self.interpolation, _FILTERS)
        check_choice("mode", self.mode, ("center", "squash", "border"))
        if self.margin < 0:
            raise ValueError(f"margin must not be negative, as {self.margin} is.")


_FILTERS = tuple(member.name.lower() for member in Image.Resampling)


def resizing_of(model: nn.Module | None) -> Resizing:
    """The network's own resizing if it states one, and otherwise the usual one."""
    own = getattr(model, "resizing", None)
    return own if isinstance(own, Resizing) else Resizing()
