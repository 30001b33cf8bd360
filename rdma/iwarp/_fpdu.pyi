from ..verbs import Buffer
from .fpdu import Receiver as Receiver
from .fpdu import Transmitter as Transmitter

def crc32c_by_each_method(data: Buffer, /) -> list[int]: ...
