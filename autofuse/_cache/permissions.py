"""Reads the rights of a folder's owning group, which `stat` overstates if the folder has an ACL.

Otherwise a cache that is shared with one user through an ACL would be opened to the whole group.
"""

from __future__ import annotations

import contextlib
import os
import stat
import struct
from collections.abc import Iterator
from pathlib import Path

_POSIX_ACL, _NFS_ACL = "system.posix_acl_access", "system.nfs4_acl"
_OWNING_GROUP = 0x04
_ALLOW, _INHERIT_ONLY, _WRITE_DATA = 0, 0x08, 0x02


def _attribute(path: Path, name: str) -> bytes:
    with contextlib.suppress(OSError, AttributeError):  # on macOS, ACLs do not change the mode
        return os.getxattr(path, name)
    return b""


def has_acl(path: Path) -> bool:
    named = (who for _, _, _, who in _nfs_entries(path) if not who.endswith(b"@"))
    return bool(_attribute(path, _POSIX_ACL)) or any(named)


def mode_without_acl(path: Path) -> int:
    """The mode with the owning group's own bits. With an ACL, `stat` gives the ACL's mask there."""
    mode = stat.S_IMODE(path.stat().st_mode)
    for tag, rights, _ in struct.iter_unpack("<HHI", _attribute(path, _POSIX_ACL)[4:]):
        if tag == _OWNING_GROUP:
            mode &= ~stat.S_IRWXG | rights << 3
    if entries := list(_nfs_entries(path)):
        on_writing = (
            kind
            for kind, flags, rights, who in entries
            if who == b"GROUP@" and rights & _WRITE_DATA and not flags & _INHERIT_ONLY
        )
        mode &= ~0 if next(on_writing, None) == _ALLOW else ~stat.S_IWGRP
    return mode


def _nfs_entries(path: Path) -> Iterator[tuple[int, int, int, bytes]]:
    """The type, flags, rights and name of each entry of an NFSv4 ACL (RFC 7530)."""
    data = _attribute(path, _NFS_ACL)[4:]
    while data:
        kind, flags, rights, length = struct.unpack_from(">4I", data)
        yield kind, flags, rights, data[16 : 16 + length]
        data = data[16 + length + -length % 4 :]
