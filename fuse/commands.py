"""The `ulps mount` command."""

import errno
import importlib
import math
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path

import click
import trio

from ulps.iscsi import url as disk_url
from ulps.nfs import url as nfs_url

from .background import run_in_background
from .options import parse_options
from .requirements import check_machine, check_mount_point


@click.command()
@click.argument("source")
@click.argument("directory", metavar="DIR")
@click.option(
    "-o",
    "option_lists",
    metavar="OPTIONS",
    multiple=True,
    help="Separated by commas: ro, allow_other, noexec and the like, and any key of the URL.",
)
@click.option("--foreground", is_flag=True, help="Keep running here, and log to standard error.")
def mount(source: str, directory: str, option_lists: tuple[str, ...], foreground: bool) -> None:
    """Mount the URL SOURCE on DIR. A LUN appears as the file DIR/disk.

    Returns once the mount works. End it with `umount DIR` or `fusermount3 -u DIR`.
    """
    is_disk = disk_url.is_disk_url(source)
    options = parse_options(option_lists, disk_url.DISK_KEYS if is_disk else nfs_url.SOURCE_KEYS)
    # Parsed now, as secret files are named from a directory that the daemon leaves.
    parse = disk_url.parse_source if is_disk else nfs_url.parse_source
    parsed = parse(source, default_timeout=math.inf, **options.source)
    label = disk_url.redacted(source) if is_disk else source
    mount_point = Path(os.path.realpath(directory))
    check_mount_point(mount_point)
    _check_pyfuse3()
    check_machine(options)

    from .session import run_mount

    if isinstance(parsed, disk_url.Source):
        from .disks.operations import open_lun

        opening = open_lun(parsed)
    else:
        from .files.operations import open_export

        opening = open_export(parsed, options)

    def run(announce: Callable[[], None]) -> None:
        trio.run(run_mount, opening, label, mount_point, options, announce)

    if foreground:
        run(partial(click.echo, "ready"))
    else:
        run_in_background(run)


def _check_pyfuse3() -> None:
    try:
        importlib.import_module("pyfuse3")
    except ImportError as error:
        raise OSError(
            errno.ENOPKG,
            f"mounting needs pyfuse3 ({error}); install the packages fuse3 and libfuse3-dev, "
            "then `pip install 'ulps[fuse]'`",
        ) from error
