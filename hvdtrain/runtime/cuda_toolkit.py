"""Finding what a Horovod with NCCL is compiled with. None of it needs a GPU."""

import importlib.util
import re
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

from hvdtrain.runtime import environment

# The one that TensorFlow's `and-cuda` extra installs. A process should load only one NCCL.
NCCL_WHEEL = "nvidia-nccl-cu12"

_USUAL_HOME = Path("/usr/local/cuda")
_LIBRARY_FOLDERS = ("lib", "lib64", "lib/*-linux-gnu")


@dataclass(frozen=True)
class Nccl:
    header: Path
    library: Path

    def version(self) -> str:
        text = self.header.read_text(errors="replace")
        return ".".join(re.findall(r"^#define NCCL_(?:MAJOR|MINOR|PATCH)\s+(\d+)", text, re.MULTILINE))


def home() -> Path | None:
    """The folder with `bin/nvcc`: the one that the user named, or else that on PATH, or else the usual one."""
    if named := environment.named_folder("HOROVOD_CUDA_HOME"):
        return named if (named / "bin/nvcc").is_file() else None
    folders = [environment.named_folder("CUDA_HOME"), _home_on_path(), _USUAL_HOME]
    return next((folder for folder in folders if folder and (folder / "bin/nvcc").is_file()), None)


def _home_on_path() -> Path | None:
    if not (program := shutil.which("nvcc")):
        return None
    # It may be a wrapper, far from its toolkit.
    plan = subprocess.run([program, "--dryrun", "-x", "cu", "-E", "/dev/null"], capture_output=True, text=True)
    if (here := re.search(r"_HERE_=(.+)", plan.stderr)) and (Path(here.group(1)).parent / "include").is_dir():
        return Path(here.group(1)).parent
    return Path(program).resolve().parents[1]


def version(cuda_home: Path) -> str:
    banner = subprocess.run([cuda_home / "bin/nvcc", "--version"], capture_output=True, text=True).stdout
    return found.group(1) if (found := re.search(r"release (\d+\.\d+)", banner)) else "of unknown version"


def nccl(cuda_home: Path) -> Nccl | None:
    """The one that the user named, or else this Python's wheel, or else a site's module or the system's."""
    if named := environment.named_folder("HOROVOD_NCCL_HOME"):
        return _nccl_in(named)
    importlib.invalidate_caches()
    wheels = importlib.util.find_spec("nvidia")
    folders = [Path(folder) / "nccl" for folder in (wheels and wheels.submodule_search_locations) or ()]
    folders += filter(None, [environment.named_folder("NCCL_HOME"), cuda_home, Path("/usr")])
    return next(filter(None, map(_nccl_in, folders)), None)


def _nccl_in(folder: Path) -> Nccl | None:
    libraries = [file for part in _LIBRARY_FOLDERS for file in folder.glob(f"{part}/libnccl.so.2")]
    header = folder / "include/nccl.h"
    return Nccl(header, libraries[0]) if libraries and header.is_file() else None


def build_variables(cuda_home: Path, library: Nccl) -> dict[str, str]:
    return {
        "HOROVOD_GPU_OPERATIONS": "NCCL",
        "HOROVOD_CUDA_HOME": str(cuda_home),
        "HOROVOD_NCCL_INCLUDE": str(library.header.parent),
        "HOROVOD_NCCL_LIB": str(library.library.parent),
        "HOROVOD_NCCL_LINK": "SHARED",
    }
