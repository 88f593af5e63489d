"""What a user's function refers to, read from its bytecode.

Equations, fields and histories are each read once and then stand for every call. Each kind follows
these names by rules of its own, to see whether that is safe.
"""

import collections
import dis
import functools
from types import CodeType
from typing import NamedTuple

WRITERS = {"__dict__", "__setattr__", "register_buffer", "register_parameter", "train", "eval"}
CATCH = "PUSH_EXC_INFO"  # the instruction that begins to handle an exception


class Names(NamedTuple):
    """What a piece of code names, with the lambdas and comprehensions in it."""

    globals: frozenset[str]
    attributes: frozenset[str]
    imports: frozenset[str]
    written: frozenset[str]  # of what outlives a call
    words: frozenset[str]  # all of those but its closure's, and every text
    instructions: frozenset[str]


@functools.lru_cache(maxsize=1024)
def names_in(code: CodeType, outer: tuple[str, ...] | None = None) -> Names:
    """`outer` lists the variables of a scope outside the call: by default, the code's closure."""
    outer = code.co_freevars if outer is None else outer
    texts = {text for text in code.co_consts if isinstance(text, str)}
    found: dict[str, set[str]] = collections.defaultdict(set, words={*code.co_names, *texts})
    for instruction in dis.get_instructions(code):
        name = instruction.argval
        found["instructions"].add(instruction.opname)
        match instruction.opname:
            case "LOAD_GLOBAL" | "LOAD_NAME":
                found["globals"].add(name)
            case "LOAD_ATTR" | "LOAD_METHOD" | "LOAD_SUPER_ATTR" | "IMPORT_FROM":
                found["attributes"].add(name)
            case "IMPORT_NAME":
                found["imports"] |= {name, name.partition(".")[0]}
            case "STORE_ATTR" | "STORE_GLOBAL" | "DELETE_ATTR" | "DELETE_GLOBAL":
                found["written"].add(name)
            case "STORE_DEREF" | "DELETE_DEREF" if name in outer:
                found["written"].add(name)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            shared = tuple(name for name in inner.co_freevars if name in outer)
            for kind, names in names_in(inner, shared)._asdict().items():
                found[kind] |= names
    if "getattr" in found["globals"]:
        found["attributes"] |= texts
    found["written"] |= found["attributes"] & WRITERS
    return Names(*(frozenset(found[kind]) for kind in Names._fields))
