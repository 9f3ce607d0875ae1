"""Finds gloam's compiled files, and checks that they fit the installed torch. Nothing here imports torch."""

import os
from importlib import metadata
from pathlib import Path

PACKAGE = Path(__file__).resolve().parent
TORCH_RECORD = "torch-version.txt"


class InstallationError(ImportError):
    """The compiled files are missing, or cannot be used with this torch."""


def compiled_file(name: str) -> Path:
    file = _compiled_folder() / name
    if not file.exists():
        raise InstallationError(f"there is no {file}. In a checkout, run scripts/build. Or else install gloam again.")
    return file


def matching_torch() -> Path:
    """The folder of the installed torch, which must be the build's own: LibTorch's ABI changes with each release."""
    wanted = compiled_file(TORCH_RECORD).read_text().strip()
    try:
        torch = metadata.distribution("torch")
    except metadata.PackageNotFoundError:
        raise InstallationError(
            f"this gloam was built for torch {wanted}, and no torch is installed. Run `pip install torch=={wanted}`."
        ) from None
    if torch.version != wanted:
        raise InstallationError(
            f"this gloam was built for torch {wanted}, but torch {torch.version} is installed. "
            f"Run `pip install torch=={wanted}`, or build gloam for the torch that you have: "
            "`pip install scikit-build-core`, then "
            "`pip install --no-build-isolation --no-cache-dir --force-reinstall --no-deps URL_OR_CHECKOUT`."
        )
    return Path(str(torch.locate_file("torch")))


def _compiled_folder() -> Path:
    """A wheel has the files in this package. A checkout has them in the folder that `build/gloam` leads to."""
    if (PACKAGE / TORCH_RECORD).exists():
        return PACKAGE
    return Path(os.environ.get("GLOAM_BUILD") or (PACKAGE.parents[1] / "build" / "gloam").resolve().parent)
