"""How values pass between a program and its judge: as JSON, from which only built-in types are made.

Whatever methods a subclass has stay behind, so no value that the judge compares has any of the program's.
"""

import json
import sys
from collections import Counter, OrderedDict, deque, namedtuple
from collections.abc import Callable
from typing import Any

MUTABLE = (list, dict, set)
"""An argument of these types comes back after a call, since the function may have changed it."""

_ITEMS: dict[str, Any] = {each.__name__: each for each in (list, tuple, set, frozenset, deque)}
_PAIRS: dict[str, Any] = {each.__name__: each for each in (Counter, OrderedDict, dict)}
_TYPES = (
    {each.__name__: each for each in (bool, int, float, complex, str, bytes, type(None))} | _ITEMS | _PAIRS
)
_FROM_FIELDS: dict[tuple[str, str], Callable[[Any], list[Any]]] = {
    ("builtins", "complex"): lambda value: [value.real, value.imag],
    ("builtins", "range"): lambda value: [value.start, value.stop, value.step],
    ("builtins", "bytes"): lambda value: [list(value)],
    ("builtins", "bytearray"): lambda value: [list(value)],
    ("decimal", "Decimal"): lambda value: [str(value)],
    ("fractions", "Fraction"): lambda value: [value.numerator, value.denominator],
    ("datetime", "datetime"): lambda value: [*value.timetuple()[:6], value.microsecond, value.tzinfo],
    ("datetime", "timezone"): lambda value: [value.utcoffset(None)],
    ("datetime", "date"): lambda value: [value.year, value.month, value.day],
    ("datetime", "timedelta"): lambda value: [value.days, value.seconds, value.microseconds],
}


class Wire:
    """One end. What is not plain data is left to `_encode_other` and `_decode_other`."""

    def __init__(self) -> None:
        self._reader, self._writer = open(3, "rb"), open(4, "wb")  # noqa: SIM115

    def send(self, *message: Any) -> None:
        self._writer.write(json.dumps([self._encode(each) for each in message]).encode() + b"\n")
        self._writer.flush()

    def receive(self) -> list[Any]:
        if not (line := self._reader.readline()):
            raise EOFError
        return [self._decode(each) for each in json.loads(line)]

    def _encode_other(self, value: Any) -> list[Any]:
        raise NotImplementedError

    def _decode_other(self, kind: str, *fields: Any) -> Any:
        raise NotImplementedError

    def _encode(self, value: Any) -> Any:
        if value is None or isinstance(value, bool | float | str):
            return value
        if isinstance(value, int):  # Python refuses to write a very long one in decimal.
            return value if value.bit_length() < 1000 else ["int", hex(value)]
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            return ["namedtuple", " ".join(value._fields), *map(self._encode, value)]
        for name, kind in _ITEMS.items():
            if isinstance(value, kind):
                return [name, *map(self._encode, value)]
        for name, kind in _PAIRS.items():
            if isinstance(value, kind):
                return [name, *(self._encode(each) for pair in value.items() for each in pair)]
        if type(value) is type and value in _TYPES.values():
            return ["type", value.__name__]
        for (module, name), fields in _FROM_FIELDS.items():
            if module in sys.modules and isinstance(value, getattr(sys.modules[module], name, ())):
                return ["fields", module, name, *map(self._encode, fields(value))]
        if (numpy := sys.modules.get("numpy")) and isinstance(value, numpy.ndarray | numpy.generic):
            plain = self._encode(value.tolist())
            return ["array", plain, value.dtype.str] if isinstance(value, numpy.ndarray) else plain
        return self._encode_other(value)

    def _decode(self, data: Any) -> Any:
        if not isinstance(data, list):
            return data
        kind, *fields = map(self._decode, data)
        if kind in _ITEMS:
            return _ITEMS[kind](fields)
        if kind in _PAIRS:
            return _PAIRS[kind](dict(zip(fields[::2], fields[1::2], strict=True)))
        if kind == "int":
            return int(fields[0], 16)
        if kind == "type":
            return _TYPES[fields[0]]
        if kind == "namedtuple":
            return namedtuple("Record", fields[0], rename=True)(*fields[1:])
        if kind == "fields" and (fields[0], fields[1]) in _FROM_FIELDS:
            return getattr(__import__(fields[0]), fields[1])(*fields[2:])
        if kind == "array":
            return __import__("numpy").array(fields[0], str(fields[1]))
        return self._decode_other(kind, *fields)
