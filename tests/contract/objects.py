"""The attack object behind each entry point, for rules about its result or its report."""

from unittest.mock import patch

import pytest
import torch
from torch import nn

from advnoise import Attack
from tests.contract.entry_points import ATTACKS, EPS


class _Built(BaseException):
    pass


def _behind(call):
    def stop(attack, *_, **__):
        raise _Built(attack)

    with patch.object(Attack, "search", stop), pytest.raises(_Built) as built:
        call(nn.Flatten(), torch.zeros(2, 3, 8, 8), torch.zeros(2).long(), eps=EPS, seed=0)
    return built.value.args[0]


OBJECTS = {name: _behind(call) for name, call in ATTACKS.items()}


def over_objects(applies=lambda attack: True):
    chosen = {name: attack for name, attack in OBJECTS.items() if applies(attack)}
    return pytest.mark.parametrize("attack", chosen.values(), ids=chosen)
