"""Noise files and image files."""

import os

import pytest
import torch
from safetensors.torch import save_file

from advnoise import data, io

NOISE = torch.tensor([[[0.03, -0.04]]])


def test_a_noise_comes_back_with_its_facts(tmp_path):
    io.save_noise(NOISE, tmp_path / "n.safetensors", eps=0.05, norm="l2", source="résumé")
    saved = io.load_noise(tmp_path / "n.safetensors")
    assert torch.equal(saved.noise, NOISE)
    assert (saved.eps, saved.norm, saved.source, saved.bounds) == (0.05, "l2", "résumé", (0, 1))


def test_format_one_opens(tmp_path):
    header = (
        b'{"__metadata__":{"advnoise_format":"1","eps":"12.75","norm":"linf","source":"net",'
        b'"bounds":"[0.0, 255.0]"},"noise":{"dtype":"F32","shape":[1],"data_offsets":[0,4]}}'
    )
    (tmp_path / "n").write_bytes(len(header).to_bytes(8, "little") + header + b"\x00\x00\x20\x41")
    assert io.load_noise(tmp_path / "n") == io.SavedNoise(
        torch.tensor([10.0]), 12.75, "linf", "net", (0, 255)
    )


def test_foreign_newer_and_broken_files(tmp_path):
    save_file({"noise": NOISE}, tmp_path / "foreign")
    assert io.load_noise(tmp_path / "foreign").eps == pytest.approx(0.04)
    save_file({"noise": NOISE}, tmp_path / "newer", {"advnoise_format": "2"})
    torch.save(NOISE, tmp_path / "pickle")
    for name, message in (("newer", "newer advnoise"), ("pickle", "not a safetensors file")):
        with pytest.raises(ValueError, match=message):
            io.load_noise(tmp_path / name)


def test_a_failed_save_keeps_the_old_file(tmp_path, monkeypatch):
    path = tmp_path / "n.safetensors"
    io.save_noise(NOISE, path)
    with pytest.raises(ValueError, match="more than eps"):
        io.save_noise(NOISE, path, eps=0.01)
    monkeypatch.setattr(os, "fsync", lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        io.save_noise(-NOISE, path)
    assert torch.equal(io.load_noise(path).noise, NOISE) and list(tmp_path.iterdir()) == [path]


def test_images_off_the_grid_are_rounded_towards_their_originals(problem, tmp_path):
    clean = problem[1][:1]
    changed = (clean + 0.03 * torch.randn_like(clean).sign()).clamp(0, 1)
    with pytest.raises(ValueError, match="originals="):
        io.save_images(changed, [tmp_path / "a.png"])
    saved = io.save_images(changed, [tmp_path / "a.png"], originals=clean)
    assert torch.equal(data.read_image(tmp_path / "a.png"), saved[0])
    assert (saved - clean).abs().max() == pytest.approx(7 / 255, abs=1e-6)


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["a.png", "b.JPG"], "lossy"),
        (["a.png", "A.PNG"], "both"),
        (["a.png", "mine.png"], "exists"),
    ],
)
def test_nothing_is_written_if_any_destination_is_bad(names, message, problem, tmp_path):
    (tmp_path / "mine.png").write_text("mine")
    with pytest.raises((ValueError, FileExistsError), match=message):
        io.save_images(problem[1][:2], [tmp_path / name for name in names])
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]
