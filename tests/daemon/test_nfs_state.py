"""What NFSv4 clients hold lasts across the daemon's reloads and restarts."""

from tests.daemon.tables import export
from tests.nfs.v4.speaking import connect, locking, opening, walk
from ulps.nfs.errors import Status
from ulps.nfs.v4.wire import operations as ops
from ulps.nfs.v4.wire.attributes import Attribute, unpack
from ulps.nfs.v4.wire.basics import CURRENT
from ulps.nfs.v4.wire.state import Claim, Delegation

NFS = 'listen = "127.0.0.1:0"\nlease_time = 77'


async def test_locks_and_the_servers_name_last(start_daemon, tmp_path):
    for name in "ab":
        (tmp_path / name).mkdir()
        (tmp_path / name / "file").touch()
        (tmp_path / name / "file").chmod(0o666)
    daemon = start_daemon(export("a"), nfs=NFS)
    async with connect(daemon.address) as holder:
        await holder.begin()
        name = (await holder.alone(holder.introduction())).major_owner
        *_, held, handle = await holder.each(
            *walk(b"a"), opening(b"file"), locking(CURRENT), ops.GETFH
        )
        at = ops.PUTFH, handle
        assert unpack(await holder.ok(at, (ops.GETATTR, Attribute.LEASE_TIME.bit))) == (77,)
        assert "nfs.lease_time: changes only with a restart" in daemon.reload(export("a"))
        assert daemon.reload(export("b") + export("a"), nfs=NFS) == "reloaded"
        assert await holder.ok((ops.TEST_STATEID, [held])) == [Status.OK]
    daemon.restart()
    async with connect(daemon.address, holder.name) as holder:
        await holder.begin(reclaiming=True)
        assert (await holder.alone(holder.introduction())).major_owner == name
        reclaim = opening((Claim.PREVIOUS, Delegation.NONE)), locking(CURRENT, reclaim=True)
        assert await holder.status(at, *reclaim) == Status.OK
