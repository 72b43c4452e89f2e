import json

import pytest

from hvdtrain.runtime import build_record, gpu_driver, horovod_build, mpi_library
from hvdtrain.runtime.errors import SetupError
from tests.harness import processes
from tests.harness.processes import HVDTRAIN


def test_second_setup_builds_nothing():
    result = processes.succeed([*HVDTRAIN, "setup"], timeout=60)
    assert result.stdout.startswith("Horovod 0.28.1 is built for TensorFlow")
    assert "with gradients over" in result.stdout
    assert result.stderr == ""


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"tensorflow": "2.16.1"}, "built for TensorFlow 2.16.1, but"),
        ({"mpi": "MPICH 3.4"}, "built for MPICH 3.4, but"),
        ({"patches": 0}, "another version of hvdtrain"),
        ({"library_bytes": 1}, "was not built by hvdtrain"),
    ],
)
def test_build_for_something_else_is_noticed_before_it_is_loaded(tmp_path, change, message):
    (tmp_path / "horovod").mkdir()
    (tmp_path / "horovod/__init__.py").write_text("import os; os.abort()")
    record = build_record.read() | {"library_bytes": 0} | change
    (tmp_path / "horovod/hvdtrain-build.json").write_text(json.dumps(record))
    result = processes.run([*HVDTRAIN, "mnist"], cwd=tmp_path)
    assert result.returncode == 1
    (line,) = result.stderr.splitlines()
    assert message in line
    assert "hvdtrain setup" in line


def test_missing_build_under_a_launcher_is_an_error_not_a_build(monkeypatch):
    monkeypatch.setenv("OMPI_COMM_WORLD_SIZE", "64")
    monkeypatch.setattr(build_record, "package_folder", lambda: None)
    with pytest.raises(SetupError, match="run `hvdtrain setup` once, outside the launcher"):
        horovod_build.ensure()


def test_missing_tools_are_named_together(tmp_path):
    result = processes.run([*HVDTRAIN, "setup", "--force"], PATH=tmp_path, XDG_CACHE_HOME=tmp_path)
    assert result.returncode == 1
    assert "needs a C++ compiler (c++) and make" in result.stderr


def test_nccl_build_without_nvcc_is_an_error_not_a_cpu_build(tmp_path):
    result = processes.run([*HVDTRAIN, "setup", "--gpu", "--force"], HOROVOD_CUDA_HOME=tmp_path)
    (line,) = result.stderr.splitlines()
    assert (result.returncode, "with NCCL needs CUDA's nvcc" in line) == (1, True)


def test_machine_with_a_gpu_and_no_nvcc_gets_that_error_unasked(tmp_path, monkeypatch):
    monkeypatch.setenv("HOROVOD_CUDA_HOME", str(tmp_path))
    monkeypatch.setattr(gpu_driver, "visible", lambda: ["GPU-a"])
    monkeypatch.setattr(build_record, "read", dict)
    with pytest.raises(SetupError, match="needs CUDA's nvcc"):
        horovod_build.setup()


def test_source_with_another_hash_is_never_run_and_the_log_is_kept(tmp_path):
    (tmp_path / "horovod-0.28.1.tar.gz").write_bytes(b"something else")
    variables = {"PIP_NO_INDEX": 1, "PIP_FIND_LINKS": tmp_path, "XDG_CACHE_HOME": tmp_path}
    result = processes.run([*HVDTRAIN, "setup", "--force"], **variables)
    (log,) = tmp_path.rglob("horovod-build.log")
    assert result.returncode == 1
    assert "DO NOT MATCH THE HASHES" in result.stderr
    assert str(log) in result.stderr
    assert "Expected sha256 92a43f5a" in log.read_text()
    assert build_record.read()


@pytest.mark.parametrize(
    ("banner", "release"),
    [
        ("Open MPI v4.1.4, package: Debian OpenMPI", "Open MPI 4.1"),
        ("mpirun (Open MPI) 5.0.11", "Open MPI 5.0"),
        ("MPICH Version:      4.0.2\nMPICH Release date", "MPICH 4.0"),
        ("HYDRA build details:\n    Version:   4.0.2", "MPICH 4.0"),
    ],
)
def test_library_and_launcher_name_the_same_release(banner, release):
    assert mpi_library.release(banner) == release
