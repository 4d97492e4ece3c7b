"""Names for runs, and for the files that hold logged values."""

import re
import secrets
import time

import xxhash

from paceline.group import Group, comm_of

_ADJECTIVES = (
    "agile amber bold brisk calm clear crisp deft eager early fair fleet fresh glad hardy keen "
    "level light lively lucid mellow nimble plucky quick quiet rapid smooth steady sunny swift"
)
_NOUNS = (
    "badger bison crane falcon finch gecko hare heron ibex koala lark lemur lynx marten moose "
    "newt orca osprey otter panda plover puma raven robin seal stork tapir tern walrus wren"
)
_LONGEST_FILE_NAME = 100


def run_name(world: Group) -> str:
    """A new name such as `20260301-142530-brisk-otter-9f3a`, the same on every process.

    Every process calls it. Names sort by time, and no seed makes one repeat.
    """
    words = [secrets.choice(choices.split()) for choices in (_ADJECTIVES, _NOUNS)]
    name = "-".join([time.strftime("%Y%m%d-%H%M%S"), *words, secrets.token_hex(2)])
    agreed: str = comm_of(world).broadcast("run_name", name)
    return agreed


def file_name(name: str) -> str:
    """One harmless file name for each name, on any file system."""
    safe = re.sub(r"[^a-z0-9_-]", "_", name.lower())[:_LONGEST_FILE_NAME]
    return name if safe == name else f"{safe}-{xxhash.xxh32_hexdigest(ascii(name).encode())}"


def encodable(text: str) -> str:
    """`text` with lone surrogates spelled out, which UTF-8 cannot hold."""
    return text.encode(errors="backslashreplace").decode()
