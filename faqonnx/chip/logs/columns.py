"""The names that testers give their columns, and the role that each plays."""

import re
from collections.abc import Sequence

NAMES = {
    "address": "address addr adr word_address word_addr fail_address fail_addr location",
    "byteaddress": "byte_address byte_addr byte_offset",
    "row": "row",
    "column": "column col",
    "bit": "bit bit_index bit_position bit_pos bit_number",
    "value": "value stuck stuck_at stuck_value stuck_at_value polarity fault_type",
    "read": "read content stored_data word actual observed got read_data data_read read_value value_read read_back rdata",
    "expected": "expected exp pattern written golden expected_data data_expected expected_value value_expected wdata",
    "mask": "mask xor fail_mask error_mask fault_mask xor_mask",
    "level": "level stuck_level cell_level stuck_at_level",
}
PLACE_ROLES = ("address", "byteaddress", "row", "column")
DATA_ROLES = ("read", "expected", "mask")
FIELDS_HELP = "Name the columns in order with --fields, such as address,read,expected or address,bit,value; - skips one"
_ROLES = {name.replace("_", ""): role for role, names in NAMES.items() for name in names.split()}
_PLACES = (("address",), ("byteaddress",), ("row", "column"))
_FAULTS = (("bit", "value"), ("read", "expected"), ("expected", "mask"), ("level",))
_RADIX_HINT = re.compile(r"[\s_(\[]+(hex|dec|bin)[a-z]*[)\]]?$")
# Words for a column that may make one row stand for several faults, as `length` and `end_address` do.
_EXTENT = re.compile(
    r"count(?!ry)|cnt|length|size|range|burst|repeat|(?<![a-z])(len|span|end|last|stop|to|until|through|width|qty|n)(?![a-z])"
    r"|(end|last|stop|max) ?(addr|row|col|bit)|(addr|address|row|col|bit) ?(end|last|stop|max)"
    r"|words|bytes|bits|cells|rows|cols|columns|faults|errors|fails|failures"
)


def is_extent(name: str) -> bool:
    """Return whether a column of this name may give the number of faults in a row, or the end of a range of them."""
    words = re.sub("[^a-z]+", " ", name.lower())
    return bool(_EXTENT.search(words)) and not re.search("time(?!s)|date", words)


def role_of(name: str) -> str | None:
    """Return the role of a column with this name, or None if the name is not known."""
    return _ROLES.get(re.sub(r"[^a-z]", "", _RADIX_HINT.sub("", name.lower())))


def radix_of(name: str) -> int | None:
    """Return the radix that a name such as `address (hex)` states, if it states one."""
    hint = _RADIX_HINT.search(name.lower())
    return {"hex": 16, "dec": 10, "bin": 2}[hint[1]] if hint else None


def find_roles(names: Sequence[str], *, has_pattern: bool) -> dict[str, int]:
    """Return the position of each needed column by its role, or an empty dict if these names do not make a log."""
    found = [role_of(name) for name in names]
    if "bit" not in found and "read" not in found:
        found = ["read" if role == "value" else role for role in found]
    single = {role for role in found if found.count(role) == 1}
    known = single | {"expected"} if has_pattern else single
    place = next((roles for roles in _PLACES if single.issuperset(roles)), None)
    fault = next((roles for roles in _FAULTS if known.issuperset(roles)), None)
    return {role: found.index(role) for role in place + fault if role in single} if place and fault else {}
