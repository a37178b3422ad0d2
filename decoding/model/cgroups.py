"""The limits that a container or a systemd unit sets on this process, under cgroup v1 and v2.

A limit on any ancestor of the process's own group binds it too.
"""

from collections.abc import Iterator
from pathlib import Path

_ROOT = Path("/")


def cpu_limit(root: Path = _ROOT) -> float | None:
    """How many cores' worth of time the process may use. None without a quota."""
    limits = []
    for group in _groups("cpu", root):
        words = _read(group / "cpu.max") or _read(group / "cpu.cfs_quota_us") + _read(group / "cpu.cfs_period_us")
        if len(words) == 2 and words[0].isdigit():  # no quota reads "max" or "-1"
            limits.append(int(words[0]) / int(words[1]))
    return min(limits, default=None)


def free_memory_bytes(root: Path = _ROOT) -> int | None:
    """How much more the process may take. None without a limit."""
    rooms = []
    for group in _groups("memory", root):
        words = _read(group / "memory.stat")
        stats = dict(zip(words[::2], words[1::2], strict=True))
        limits = [word for name in ("max", "high", "limit_in_bytes") for word in _read(group / f"memory.{name}")]
        limits.append(stats.get("hierarchical_memory_limit", ""))  # in v1, of ancestors outside the container too
        (used,) = _read(group / "memory.current") or _read(group / "memory.usage_in_bytes") or ["0"]
        # The kernel drops cached files before it enforces a limit. v1 has "total_" on figures that include children.
        cached = sum(int(stats.get(f"total_{name}", stats.get(name, 0))) for name in ("active_file", "inactive_file"))
        rooms += [max(int(limit) - int(used) + cached, 0) for limit in limits if limit.isdigit()]
    return min(rooms, default=None)


def _groups(controller: str, root: Path) -> Iterator[Path]:
    """The folders of the process's group and of its visible ancestors, in each hierarchy that may have `controller`."""
    paths = {}  # by the type of file system
    for line in _read(root / "proc/self/cgroup", "\n"):
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            paths["cgroup" if controllers else "cgroup2"] = Path(path)
    for line in _read(root / "proc/self/mountinfo", "\n"):
        _, _, _, mounted_group, mount_point, *_, kind, _, options = line.split(" ")
        if kind in paths and (kind == "cgroup2" or controller in options.split(",")):
            # A container often has only its own group mounted, under a path that it cannot see.
            is_inside = paths[kind].is_relative_to(mounted_group)
            below = paths[kind].relative_to(mounted_group) if is_inside else Path()
            yield from (root / mount_point.lstrip("/") / group for group in (below, *below.parents))


def _read(path: Path, separator: str | None = None) -> list[str]:
    """Nothing for a file that this system does not have."""
    try:
        return [word for word in path.read_text(errors="replace").split(separator) if word]
    except OSError:
        return []
