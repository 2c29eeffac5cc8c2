import os
from types import SimpleNamespace

import pytest

from pipeline.core.settings import Settings
from pipeline.host.limits import usable_cores, usable_memory
from pipeline.pools.resources import memory_limit

GIB = 2**30
V2 = "0::/system.slice/pipeline.service\n"
V1 = "5:memory:/docker/abc\n3:cpu,cpuacct:/docker/abc\n2:cpuset:/other\n0::/\n"
UNIT, SLICE = "system.slice/pipeline.service", "system.slice"
QUOTA = {"cpu/docker/abc/cpu.cfs_period_us": 100_000}


@pytest.fixture
def tree(tmp_path, monkeypatch):
    """A host with 16 cores and 64 GiB available."""
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)))
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=64 * 2**30))

    def make(listing, cgroup_files):
        files = {f"sys/fs/cgroup/{name}": text for name, text in cgroup_files.items()}
        for name, text in (files | ({"proc/self/cgroup": listing} if listing else {})).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n".replace("\n\n", "\n"))
        return tmp_path

    return make


@pytest.mark.parametrize(
    ("listing", "files", "cores"),
    [
        (None, {}, 16),
        (V2, {f"{UNIT}/cpu.max": "max 100000"}, 16),
        (V2, {f"{UNIT}/cpu.max": "250000 100000"}, 3),
        (V2, {f"{UNIT}/cpu.max": "10000 100000"}, 1),
        (V2, {f"{UNIT}/cpu.max": "6400000 100000"}, 16),
        (V2, {f"{UNIT}/cpu.max": "800000 100000", f"{SLICE}/cpu.max": "100000 50000"}, 2),
        (V2, {"other.slice/cpu.max": "100000 100000"}, 16),
        ("0::/\n", {"cpu.max": "400000 100000"}, 4),
        (V1, QUOTA | {"cpu/docker/abc/cpu.cfs_quota_us": -1}, 16),
        (V1, QUOTA | {"cpu/docker/abc/cpu.cfs_quota_us": 150_000}, 2),
        # A container without a cgroup namespace has its own cgroup mounted as the root.
        (V1, {"cpu/cpu.cfs_quota_us": 300_000, "cpu/cpu.cfs_period_us": 100_000}, 3),
    ],
)
def test_the_cores_are_the_least_of_the_mask_and_every_quota_above_us(tree, listing, files, cores):
    limit = usable_cores(tree(listing, files))
    assert limit.value == cores
    assert ("affinity" if cores == 16 else "quota") in limit.reason


@pytest.mark.parametrize(
    ("listing", "files", "gib"),
    [
        (None, {}, 64),
        (V2, {f"{UNIT}/memory.max": "max", f"{UNIT}/memory.high": "max"}, 64),
        (V2, {f"{UNIT}/memory.max": 8 * GIB, f"{UNIT}/memory.high": 6 * GIB}, 6),
        (V2, {f"{UNIT}/memory.max": 8 * GIB, f"{SLICE}/memory.max": 2 * GIB}, 2),
        (V1, {"memory/docker/abc/memory.limit_in_bytes": 2**63 - 4096}, 64),
        (V1, {"memory/docker/memory.limit_in_bytes": 4 * GIB}, 4),
    ],
)
def test_the_memory_is_the_least_of_the_host_and_every_limit_above_us(tree, listing, files, gib):
    limit = usable_memory(tree(listing, files))
    assert limit.value == gib * GIB
    assert ("host" if gib == 64 else "cgroup") in limit.reason


def test_the_automatic_memory_limit_does_not_shrink_as_our_own_workers_grow():
    before = memory_limit(Settings())
    held = b"x" * 2**28
    assert memory_limit(Settings()) == before and held
