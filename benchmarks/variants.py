"""`ulps`, with two more devices: built-in ones under options that no URL or flag can set."""

from functools import partial

import rdma
from ulps.cli import main

NO_CRC = "iwarp-no-crc"
SMALL_BUFFER = "roce-small-buffer"
USUAL_RMEM_MAX = 212992


def register():
    rdma.register_device(NO_CRC, partial(rdma.open_device, "iwarp", crc=False))
    rdma.register_device(
        SMALL_BUFFER, partial(rdma.open_device, "roce", buffer_size=USUAL_RMEM_MAX)
    )


if __name__ == "__main__":
    register()
    main()
