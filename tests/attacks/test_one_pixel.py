"""OnePixel under L0, and its eps as a distance."""

import pytest
import torch

import advnoise
from tests.helpers import sizes

SHORT = {"steps": 2, "population": 6, "seed": 0}


@pytest.mark.parametrize("settings", [{"eps": 3}, {"pixels": 3}, {"eps": 3, "norm": "l0"}])
def test_it_reports_pixels(settings, problem):
    attack = advnoise.OnePixel(**settings, **SHORT)
    result = attack.run(*problem)
    assert (attack.norm, attack.eps, result.distance.max()) == ("l0", 3, 3)
    assert torch.equal(result.distance.long(), sizes(result.images - problem[1], "l0"))


@pytest.mark.parametrize("settings", [{}, {"norm": "linf"}])
def test_a_fraction_is_how_far_the_pixels_move(settings, problem):
    result = advnoise.OnePixel(eps=0.1, pixels=2, **settings, **SHORT).run(*problem)
    assert result.distance.max().item() == pytest.approx(0.1)
    assert sizes(result.images - problem[1], "l0").max() == 2


def test_a_curve_counts_pixels(problem):
    curve = advnoise.evaluate(problem[0], [problem[1:]], advnoise.OnePixel(**SHORT), eps=[0, 1, 40])
    assert 0 == curve[0].error[1] <= curve[1].error[1] < curve[40].error[1]


def test_an_eps_is_never_guessed(problem):
    with pytest.raises(ValueError, match="Say what eps=8 means"):
        advnoise.OnePixel(eps=8, bounds=(0, 255))
    with pytest.raises(ValueError, match=r"Say what eps=0\.1 means"):
        advnoise.evaluate(problem[0], [problem[1:]], advnoise.OnePixel(), eps=0.1)
    with pytest.raises(ValueError, match="Give one"):
        advnoise.OnePixel(eps=2, pixels=3)
    assert advnoise.OnePixel(pixels=8, bounds=(0, 255)).eps == 8
