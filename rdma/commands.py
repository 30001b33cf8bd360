"""The `ping` command."""

import re
import signal

import click
import trio

from .connections import listen
from .nurseries import open_background_nursery
from .ping import DEFAULT_PORT, MAX_SIZE, answer_pings, send_pings
from .registry import choose_device, open_device

_ENDPOINT = re.compile(r"(?:\[([^\[\]]+)\]|([^\[\]:]+))(?::([0-9]{1,5}))?")


def _parse_endpoint(text: str) -> tuple[str, int]:
    match = _ENDPOINT.fullmatch(text)
    if match is None or int(match[3] or 0) > 0xFFFF:
        raise click.UsageError(f"{text!r} is not HOST, HOST:PORT or [IPV6]:PORT")
    return match[1] or match[2], int(match[3] or DEFAULT_PORT)


@click.command()
@click.argument("server", metavar="[HOST[:PORT]]", required=False)
@click.option("--listen", "local", metavar="HOST[:PORT]", help="Answer one client, then exit.")
@click.option(
    "--count", "-c", type=click.IntRange(0), default=4, show_default=True,
    help="Pings to send; 0 goes on until interrupted.",
)  # fmt: skip
@click.option(
    "--size", "-s", type=click.IntRange(1, MAX_SIZE), default=64, show_default=True,
    help="Bytes in each ping.",
)  # fmt: skip
@click.option("--device", default="auto", show_default=True, help="The RDMA device to use.")
def ping(server: str | None, local: str | None, count: int, size: int, device: str) -> None:
    """Test an RDMA connection, as either end of rdma-core's rping.

    Each ping takes an RDMA Read, an RDMA Write and four Sends, and its data is verified. The
    default port is 7174.
    """
    if (server is None) == (local is None):
        raise click.UsageError("give either a HOST to ping or --listen HOST[:PORT]")
    host, port = _parse_endpoint(server or local or "")
    device = choose_device(device, host)
    if server is None:
        trio.run(_answer, device, host, port)
    else:
        trio.run(_send, device, host, port, count, size)


async def _send(device_name: str, host: str, port: int, count: int, size: int) -> None:
    total = 0.0

    def report(number: int, seconds: float) -> None:
        nonlocal total
        total += seconds
        click.echo(f"ping {number}: {size} bytes verified in {seconds * 1000:.3f} ms")

    async with open_device(device_name) as device:
        await send_pings(device, host, port, count, size, report)
    click.echo(f"{count} sent over {device_name}, {total / count * 1000:.3f} ms on average")


async def _answer(device_name: str, host: str, port: int) -> None:
    with trio.open_signal_receiver(signal.SIGTERM) as signals:
        async with open_background_nursery() as nursery:

            async def stop_when_told() -> None:
                await anext(signals)
                nursery.cancel_scope.cancel()

            nursery.start_soon(stop_when_told)
            async with open_device(device_name) as device:
                async with await listen(device, host, port) as listener:
                    click.echo(f"{listener.address}\nready")
                    request = await listener.next_request()
                click.echo(f"{await answer_pings(request)} answered for {request.peer_address}")
