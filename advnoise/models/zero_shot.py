"""A CLIP or SigLIP model as a classifier of classes that are only named."""

import logging
import os
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from advnoise._helpers.extras import require
from advnoise.models import recipes
from advnoise.models.checkpoints import load_weights
from advnoise.models.pretrained import Parts, complete

log = logging.getLogger("advnoise")

DEFAULT_PROMPT = "This is a photo of {}."  # that of transformers' zero-shot pipeline
_TEXTS_A_PASS = 256
# A classifier's head shows that a list is a line too long. Here, that line would become a class.
_NO_CLASS = re.compile(r"(#|```|sep=).*|(class[ _])?(class|classes|names?|labels?|category)", re.I)
_KINDS = ("clip", "siglip")


class ZeroShot(nn.Module):
    """The image tower. A logit is the scaled cosine between the image and a class's text."""

    texts: Tensor
    bias: Tensor

    def __init__(self, clip: Any, texts: Tensor) -> None:
        super().__init__()
        self.tower = clip.vision_model
        # SigLIP has no projections, and CLIP no bias.
        self.projection = getattr(clip, "visual_projection", nn.Identity())
        self.register_buffer("bias", getattr(clip, "logit_bias", torch.zeros(1)).detach())
        self.register_buffer("texts", texts * clip.logit_scale.detach().exp())

    def forward(self, images: Tensor) -> Tensor:
        embedding = self.projection(self.tower(pixel_values=images).pooler_output)
        return F.linear(F.normalize(embedding), self.texts) + self.bias


def is_clip(name: str) -> bool:
    """Whether a transformers name is that of a CLIP model that was not given a head."""
    transformers = require("transformers", f"Loading {name!r}")
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    headed = any(one.endswith("ForImageClassification") for one in config.architectures or ())
    return config.model_type in _KINDS and not headed


def from_clip(
    name: str,
    weights: str | os.PathLike[str] | None,
    class_names: list[str] | None,
    prompt: str | Sequence[str] | None,
) -> Parts:
    if class_names is None or len(class_names) < 2:
        raise ValueError(
            f"{name!r} is a CLIP model, which needs the names of at least two classes to choose "
            "from (class_names=, or --classes)."
        )
    if _NO_CLASS.fullmatch(class_names[0]):
        raise ValueError(f"{class_names[0]!r} looks like a heading. List the classes alone.")
    prompts = (
        [DEFAULT_PROMPT] if prompt is None else [prompt] if isinstance(prompt, str) else prompt
    )
    if not prompts or not all("{}" in one for one in prompts):
        raise ValueError(
            f"A prompt needs {{}} where the class's name goes, as in {DEFAULT_PROMPT!r}"
        )
    transformers = require("transformers", f"Loading {name!r}")
    clip = complete(transformers.AutoModel, name).eval()
    if weights is not None:
        load_weights(clip, weights)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    processor = transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False)

    words = [*map(_in_words, class_names)]
    if twice := [one for one, count in Counter(map(str.lower, words)).items() if count > 1]:
        log.warning(f"CLIP cannot tell apart the classes that share the names {twice}.")
    # Radford et al. (2021) average several prompts in the embedding's space.
    embedded = [_embed(clip, tokenizer, [one.replace("{}", w) for w in words]) for one in prompts]
    network = ZeroShot(clip, F.normalize(torch.stack(embedded).mean(0)))
    return Parts(network, class_names, recipes.of_processor(processor, 3))


def _in_words(name: str) -> str:
    from advnoise.data.imagenet import wordnet_id  # data imports models

    return name.removeprefix(wordnet_id(name) or "").replace("_", " ").strip(" -") or name


@torch.no_grad()
def _embed(clip: Any, tokenizer: Any, texts: list[str]) -> Tensor:
    limit = clip.config.text_config.max_position_embeddings
    if long := [text for text in texts if len(tokenizer(text)["input_ids"]) > limit]:
        raise ValueError(f"The model reads {limit} tokens at most, and this has more: {long[0]!r}")
    # SigLIP reads its answer off the last place, and was trained with all of them filled.
    full = {"padding": "max_length", "max_length": limit}
    padding = full if clip.config.model_type == "siglip" else {"padding": True}
    pooled = []
    for first in range(0, len(texts), _TEXTS_A_PASS):
        tokens = tokenizer(texts[first : first + _TEXTS_A_PASS], return_tensors="pt", **padding)
        output = clip.text_model(tokens["input_ids"], tokens.get("attention_mask"))
        pooled.append(output.pooler_output)
    return F.normalize(getattr(clip, "text_projection", nn.Identity())(torch.cat(pooled)))
