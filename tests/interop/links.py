"""The cables between the host and the guest."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Link:
    """Number N is the tap device tapN on the host and ethN in the guest."""

    number: int
    device: str = ""  # ours, as `--device` names it
    driver: str = ""  # Linux's, as `rdma link add` names it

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
RDMA_LINKS = [SIW]


def link_for(transport):
    """Plain TCP shares siw's cable."""
    return {"tcp": SIW, **{link.device: link for link in RDMA_LINKS}}[transport]
