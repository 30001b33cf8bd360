from ..verbs import Buffer
from .fpdu import Receiver as Receiver
from .fpdu import Transmitter as Transmitter

def crc32c(data: Buffer, portable: bool = False, /) -> int: ...
