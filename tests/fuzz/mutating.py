"""Mutations that know about messages and fields, which reach boundaries sooner than chance."""

import re

from tests.fuzz.inputs import SEPARATOR

_NUMBERS = [
    value.to_bytes(size)
    for size in (1, 2, 4, 4, 8)
    for top in [1 << 8 * size]
    for value in (0, 1, 2, 3, top // 2 - 1, top // 2, top - 9, top - 1)
] + [value.to_bytes(4) for value in (4, 8, 255, 4096, 65536, 1 << 20, 10**9, 10008, 10052)]
_WORDS = [
    *(b"", b"0", b"-1", b"1e999", b"Infinity", b"NaN", b"9" * 20, b"9" * 5000, b"0x", b"null"),
    *(b"true", b"[]", b"{}", b'""', b"[" * 2000, b'"\\n"', b"\\u0000", b"\\ud800", b"a" * 300),
    *(b"\n", b"\0", b"\xff", b"%", b"%00", b"%0a", b"..", b"/", b"No", b"Yes", b"Reject"),
    *(letter.encode() for letter in "\u212a\u017f\u0130\u00b2\u0663"),  # pass for K, s, I, 2, 3
]


def mutate(data, generator):
    messages = data[2:].split(SEPARATOR)
    at, other = (generator.randrange(len(messages)) for _ in range(2))
    message, choice = messages[at], generator.random()
    words = list(re.finditer(rb'"[^"\n]*"|[\w.]+|[A-Z]', message))
    is_text = sum(len(word[0]) for word in words) > len(message) // 2
    if choice < 0.05:
        messages.insert(at, messages[other])
    elif choice < 0.1:
        messages[at] = messages[other]
    elif choice < 0.15:
        messages[at] = message[: generator.randint(0, len(message))]
    elif words and choice < (0.9 if is_text else 0.25):
        start, end = generator.choice(words).span()
        start = generator.choice([start, start, end - 1, end])
        messages[at] = message[:start] + generator.choice(_WORDS) + message[end:]
    else:
        number = generator.choice(_NUMBERS)
        # A message begins with its flags, and most fields are aligned after those.
        step = min(len(number), generator.choice([4, 4, 4, 1]))
        start = generator.randrange(1, max(len(message), 2), step)
        messages[at] = message[:start] + number + message[start + len(number) :]
    return data[:2] + SEPARATOR.join(messages)
