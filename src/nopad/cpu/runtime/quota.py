"""A container's CPU quota, which Linux enforces by pausing the process, not by hiding cores."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

_V1_FILES, _V2_FILES = ("cpu.cfs_quota_us", "cpu.cfs_period_us"), ("cpu.max",)


def cores_in_quota(root: Path = Path("/")) -> float:
    """The tightest quota on this process, rounded up to whole cores. It is infinite if none."""
    cores = math.inf
    for folder, names in _control_groups(root):
        with contextlib.suppress(OSError, ValueError):  # no such group, or the quota is "max"
            quota, period = map(int, b" ".join((folder / n).read_bytes() for n in names).split())
            if quota > 0:
                cores = min(cores, math.ceil(quota / period))
    return cores


def _control_groups(root: Path) -> Iterator[tuple[Path, tuple[str, ...]]]:
    try:
        memberships = os.fsdecode((root / "proc/self/cgroup").read_bytes()).splitlines()
    except OSError:
        return
    for membership in memberships:
        _, controllers, path = membership.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        mount, names = ("cpu", _V1_FILES) if controllers else ("", _V2_FILES)
        # A parent's quota binds too. And a container may see its own group mounted as the top one.
        group = PurePosixPath(path.lstrip("/"))
        for each in (group, *group.parents):
            yield root / "sys/fs/cgroup" / mount / each, names
