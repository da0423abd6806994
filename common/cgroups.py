"""The limits that a container or a job scheduler sets through Linux's control groups, version 1 or 2."""

from contextlib import suppress
from pathlib import Path

MEMBERSHIPS = Path("/proc/self/cgroup")
MOUNT = Path("/sys/fs/cgroup")


def group_folders(controller: str) -> list[Path]:
    """The folders of this process's group and of the groups above it, whose limits all apply.

    Some may not exist: a container sees its own group at the top of the mount, whatever its path on the host.
    """
    folders: list[Path] = []
    with suppress(OSError):  # not Linux
        for line in MEMBERSHIPS.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):  # version 2 names none
                group = Path(path.lstrip("/"))
                folders += [MOUNT / controllers / each for each in (group, *group.parents)]
    return folders


def cpu_quota() -> float | None:
    """The cores' worth of time that the tightest group allows, if any group sets a quota."""
    quotas = []
    for folder in group_folders("cpu"):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with suppress(OSError):
                quota, period = " ".join((folder / name).read_text() for name in names).split()
                if quota not in ("max", "-1"):
                    quotas.append(int(quota) / int(period))
    return min(quotas, default=None)
