"""What really crossed a link, as the host's firewall counts it."""

import json

from tests.support.commands import run

ROCE_PORT = 4791
MPA_REPLY = b"MPA ID Rep Frame"  # RFC 5044, section 7.1
# InfiniBand Architecture, section 9.2: Send, RDMA Write and Read Response Middle fill the path MTU.
MIDDLE_OPCODES = "{ 0x01, 0x07, 0x0e }"
LAST_RELIABLE_OPCODE = 0x1F
UDP_BTH_AND_ICRC = 8 + 12 + 4
SIDE_TRAFFIC = 32 << 10  # bytes of plain TCP beside RDMA: MOUNT, rpcbind, discovery, handshakes


def rules_for(link):
    """Only the guest's packets are counted: ours pass the firewall before they are segmented."""
    tap, accepts = f"tap{link.number}", f"@ih,0,128 0x{MPA_REPLY.hex()}"
    roce = f"udp dport {ROCE_PORT}"
    middle = f"{roce} @th,64,8 {MIDDLE_OPCODES}"
    full_length = link.path_mtu + UDP_BTH_AND_ICRC
    return f"""
        flush ruleset
        table inet traffic {{
            counter iwarp_bytes {{}}; counter roce_bytes {{}}; counter tcp_bytes {{}}
            counter full_bytes {{}}; counter odd_bytes {{}}
            set mpa {{ type inet_service . inet_service; flags dynamic; }}
            chain to_guest {{
                type filter hook output priority 0
                oifname {tap} meta l4proto tcp {accepts} add @mpa {{ tcp dport . tcp sport }}
            }}
            chain from_guest {{
                type filter hook input priority 0
                iifname != {tap} accept
                meta l4proto tcp {accepts} add @mpa {{ tcp sport . tcp dport }}
                tcp sport . tcp dport @mpa counter name iwarp_bytes accept
                meta l4proto tcp counter name tcp_bytes
                {roce} @th,64,8 <= {LAST_RELIABLE_OPCODE} counter name roce_bytes
                {middle} udp length {full_length} counter name full_bytes accept
                {middle} counter name odd_bytes
            }}
        }}
    """


class Traffic:
    """Counts from the moment that it is made, in place of any earlier one."""

    def __init__(self, link):
        self._link = link
        run("nft", "-f", "-", input=rules_for(link))

    def counted(self):
        """Bytes by protocol. Of RoCE, `full` packets fill the link's path MTU, `odd` another."""
        listing = json.loads(run("nft", "--json", "list", "counters").stdout)["nftables"]
        counters = [entry["counter"] for entry in listing if "counter" in entry]
        return {each["name"].removesuffix("_bytes"): each["bytes"] for each in counters}

    def check(self):
        """The link's own device carried a connection, and no other did the work."""
        counted, device = self.counted(), self._link.device
        allowed = {"iwarp": 0, "roce": 0, "odd": 0, "tcp": SIDE_TRAFFIC}
        assert counted[device], f"nothing went over {device}: {counted}"
        for name in allowed.keys() - {device}:
            assert counted[name] <= allowed[name], f"{name} traffic beside {device}: {counted}"

    def check_full_packets(self):
        """After a bulk transfer from Linux: RoCE used the largest packets that fit the link."""
        if self._link.device == "roce":
            assert self.counted()["full"], f"no packet held {self._link.path_mtu} bytes"
