"""The files of the prompt cache hold prompts, so only their owner may read them."""

import pytest
import torch

from blockq.worker.engine.prompt_cache.folder import PromptFolder


def opened(path, *, read_only=False):
    return PromptFolder(path, "model", 2**20, read_only=read_only)


def modes(folder):
    return [path.stat().st_mode & 0o777 for path in (folder, *sorted(folder.iterdir()))]


@pytest.fixture
def folder(tmp_path):
    opened(tmp_path / "cache").write((1, 2), [torch.zeros(1, 4)], named=True)
    return tmp_path / "cache"


@pytest.fixture
def public(folder):
    folder.chmod(0o755)
    next(folder.iterdir()).chmod(0o644)
    return folder


def test_new_folder_and_its_files_are_private(folder):
    assert modes(folder) == [0o700, 0o600]


def test_existing_ones_become_private_unless_it_may_only_read(public):
    opened(public, read_only=True)
    assert modes(public) == [0o755, 0o644]
    assert opened(public).named() == [(1, 2)]
    assert modes(public) == [0o700, 0o600]


def test_folder_with_other_files_keeps_its_mode_and_theirs(public):
    (public / "notes.txt").touch()
    (public / "notes.txt").chmod(0o644)
    opened(public)
    assert modes(public) == [0o755, 0o600, 0o644]
