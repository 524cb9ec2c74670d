"""The options that several commands share, and how they are parsed."""

import re
from enum import Enum
from fractions import Fraction
from pathlib import Path
from typing import Annotated

from typer import Argument, BadParameter, Option


def fraction(text: str | float) -> float:
    """Read ``8/255`` as well as ``0.03``."""
    try:
        numerator, _, denominator = str(text).partition("/")
        return float(Fraction(numerator.strip()) / Fraction(denominator.strip() or 1))
    except (ValueError, ZeroDivisionError):
        raise BadParameter(f"write a number or a fraction such as 8/255, not {text!r}") from None


def per_channel(texts: list[str] | None) -> list[float] | None:
    """Read ``0.485,0.456,0.406``, also in brackets or spread over several options."""
    words = re.split(r"[\s,()\[\]]+", " ".join(texts or ()))
    return [fraction(word) for word in words if word] if texts else None


def class_or_name(text: str | None) -> int | str | None:
    return int(text) if text is not None and text.lstrip("-").isdigit() else text


Method = Enum(  # type: ignore[misc]
    "Method",
    {
        name: name.lower()
        for name in ("FGSM", "BIM", "PGD", "APGD", "Square", "DeepFool", "FAB", "FMN", "LBFGS")
    }
    | {"OnePixel": "one-pixel", "WorstCase": "worst-case", "AutoAttack": "auto-attack"}
    | {"CarliniWagner": "carlini-wagner", "SigmaZero": "sigma-zero", "SparseRS": "sparse-rs"}
    | {"RayS": "rays", "CGBA": "cgba", "TransferAttack": "transfer"},
)

MODEL_HELP = "A torchvision, timm or Hugging Face name, or your own file.py:function."

Images = Annotated[Path, Argument(help="Class folders, a flat folder, or one image.")]
FitImages = Annotated[Path | None, Argument(help="The fitting images. None: data-free.")]
Model = Annotated[str, Option("--model", "-m", help=MODEL_HELP)]
Weights = Annotated[Path | None, Option(help="Your own checkpoint. It may have other classes.")]
LabelFile = Annotated[Path | None, Option(help="A CSV or text file of file names and labels.")]
Classes = Annotated[Path | None, Option(help="A text file of class names, a line per output.")]
Mean = Annotated[
    list[str] | None,
    Option(metavar="NUMBERS", help="Subtracted in training, as in 0.485,0.456,0.406. 0 for none."),
]
Std = Annotated[
    list[str] | None,
    Option(metavar="NUMBERS", help="Divided by in training, as in 0.229,0.224,0.225. 1 for none."),
]
Prompt = Annotated[
    list[str] | None, Option(help='For CLIP, as in "a photo of a {}." Repeat it to average.')
]
Size = Annotated[int | None, Option(min=1, help="The side to crop to. By default, the model's.")]
AttackName = Annotated[
    Method | None,
    Option("--attack", "-a", case_sensitive=False, help="The attack. By default, pgd."),
]
Eps = Annotated[
    float | None, Option(parser=fraction, metavar="NUMBER", help="The bound, as in 8/255.")
]
Norm = Annotated[str | None, Option(help="linf, l2, l1 or l0 (a count of pixels).")]
Steps = Annotated[int | None, Option(help="The number of steps.")]
StepSize = Annotated[float | None, Option(parser=fraction, metavar="NUMBER", help="As in 1/255.")]
Loss = Annotated[str | None, Option(help="ce, margin, dlr or mse.")]
Target = Annotated[str | None, Option(help="A class name or index, least_likely or random.")]
Budget = Annotated[int | None, Option(help="Image-gradients to spend on each fit.")]
Queries = Annotated[
    int | None, Option(help="Queries per image for a black-box attack, or gradients for transfer.")
]
Topk = Annotated[list[int] | None, Option(help="A k to rate. Repeat it for several.")]
Seed = Annotated[int, Option(help="Makes the run repeatable.")]
BatchSize = Annotated[int, Option(min=1, help="Images per batch.")]
Device = Annotated[str | None, Option(help="By default, the GPU if there is one.")]
FailUnder = Annotated[
    float | None,
    Option(
        parser=fraction,
        metavar="NUMBER",
        help="As in 0.5. Exit with status 3 if the robust accuracy is lower, or is in doubt.",
    ),
]
Test = Annotated[Path | None, Option(help="Other images, to rate the result on.")]
Json = Annotated[bool, Option("--json", help="Print JSON, and no tables.")]
