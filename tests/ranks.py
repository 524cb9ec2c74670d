"""Run by test_distributed.py under torchrun. It saves what this rank found."""

import copy
import sys
from datetime import timedelta
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import advnoise
from tests.helpers import Counting, Wrapped, loader_of, small_problem
from tests.test_training import by_hand, double_problem, extended, ours, plain_loss, three_steps

ATTACK = advnoise.BIM(eps=0.01)
STUDY = {"sizes": (13, 5, 7), "epochs": 1, "starts": 2, "batch_size": 4}


def rows(report):
    return {name: column.tolist() for name, column in report.per_image.items()}


def evaluations(rank):
    model, images, labels = small_problem(count=101)
    torch.manual_seed(rank)
    dataset, own = TensorDataset(images, labels), slice(70) if rank else slice(70, None)
    loaders = {
        "padded": DataLoader(dataset, 8, sampler=DistributedSampler(dataset)),
        "dropping": DataLoader(dataset, 8, sampler=DistributedSampler(dataset, drop_last=True)),
        "same": DataLoader(dataset, 8),
        "shuffled": DataLoader(dataset, 8, shuffle=True),
        "uneven": loader_of(images[own], labels[own]),
        "list": list(DataLoader(dataset, 8)),
        "generator": iter(DataLoader(dataset, 8)),
        "own generator": iter(loader_of(images[own], labels[own])),
        "one rank empty": [(images, labels)] * rank,
    }
    reports = {name: advnoise.evaluate(model, loader, ATTACK) for name, loader in loaders.items()}
    found = {name: report.records() for name, report in reports.items()}
    originals = advnoise.data.ImageFolder(Path(sys.argv[1], "in"))
    reports["export"] = advnoise.attack_folder(model, originals, ATTACK, Path(sys.argv[1], "out"))
    if rank == 0:
        found["alone"] = advnoise.evaluate(
            model, loaders["same"], ATTACK, distributed=False
        ).records()
    counting = Counting(model)
    table = advnoise.transfer.matrix({"net": counting}, loaders["padded"], ATTACK)
    return {
        "reports": found,
        "rows": {name: rows(report) for name, report in reports.items()},
        "matrix": table.error[1].tolist(),
        "attacked": counting.with_gradient // ATTACK.steps,
        "noise": advnoise.universal_noise(model, loaders["padded"], budget=400, seed=0),
        "paper": advnoise.UniversalNoise.paper(epochs=1).fit(
            model, loaders["uneven"], validation_loader=loaders["same"]
        ),
        "study": advnoise.experiment.study(
            dataset, Path(sys.argv[1], "study"), {"net": model}, **STUDY
        ).records(),
    }


def deepfool_noises(rank):
    """Also the images that each fit went through, which it first shows to the model alone."""
    network, images, labels = small_problem(count=7)
    dataset, found = TensorDataset(images, labels), {}
    loaders = {
        "padded": DataLoader(dataset, 4, sampler=DistributedSampler(dataset)),
        "first rank empty": [(images, labels)] * rank,
    }
    for name, loader in loaders.items():
        seen = set()

        def note(batch, seen=seen):
            if len(batch) == 1:
                seen.update((images == batch).flatten(1).all(1).nonzero().flatten().tolist())
            return batch

        fit = advnoise.DeepFoolNoise(epochs=1, seed=0).run(Wrapped(network, note), loader)
        found[name] = fit.noise, sorted(seen), float(fit.history[0].objective)
    return {"deepfool": found}


def trainings(rank):
    model, images, labels = double_problem()
    batches = images[rank::2], labels[rank::2]
    wrap = lambda network: DistributedDataParallel(copy.deepcopy(network))  # noqa: E731
    found = {
        "ours": three_steps(wrap(model), *batches, ours),
        "by hand": three_steps(wrap(model), *batches, by_hand),
        "two passes": three_steps(wrap(model), *batches, partial(ours, clean_share=0.5)),
        "layer": three_steps(wrap(extended(model).double()), *batches, plain_loss),
    }
    wrapped = wrap(model)
    if rank == 0:  # a collective call in here would wait for ever
        advnoise.pgd(wrapped, images, labels, eps=0.1)
        advnoise.evaluate(wrapped, [(images, labels)], ATTACK, distributed=False)
    return found


if __name__ == "__main__":
    dist.init_process_group("gloo", timeout=timedelta(seconds=120))
    rank = dist.get_rank()
    if sys.argv[2:] == ["fail"]:
        model, images, labels = small_problem()
        advnoise.evaluate(Wrapped(model, after=lambda z: z + 1 / rank), loader_of(images, labels))
    found = evaluations(rank) | deepfool_noises(rank) | trainings(rank)
    torch.save(found, Path(sys.argv[1], f"{rank}.pt"))
    dist.destroy_process_group()
