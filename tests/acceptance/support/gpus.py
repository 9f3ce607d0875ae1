"""The GPU that a test runs on: a real card, or the mock."""

import os
from pathlib import Path

import pytest
import torch

CUDA = "--device cuda"
HAS_GPU = torch.cuda.is_available()


def use_mock(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("GLOAM_GPU_MODULE", str(Path(os.environ["GLOAM_BUILD"], "gloam_mock_gpu.so")))
