"""Decides which requests meet which faults, whatever the protocol."""

import logging
import random
import secrets
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

import trio

from ulps import inline
from ulps.interception import HangUpError, LostReplyError

from .syntax import Fault, Kind, Operation

logger = logging.getLogger(__name__)

T = TypeVar("T")

_STORAGE_ERRORS = (Kind.MEDIUM_ERROR, Kind.NO_SPACE)


class _Course:
    """One fault's progress. It has its own generator, so that no other fault disturbs it."""

    def __init__(self, fault: Fault) -> None:
        self.fault, self.text = fault, fault.text
        seed = fault.seed
        if seed is None and fault.is_random:
            seed = secrets.randbits(32)
            self.text += f",seed={seed}"
        self.generator = random.Random(seed)
        self.seen = self.struck = 0

    def strikes(self, operation: Operation) -> bool:
        fault = self.fault
        if operation not in fault.on:
            return False
        self.seen += 1
        if self.seen <= fault.after or self.struck == fault.limit:
            return False
        if self.generator.random() >= fault.rate:
            return False
        self.struck += 1
        logger.info("injecting %s into its request %d (%s)", self.text, self.seen, operation)
        return True


class Schedule:
    """Some faults, from when they are set until they are lifted."""

    def __init__(self, faults: Sequence[Fault]) -> None:
        courses = [_Course(fault) for fault in faults]
        self.texts = [course.text for course in courses]
        self._of_storage = [each for each in courses if each.fault.kind in _STORAGE_ERRORS]
        self._of_replies = [each for each in courses if each.fault.kind not in _STORAGE_ERRORS]
        self._lifted = trio.Event()

    @property
    def injected(self) -> int:
        return sum(course.struck for course in self._of_storage + self._of_replies)

    def lift(self) -> None:
        """Let the replies that are delayed go on."""
        self._lifted.set()

    def storage_error(self, operation: Operation) -> Kind | None:
        """The error that a request gets instead of reaching storage."""
        kinds = [course.fault.kind for course in self._of_storage if course.strikes(operation)]
        return kinds[0] if kinds else None

    async def carry_out(self, operation: Operation, run: Callable[[], Awaitable[T]]) -> T:
        """Run a request, under the rule of `ulps.inline`, and then meddle with its reply.

        The choice is made first, so that it follows the order of arrival. The request itself is
        never held back: a late write could land on top of those that followed its repetition.
        """
        struck = [course for course in self._of_replies if course.strikes(operation)]
        kinds = {course.fault.kind for course in struck}
        seconds = sum(each.generator.uniform(*each.fault.time) for each in struck)
        reply = await run()
        if seconds:
            await inline.detach()
            with trio.move_on_after(seconds):
                await self._lifted.wait()
        if Kind.DISCONNECT in kinds:
            raise HangUpError("an injected fault")
        if Kind.LOSS in kinds:
            raise LostReplyError
        return reply


class Injector:
    """The faults of one server. `install` puts a schedule in its way, or with None takes it out."""

    def __init__(self, protocol: str, install: Callable[[Schedule | None], None]) -> None:
        self._protocol, self._install = protocol, install
        self._faults: Sequence[Fault] = []
        self.schedule = Schedule([])

    def set(self, faults: Sequence[Fault]) -> None:
        """Replace all faults, and count from zero."""
        if self._faults and not faults:
            logger.warning("fault injection is off for %s", self._protocol)
        self.schedule.lift()
        self._faults, self.schedule = faults, Schedule(faults)
        self._install(self.schedule if faults else None)
        for text in self.schedule.texts:
            logger.warning("FAULT INJECTION IS ON for %s: %s", self._protocol, text)

    def update(self, faults: Sequence[Fault]) -> None:
        """`set`, unless the faults are the same."""
        if faults != self._faults:
            self.set(faults)
