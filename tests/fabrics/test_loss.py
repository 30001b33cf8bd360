"""RoCE on a wire that loses packets."""

import filecmp
import json
import random

from tests.support.commands import ULPS, Server, run
from tests.support.namespaces import linked_networks
from tests.support.requirements import require_programs, require_root

NEAR, FAR = "192.0.2.1", "192.0.2.2"
MIB = 1 << 20
SIZE = 256 * MIB
LINK_MTU, PATH_MTU = 9000, 4096
RULES = f"""
table inet lossy {{
    counter aggregates {{}}
    counter dropped {{}}
    chain input {{
        type filter hook input priority 0
        meta length > {PATH_MTU + 100} counter name aggregates
        meta l4proto udp numgen random mod 100 == 0 counter name dropped drop
    }}
}}
"""


def counters(prefix):
    listing = json.loads(run(*prefix, "nft", "--json", "list", "counters").stdout)["nftables"]
    found = [item["counter"] for item in listing if "counter" in item]
    return {counter["name"]: counter["packets"] for counter in found}


def test_copy_there_and_back_survives_one_percent_loss(export, tmp_path):
    require_root()
    require_programs("ip", "nft", "nsenter")
    original, stored, fetched = tmp_path / "original", export / "file", tmp_path / "fetched"
    generator = random.Random(4)
    with original.open("wb") as file:
        file.writelines(generator.randbytes(MIB) for _ in range(SIZE // MIB))
    options = "--no-root-squash", "--device", "roce", "--allow", FAR
    with (
        linked_networks(NEAR, FAR, LINK_MTU) as afar,
        Server(export, *options, host=NEAR) as server,
    ):
        for side in ((), afar):
            run(*side, "nft", "--file", "-", input=RULES)
        run(*afar, ULPS, "cp", original, server.url("roce", "file"))
        run(*afar, ULPS, "cp", server.url("roce", "file"), fetched)
        for counted in map(counters, ((), afar)):
            assert counted["aggregates"] == 0
            assert counted["dropped"] > 0.005 * SIZE / PATH_MTU
    for copy in (stored, fetched):
        assert filecmp.cmp(original, copy, shallow=False)
    for path in (original, stored, fetched):
        path.unlink()  # pytest keeps the directories of its last runs.
