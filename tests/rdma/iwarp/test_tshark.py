"""Wireshark's dissectors judge our frames, markers and Terminates."""

import pytest
import trio

from tests.peers.capture import capturing
from tests.rdma.pairs import exercise, iwarp_pair
from tests.support.namespaces import private_network
from tests.support.requirements import require_programs, require_root


async def converse(options):
    async with iwarp_pair(options, options) as (client, server):
        for size in (0, 1, 400, 509, 3001):
            await exercise(client, server, size)
        client.queue_pair.post_read(bytearray(1), 5, 0)
        await client.queue_pair.wait_closed()
        await client.queue_pair.disconnect()


@pytest.mark.parametrize("options", [{"max_fpdu": 1448}, {"markers": True}], ids=str)
def test_frames_decode_with_good_crcs(options, tmp_path):
    require_root()
    require_programs("ip", "tshark", "dumpcap")
    with private_network(), capturing(tmp_path / "traffic.pcap") as capture:
        trio.run(converse, options)
    # The payloads are random, and would trip the dissectors of upper layers.
    only_iwarp = [f"--disable-protocol={name}" for name in ("rpcordma", "smb_direct", "iser")]
    details = capture.tshark("-V", "-Y", "tcp.len > 0", *only_iwarp)
    assert details.count("Good CRC32") == details.count("ULPDU length:") >= 23
    assert "Malformed" not in details
    assert ("FPDU back pointer" in details) == ("markers" in options)
    assert "Invalid STag" in details
