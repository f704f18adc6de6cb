"""Find the globals and attributes that a Python function can read, from its bytecode."""

import dis
import functools
import re
import types
from typing import NamedTuple

_BY_COMPUTED_NAME = {"getattr", "hasattr", "setattr", "__dict__", "__getattribute__"}
_GLOBAL_OPCODES = {
    opcode for name, opcode in dis.opmap.items() if "GLOBAL" in name or name == "LOAD_NAME"
}
_OPERATOR_ERRORS = ("OutOfMemoryError", "RuntimeError")


class Names(NamedTuple):
    """The globals and attributes that some code names."""

    names: frozenset[str]
    global_names: frozenset[str] = frozenset()
    """Those of `names` that may stand for a global or a built-in, and not only for an attribute."""
    computes_names: bool = False
    imports: bool = False
    recovers: bool = False
    """Whether it may catch an operator's error, such as a lack of memory, and go another way."""


@functools.lru_cache(maxsize=1024)
def names_in(code: types.CodeType) -> Names:
    inner = [names_in(item) for item in code.co_consts if isinstance(item, types.CodeType)]
    names = {code.co_name, *code.co_names}.union(*(item.names for item in inner))
    used = (item.argval for item in dis.get_instructions(code) if item.opcode in _GLOBAL_OPCODES)
    global_names = {code.co_name, *used}.union(*(item.global_names for item in inner))
    if computes_names := not names.isdisjoint(_BY_COMPUTED_NAME):
        names.update(item for item in code.co_consts if isinstance(item, str))
    if "format" in names:  # Its fields can name attributes.
        texts = [item for item in code.co_consts if isinstance(item, str) and "{" in item]
        names.update(re.findall(r"\.(\w+)", " ".join(texts)))
    imports, catches = (
        dis.opmap[name] in code.co_code[::2] for name in ("IMPORT_NAME", "CHECK_EXC_MATCH")
    )
    recovers = catches and not names.isdisjoint(_OPERATOR_ERRORS)
    return Names(frozenset(names), frozenset(global_names), computes_names, imports, recovers)
