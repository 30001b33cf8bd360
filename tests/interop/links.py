"""The cables between the host and the guest."""

from dataclasses import dataclass

import pytest


@dataclass(frozen=True)
class Link:
    """Number N is the tap device tapN on the host and ethN in the guest."""

    number: int
    device: str = ""  # ours, as `--device` names it
    driver: str = ""  # Linux's, as `rdma link add` names it
    mtu: int = 1500

    def __str__(self):
        return f"{self.driver}-{self.mtu}" if self.driver else self.device

    @property
    def guest_device(self):
        """Linux's name for its RDMA device on this link."""
        return f"{self.driver}{self.number}"

    @property
    def path_mtu(self):
        """The payload of a full RoCE packet."""
        return {1500: 1024, 9000: 4096}[self.mtu]

    @property
    def second_host(self):
        """For a second process, as only one on an address can own RoCE's UDP port."""
        return f"10.77.{self.number}.3"

    @property
    def host(self):
        return f"10.77.{self.number}.1"

    @property
    def guest(self):
        return f"10.77.{self.number}.2"

    @property
    def host6(self):
        return f"fd77:{self.number}::1"

    @property
    def guest6(self):
        return f"fd77:{self.number}::2"


CONTROL = Link(0)
SIW = Link(1, device="iwarp", driver="siw")
RXE = Link(2, device="roce", driver="rxe")
RXE_JUMBO = Link(3, device="roce", driver="rxe", mtu=9000)
RDMA_LINKS = [SIW, RXE, RXE_JUMBO]
TCP = Link(SIW.number, device="tcp")  # shares siw's cable


def over(*links):
    """Run a test with `link` as each of these, instead of all."""
    return pytest.mark.parametrize("link", links, ids=str)


# A route is a link and an NFS version. Every pair would take too long, so tests share them out.
ROUTES = [(SIW, "4.2"), (RXE, "4.2"), (RXE_JUMBO, "3"), (TCP, "4.2")]
OTHER_ROUTES = [(SIW, "3"), (RXE, "3"), (RXE_JUMBO, "4.2"), (TCP, "3")]
BOTH_FABRICS = [(SIW, "4.2"), (RXE, "4.2")]


def along(*routes):
    """Run a test with `link` and `version` as each of these."""
    return pytest.mark.parametrize(("link", "version"), routes, ids=str)
