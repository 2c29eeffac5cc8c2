"""What is inside the options that do not say so themselves, for the fingerprint."""

import copyreg
import types
from collections.abc import Mapping
from hashlib import sha256
from typing import Any

import msgspec

from pipeline.definition.batched.wrapper import unwrapped
from pipeline.records.codec import canonical
from pipeline.records.identity import DIGEST_BYTES

_LEAVES = str, bytes, int, float, type(None)
_DEEPEST = 40
_SERVICES = "pymongo", "logging", "threading", "_thread", "socket", "queue", "concurrent"


def hidden_state(options: dict[str, Any]) -> bytes:
    """A digest of the objects whose text is an address or is cut short. Empty if there is none."""
    found = []

    def note(value: Any) -> str:
        if not hasattr(value, "tolist") and (" at 0x" in str(value) or "..." in str(value)):
            found.append(_state(value, ()))
        return ""

    for _, value in sorted(options.items()):
        try:
            msgspec.to_builtins(value, order="deterministic", str_keys=True, enc_hook=note)
        except TypeError:
            note(value)
    return sha256(canonical(found)).digest()[:DIGEST_BYTES] if found else b""


def _state(value: Any, above: tuple[int, ...]) -> Any:
    """Plain data that is the same in every process. Code is left to the job's version."""
    value = unwrapped(value)
    if isinstance(value, _LEAVES):
        return value
    kind = type(value)
    if id(value) in above or len(above) > _DEEPEST or kind.__module__.startswith(_SERVICES):
        return [kind.__qualname__]

    def inside(*values: Any) -> list[Any]:
        return [_state(each, (*above, id(value))) for each in values]

    if isinstance(value, type | types.ModuleType | types.BuiltinFunctionType):
        return [value.__name__]
    if isinstance(value, types.FunctionType):
        code, cells = value.__code__, (cell.cell_contents for cell in value.__closure__ or ())
        nameless = [code.co_code, code.co_names, code.co_consts] * (code.co_name == "<lambda>")
        return [value.__qualname__, *inside(*cells, *value.__defaults__ or (), *nameless)]
    if kind in (list, tuple):
        return inside(*value)
    if isinstance(value, set | frozenset):
        return sorted(map(canonical, inside(*value)))
    if kind is dict or (isinstance(value, Mapping) and not hasattr(value, "__dict__")):
        return inside(*value.items())
    try:
        if hasattr(value, "detach"):  # A tensor's pickle names the address of its storage.
            value = value.detach().cpu().double().numpy()
        reduce = copyreg.dispatch_table.get(kind) or (lambda each: each.__reduce_ex__(4))
        reduced: Any = reduce(value)
        parts = [*reduced[1:3], *(list(each or ()) for each in reduced[3:5])]
    except Exception:  # It cannot be pickled, as a file cannot.
        parts = list(getattr(value, "__dict__", {}).items())
    return [kind.__qualname__, sha256(canonical(inside(*parts))).digest()]
