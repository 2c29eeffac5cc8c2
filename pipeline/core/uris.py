"""What we can tell about a MongoDB URI without the driver, which is slow to import."""

import re
from urllib.parse import unquote

_PARTS = re.compile(r"mongodb(?:\+srv)?://[^/?]*(?:/([^?]*))?(?:\?(.*))?", re.DOTALL)
_MAY_HOLD_AT = re.compile(r"(appname|auth\w+|tls\w+|proxy\w+|readpreferencetags)=", re.IGNORECASE)


def has_unescaped_password(uri: str) -> bool:
    """Whether an @ follows the hosts. The driver would then take part of a password for a host."""
    if not (parts := _PARTS.fullmatch(uri)):
        return False
    options = re.split("[&;]", parts[2] or "")
    return "@" in (parts[1] or "") or any("@" in o and not _MAY_HOLD_AT.match(o) for o in options)


def database_in(uri: str | None) -> str:
    parts = _PARTS.fullmatch(uri or "")
    return unquote(parts[1] or "") if parts else ""
