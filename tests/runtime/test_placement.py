import os

import numpy as np
import pytest
import tensorflow as tf

from hvdtrain.runtime import placement
from hvdtrain.runtime.errors import SetupError
from hvdtrain.runtime.placement import Placement, Seat
from tests.harness.ranks import on

EIGHT = tuple(range(8))


def everyone(seats):
    return [placement.place(rank, seats) for rank in range(len(seats))]


def test_ranks_divide_the_cores_without_gap_or_overlap():
    rng = np.random.default_rng(0)
    for _ in range(200):
        cores = tuple(sorted(rng.choice(128, rng.integers(1, 40), replace=False).tolist()))
        shares = everyone([Seat(cores, 0)] * int(rng.integers(1, len(cores) + 1)))
        assert sum((share.cores for share in shares), ()) == cores
        assert all(share.threads == len(share.cores) > 0 for share in shares)


def test_more_ranks_than_cores_get_one_thread_each_and_are_not_pinned():
    assert everyone([Seat((0, 1), 0)] * 3) == [Placement(None, (0, 1), 1)] * 3


def test_cores_that_the_launcher_bound_are_kept():
    assert [share.cores for share in everyone([Seat((0, 1), 0), Seat((2, 3), 0)])] == [(0, 1), (2, 3)]


def test_quota_limits_the_threads():
    assert everyone([Seat(EIGHT, 0, quota=4.0)] * 2) == [Placement(None, EIGHT, 2)] * 2


@pytest.mark.parametrize(("text", "cores"), [("150000 100000\n", 1.5), ("max 100000\n", None)])
def test_quota_is_read_from_the_cgroup(tmp_path, text, cores):
    (tmp_path / "cpu.max").write_text(text)
    assert placement.cpu_quota(tmp_path) == cores


@pytest.mark.parametrize(("visible", "taken"), [(4, [0, 1, 2, 3]), (1, [0, 0, 0, 0]), (0, [None] * 4)])
def test_each_rank_takes_its_own_gpu(visible, taken):
    assert [share.gpu for share in everyone([Seat(EIGHT, visible)] * 4)] == taken


def test_too_few_gpus_are_refused():
    with pytest.raises(SetupError, match="4 ranks on this node see only 2 GPUs"):
        everyone([Seat(EIGHT, 2)] * 4)


@on(2)
def test_real_ranks_take_separate_cores_and_soft_placement(ranks):
    if tf.config.list_physical_devices("GPU") or not 2 <= len(os.sched_getaffinity(0)) == placement.usable_core_count():
        pytest.skip("needs two whole cores and no GPU")
    first, second = ranks.run(
        lambda world: (os.sched_getaffinity(0), tf.config.get_soft_device_placement(), world.device)
    )
    assert first[0].isdisjoint(second[0])
    assert first[1:] == second[1:] == (True, "/CPU:0")
