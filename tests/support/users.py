"""Running a command as an ordinary user, whoever runs the tests.

Root's interpreter, checkout and temporary files may lie in directories that are closed to
others. The command gets a private mount table in which just those trees are reachable.
"""

import os
import stat
import sys
from pathlib import Path

from tests.support import CHECKOUT
from tests.support.namespaces import MS_BIND, MS_REC, enter_private_mounts, mount

NOBODY = 65534
ORDINARY_UID = os.geteuid() or NOBODY
ORDINARY_GID = os.getegid() if os.geteuid() else NOBODY
PYTHON_TREES = [CHECKOUT, Path(sys.prefix), Path(sys.base_prefix)]


def give_to_ordinary_user(tree):
    for path in (tree, *Path(tree).rglob("*")):
        os.chown(path, ORDINARY_UID, ORDINARY_GID, follow_symlinks=False)


def as_ordinary_user(command, *, reaching=()):
    """Wrap `command` so that it runs without privilege and can reach the given directories."""
    if os.geteuid():
        return list(command)
    launcher = f"import sys; sys.path[0] = {str(CHECKOUT)!r}; import {__name__} as u; u.launch()"
    return [sys.executable, "-c", launcher, os.pathsep.join(map(str, reaching)), *command]


def reveal(trees):
    """Cover each closed ancestor with an open, empty directory, and bind the trees back in."""
    trees = sorted({Path(tree).resolve() for tree in trees})
    descriptors = [os.open(tree, os.O_PATH) for tree in trees]
    for tree, descriptor in zip(trees, descriptors, strict=True):
        for ancestor in reversed(tree.parents):
            if ancestor.exists() and not ancestor.stat().st_mode & stat.S_IXOTH:
                mount("tmpfs", ancestor, "tmpfs", options="mode=755")
        if not tree.exists():
            tree.mkdir(parents=True)
            mount(f"/proc/self/fd/{descriptor}", tree, flags=MS_BIND | MS_REC)


def launch():
    _, reaching, *command = sys.argv
    os.umask(0o022)
    enter_private_mounts()
    reveal([*PYTHON_TREES, *filter(None, reaching.split(os.pathsep))])
    os.setgroups([])
    os.setgid(NOBODY)
    os.setuid(NOBODY)
    os.chdir("/")
    os.execvp(command[0], command)
