"""The commands that run servers."""

import resource
import signal
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial

import click
import trio

from rdma.nurseries import open_background_nursery

from .serving import serve_directory


@click.command()
@click.argument("directory", metavar="DIR")
@click.option(
    "--listen",
    multiple=True,
    metavar="HOST:PORT",
    help="Listen here; port 0 picks a free one.  [default: 127.0.0.1, on 2049 and 20049]",
)
@click.option(
    "--device",
    multiple=True,
    metavar="NAME",
    help="Serve this RDMA device, or tcp.  [default: iwarp and tcp]",
)
@click.option(
    "--allow",
    multiple=True,
    metavar="CIDR",
    help="Admit only these clients. Needed to listen beyond loopback.  [default: loopback]",
)
@click.option("--read-only", is_flag=True, help="Refuse every change.")
@click.option("--no-root-squash", is_flag=True, help="Let a client's root act as root.")
@click.option(
    "--state-dir",
    metavar="DIR",
    help="Keep the key of file handles here.  [default: $XDG_STATE_HOME/ulps]",
)
def serve(
    directory: str,
    listen: tuple[str, ...],
    device: tuple[str, ...],
    allow: tuple[str, ...],
    read_only: bool,
    no_root_squash: bool,
    state_dir: str | None,
) -> None:
    """Export DIR as / over NFS.

    Prints each URL that reaches it, then "ready", and runs until SIGTERM or Ctrl-C.
    --listen, --device and --allow can be repeated.
    """
    _raise_descriptor_limit()
    server = partial(
        serve_directory,
        directory,
        listen=listen,
        device=device,
        allow=allow,
        read_only=read_only,
        no_root_squash=no_root_squash,
        state_dir=state_dir,
    )
    trio.run(_run_until_signalled, server)


def _raise_descriptor_limit() -> None:
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):  # The server fits itself into any limit.
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


async def _run_until_signalled(serve: Callable[..., Awaitable[None]]) -> None:
    with trio.open_signal_receiver(signal.SIGTERM, signal.SIGINT) as signals:
        async with open_background_nursery() as nursery:
            server = await nursery.start(serve)
            click.echo("\n".join([*server.urls, "ready"]))
            await anext(signals)
