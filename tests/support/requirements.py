"""What a test needs from the machine: optional for a user, compulsory in CI."""

import importlib.util
import os
import shutil

import pytest


def require(condition, why):
    """Skip with `why` unless `condition` holds. In CI, where a skip would hide a gap, fail."""
    if condition:
        return
    if os.environ.get("CI"):
        pytest.fail(f"CI must run this test: {why}", pytrace=False)
    pytest.skip(why)


def require_root():
    require(os.geteuid() == 0, "needs root")


def require_programs(*names):
    missing = [name for name in names if shutil.which(name) is None]
    require(not missing, f"needs {', '.join(missing)}")


def require_fuse():
    require(importlib.util.find_spec("pyfuse3"), "needs pyfuse3")
    require(os.access("/dev/fuse", os.R_OK | os.W_OK), "needs access to /dev/fuse")
    require_programs("fusermount3")
