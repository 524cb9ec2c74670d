"""Run by test_resuming.py, alone or under torchrun: an evaluation that may kill itself."""

import os
import signal
import sys
from pathlib import Path

import torch.distributed as dist

import advnoise
from tests.helpers import Counting, loader_of, small_problem

ATTACK = advnoise.PGD(eps=0.008, steps=4, seed=0)


class Mortal(Counting):
    """Ends the run once it has given this many gradients."""

    lifetime, killed = None, False

    def forward(self, images):
        if self.lifetime is not None and self.with_gradient >= self.lifetime:
            if self.killed:
                os.kill(os.getpid(), signal.SIGKILL)
            raise KeyboardInterrupt
        return super().forward(images)


def setting(lifetime=None, **options):
    network, images, labels = small_problem(count=48)
    model = Mortal(network)
    model.lifetime = lifetime
    return model, loader_of(images, labels, **{"batch_size": 4, "shuffle": True} | options)


if __name__ == "__main__":
    folder, ending = Path(sys.argv[1]), sys.argv[2]
    if dist.is_torchelastic_launched():
        dist.init_process_group("gloo")
    model, loader = setting()
    whole = advnoise.evaluate(model, loader, ATTACK, out=folder / f"whole, {ending}")
    work, model.with_gradient = model.with_gradient, 0
    if ending == "killed" and os.environ.get("RANK", "1") == "1":
        model.lifetime, model.killed = work * 2 // 3, True
    advnoise.evaluate(model, loader, ATTACK, out=folder / "run")
    assert model.with_gradient < 0.7 * work
    if dist.is_initialized():
        dist.destroy_process_group()
