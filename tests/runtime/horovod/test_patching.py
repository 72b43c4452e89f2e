"""The patches of Horovod's source. `make setup` and `make nccl` show that they apply to the published package."""

import hashlib
import re
from pathlib import Path

import pytest

from hvdtrain.errors import SetupError
from hvdtrain.runtime.horovod import patching

FOLDER = Path(patching.__file__).parent
PATCHES = patching.files(patching.WITH_NCCL)

# Add a line for each new revision. Changing an old line would let users go on loading an outdated build.
DIGESTS = {
    "6.1": "0c63a079980a2b38",
    "6.2": "dc7c494ebed89e4c",
    "6.3": "4bf7303ab727be3a",
}


def reason_and_diff(path):
    reason, start, rest = path.read_text().partition("--- a/")
    return reason, start + rest


def test_every_file_among_the_patches_is_applied_in_some_build():
    assert sorted(path for path in (FOLDER / "patches").rglob("*") if path.is_file()) == PATCHES


def test_every_patch_is_headed_by_what_it_does_and_why():
    for path in PATCHES:
        reason, diff = reason_and_diff(path)
        assert re.fullmatch(r"[A-Z].+\.\n\n[A-Z].+\.\n\n", reason, re.DOTALL), path
        assert "\n@@ " in diff, path


def test_changed_patch_or_kernel_comes_with_a_new_revision():
    sources = [path for name in ("kernels", "nccl") for path in sorted((FOLDER / name).iterdir())]
    # Reasons, comment lines and blank lines can be reworded without making every user build again.
    code = [re.sub(r"^\s*(//.*)?\n", "", path.read_text(), flags=re.MULTILINE) for path in sources]
    diffs = [(path.parent.name, reason_and_diff(path)[1]) for path in PATCHES]
    digest = hashlib.sha256(repr([code, diffs]).encode()).hexdigest()[:16]
    assert DIGESTS.get(patching.REVISION) == digest, f"raise patching.REVISION, and add it to DIGESTS with {digest}"


@pytest.mark.parametrize("content", [None, "another release\n" * 200], ids=["missing file", "other text"])
def test_patch_that_does_not_apply_is_one_error_that_names_it(tmp_path, content):
    (tmp_path / "horovod/tensorflow").mkdir(parents=True)
    if content:
        (tmp_path / "horovod/tensorflow/CMakeLists.txt").write_text(content)
    folder = Path.cwd()
    with pytest.raises(SetupError, match=f"{PATCHES[0].name} does not apply to the source of Horovod 0.28.1; "):
        patching.apply(tmp_path, patching.WITHOUT_NCCL)
    assert Path.cwd() == folder
