"""pip installs gloam into new environments, from a wheel and from a git URL, and it works far from the checkout.

The environments borrow this one's packages, since torch is gigabytes. They build with a link to those, and from a
copy of the checkout, and both are gone before anything runs: as pip's own temporary folders would be.
"""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import sysconfig
import venv
from importlib import metadata
from pathlib import Path

import pytest

import files
import tiny

ROOT = files.REPO
PACKAGES = Path(sysconfig.get_path("purelib"))
TORCH = metadata.version("torch")

pytestmark = pytest.mark.slow


class Environment:
    def __init__(self, folder: Path, borrowed: Path) -> None:
        venv.create(folder, symlinks=True)
        self.folder = folder
        self.packages = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
        self.native = self.packages / "gloam_native"
        self.borrow(borrowed)

    def borrow(self, packages: Path) -> None:
        (self.packages / "borrowed.pth").write_text(f"{packages}\n")

    def attempt(self, program: str, *words: object, **variables: str) -> subprocess.CompletedProcess[str]:
        """Runs one of the environment's programs, with no variable that leads back to the checkout."""
        inherited = {name: os.environ[name] for name in ("PATH", "HOME", "GLOAM_CACHE") if name in os.environ}
        command = [self.folder / "bin" / program, *map(str, words)]
        settings = inherited | {"OMP_NUM_THREADS": "1"} | variables
        return subprocess.run(command, cwd=self.folder, env=settings, capture_output=True, text=True, check=False)

    def run(self, program: str, *words: object, **variables: str) -> str:
        result = self.attempt(program, *words, **variables)
        assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
        return result.stdout

    def pip(self, command: str, *words: object) -> None:
        """With no index, pip still checks that the borrowed packages meet every requirement."""
        self.run("python", "-m", "pip", command, "--no-index", "--no-cache-dir", *words)


def build_folder() -> Path:
    return Path(os.environ["GLOAM_BUILD"])


def build_options() -> list[str]:
    """The tools of the finished build, and a launcher that takes its objects."""
    cache = dict(re.findall(r"^(\w+):\w+=(.*)$", (build_folder() / "CMakeCache.txt").read_text(), re.MULTILINE))
    launcher = f"{sys.executable};-S;{files.REPO / 'tests/acceptance/support/reuse_objects.py'};{build_folder()}"
    defines = {name: cache[name] for name in ("CMAKE_CXX_COMPILER", "CMAKE_EXE_LINKER_FLAGS", "GLOAM_CUDA")} | {
        "CMAKE_CXX_COMPILER_LAUNCHER": launcher,
        "CMAKE_CUDA_COMPILER_LAUNCHER": launcher,
        "CMAKE_DISABLE_PRECOMPILE_HEADERS": "ON",
    }
    settings = [f"--config-settings=cmake.define.{name}={value}" for name, value in defines.items()]
    return ["--no-build-isolation", "--check-build-dependencies", *settings]


def commit_checkout(repository: Path) -> Path:
    """A repository of the checkout as it is now, with the changes that are not committed."""
    listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    for name in subprocess.check_output(listing, cwd=ROOT, text=True).split("\0"):
        if (ROOT / name).is_file():
            (repository / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, repository / name)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    for words in (["init", "-q"], ["add", "-A"], ["commit", "-qm", "Copy the checkout"]):
        subprocess.run([*git, *words], cwd=repository, check=True)
    return repository


@pytest.fixture(scope="module")
def environments(tmp_path_factory) -> dict[str, Environment]:
    work, passing = tmp_path_factory.mktemp("installed"), tmp_path_factory.mktemp("passing")
    repository = commit_checkout(passing / "repository")
    (link := passing / "packages").symlink_to(PACKAGES)

    builder = Environment(passing / "builder", link)
    builder.pip("wheel", *build_options(), "--no-deps", "--wheel-dir", passing, repository)
    from_wheel = Environment(work / "from wheel", PACKAGES)
    from_wheel.pip("install", *passing.glob("gloam-*.whl"))

    from_git = Environment(work / "from-git", link)
    from_git.pip("install", *build_options(), f"git+{repository.as_uri()}")
    from_git.borrow(PACKAGES)

    shutil.rmtree(passing)
    return {"wheel": from_wheel, "git": from_git}


@pytest.fixture(params=["wheel", "git"])
def installed(request, environments) -> Environment:
    return environments[request.param]


@pytest.mark.parametrize(("way", "ranks"), [("wheel", 1), ("git", 2)])
def test_the_installed_command_learns_from_conversations(environments, way, ranks, tmp_path):
    installed = environments[way]
    examples = shutil.copytree(ROOT / "examples", tmp_path / "examples")
    installed.run("gloam", "init", "--config", examples / "tiny-glm/config.json", "--output-dir", tmp_path / "model")
    inputs = ["--model", tmp_path / "model", "--dataset", examples / "conversations.jsonl"]
    options = f"--device cpu --nproc {ranks} --batch-size 8 --max-steps 8 --warmup-steps 0 --learning-rate 0.01".split()
    options += ["--target-modules", "all-linear"]
    installed.run("gloam", "train", *inputs, "--output-dir", tmp_path / "run", *options, GLOAM_CACHE=str(tmp_path))
    losses = [json.loads(line)["loss"] for line in (tmp_path / "run/metrics.jsonl").read_text().splitlines()]
    assert len(losses) == 8
    assert losses[-1] < losses[0]
    assert any("kv_b_proj.lora_B" in name and b.any() for name, b in tiny.read_weights(tmp_path / "run/final").items())


def test_a_loss_written_in_python_from_the_wheel(environments, tmp_path):
    support, test = ROOT / "tests/acceptance/support", ROOT / "tests/acceptance/python/test_python_engine.py"
    fixtures = "import pytest, tiny\nwarm_worker = pytest.fixture(lambda: None)\n"
    fixtures += "glm = pytest.fixture(lambda tmp_path: tiny.write_model('glm_moe_dsa', tmp_path / 'glm'))\n"
    (tmp_path / "conftest.py").write_text(fixtures)
    words = ["-m", "pytest", f"{shutil.copy(test, tmp_path)}::test_a_loss_written_in_python", "-k", "not pp2"]
    assert " 2 passed" in environments["wheel"].run("python", *words, PYTHONPATH=str(support))


def test_importing_registers_the_operations(environments):
    script = (
        "import gloam, torch; x = torch.ones(2, 1, 4); print(gloam.__file__);"
        "print(torch.ops.gloam.select_keys(x, x[:, :, 0], x[:, 0], torch.tensor([0, 2]), 2).tolist())"
    )
    file, selection = environments["wheel"].run("python", "-c", script).splitlines()
    assert Path(file).is_relative_to(environments["wheel"].packages)
    assert selection == "[[0, -1], [0, 1]]"


def test_the_compiled_files_remember_no_folder_of_the_build(installed):
    names = {"gloam", "libgloam_ops.so"} | {file.name for file in build_folder().glob("libgloam_cuda.so")}
    for name in names:
        section = subprocess.check_output(["readelf", "--dynamic", installed.native / name], text=True)
        libraries_and_search_paths = re.findall(r"\[(.*)\]", section)
        assert "libtorch_cpu.so" in libraries_and_search_paths
        assert not [entry for entry in libraries_and_search_paths if "/" in entry or "yaml" in entry]


def test_the_command_does_not_import_torch(installed):
    result = installed.attempt("gloam", "--version", PYTHONPROFILEIMPORTTIME="1")
    assert result.stdout == f"gloam {next(installed.packages.glob('gloam-*.dist-info')).stem[6:]} (torch {TORCH})\n"
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert "gloam_native" in imported
    assert "torch" not in imported


def test_a_closed_pipe_ends_the_command_as_it_ends_the_program(installed):
    reading, writing = os.pipe()
    os.close(reading)
    with os.fdopen(writing, "wb") as pipe:
        assert subprocess.call([installed.folder / "bin/gloam", "--help"], stdout=pipe) == -signal.SIGPIPE


def test_another_torch_is_named(environments, tmp_path):
    (record := tmp_path / "torch-2.11.7.dist-info").mkdir()
    (record / "METADATA").write_text("Metadata-Version: 2.1\nName: torch\nVersion: 2.11.7\n")
    message = f"this gloam was built for torch {TORCH}, but torch 2.11.7 is installed. Run `pip install torch=={TORCH}`"
    command = environments["wheel"].attempt("gloam", "--version", PYTHONPATH=str(tmp_path))
    assert (command.returncode, command.stdout) == (1, "")
    assert command.stderr.startswith(f"gloam: error: {message}")
    module = environments["wheel"].attempt("python", "-c", "import gloam", PYTHONPATH=str(tmp_path))
    assert f"InstallationError: {message}" in module.stderr


def test_a_missing_torch_is_named(environments, tmp_path):
    installed = environments["git"]
    installed.borrow(tmp_path)
    result = installed.attempt("gloam", "--version")
    installed.borrow(PACKAGES)
    assert result.returncode == 1
    assert result.stderr.startswith(f"gloam: error: this gloam was built for torch {TORCH}, and no torch is installed.")
