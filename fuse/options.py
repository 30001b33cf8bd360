"""What follows `-o`."""

import errno
from collections.abc import Collection, Iterable
from dataclasses import dataclass

# Each pair is a choice, and the last one named wins, as in mount(8).
_CHOICES = [
    ("rw", "ro"),
    ("suid", "nosuid"),
    ("dev", "nodev"),
    ("exec", "noexec"),
    ("atime", "noatime"),
    ("async", "sync"),
    ("dirsync",),
    ("allow_other",),
]
_RIVALS = {flag: choice for choice in _CHOICES for flag in choice}
_RECOVERIES = ("hard", "soft")
_WITHOUT_EFFECT = {"defaults", "intr", "nointr", "relatime", "_netdev", "nofail", "noauto"}


@dataclass(frozen=True)
class Options:
    flags: frozenset[str]
    """For the kernel."""
    source: dict[str, str]
    """Keys of the URL."""

    @property
    def allow_other(self) -> bool:
        return "allow_other" in self.flags


def parse_options(lists: Iterable[str], source_keys: Collection[str]) -> Options:
    flags: set[str] = set()
    source: dict[str, str] = {}
    for option in filter(None, ",".join(lists).split(",")):
        key, equals, value = option.partition("=")
        if option in _RECOVERIES:
            source = {name: source[name] for name in source if name not in _RECOVERIES}
            source[option] = "true"
        elif key in source_keys:
            if not value:
                raise OSError(errno.EINVAL, f"the option {key} needs a value; write {key}=VALUE")
            source[key] = value
        elif option in _RIVALS:
            flags.difference_update(_RIVALS[option])
            flags.add(option)
        elif option not in _WITHOUT_EFFECT:
            if any(name.endswith("secret") for name in source):  # this may be the rest of it
                raise OSError(
                    errno.EINVAL,
                    "an unknown mount option follows a secret; put one with a comma in a file",
                )
            known = [*_RIVALS, *_RECOVERIES]
            known += [f"{name}=" for name in source_keys if name not in _RECOVERIES]
            raise OSError(
                errno.EINVAL,
                f"unknown mount option {key + equals!r}; choose from {', '.join(known)}",
            )
    return Options(frozenset(flags), source)
