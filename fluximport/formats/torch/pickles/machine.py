"""A pickle machine that imports nothing, calls nothing and hashes nothing that a file supplies.

The standard library's can be kept from importing, but not from allocating whatever a file asks for, and it
must load every array that is stored inside the pickle.
"""

import codecs
import pickle
import re
import struct
from collections.abc import Callable
from typing import Any

from fluximport.formats import limits
from fluximport.formats.reading import Refusal, cut_short
from fluximport.formats.streams import Window, open_stream
from fluximport.formats.torch.pickles.nodes import Blob, Global, Pairs, PickledCall, decode
from fluximport.tensors import Storage

_LONGEST_LOADED_STRING = 4096
_STEPS_PER_CHECK = 1 << 14
_PYTHON2_MODULES = {"__builtin__": "builtins", "copy_reg": "copyreg"}


def _no_persistent_ids(identifier: Any) -> Any:
    raise Refusal("the pickle refers to data kept outside it; it may be the data.pkl of an unzipped checkpoint")


class Machine:
    """Reads the pickles of a storage one after another. The limits hold for all of them together."""

    def __init__(self, storage: Storage) -> None:
        self.stream = open_stream(storage)
        self._storage = storage
        factor = limits.METADATA_FACTOR if storage.name.endswith(".metadata") else 1
        self._most_steps, self._most_objects = factor * limits.PICKLE_STEPS, factor * limits.OBJECTS
        self._stack: list[Any] = []
        self._marks: list[int] = []
        self._memo: dict[int, Any] = {}
        self._resolve: Callable[[Any], Any] = _no_persistent_ids
        self._steps = self._objects = self._loaded = 0

    def load(self, resolve: Callable[[Any], Any] = _no_persistent_ids) -> Any:
        """Read the next pickle. `resolve` gives the value of each persistent id."""
        self._stack, self._marks, self._memo, self._resolve = [], [], {}, resolve
        read = self.stream.read
        try:
            while True:
                for done in range(_STEPS_PER_CHECK):
                    if (opcode := read(1)) == pickle.STOP:
                        self._check_limits(done)
                        return self._stack.pop()
                    _OPCODES[opcode](self)
                self._check_limits(_STEPS_PER_CHECK)
        except (LookupError, ValueError) as error:
            raise Refusal(f"its pickle is damaged near byte {self.stream.tell()}") from error

    def take(self, count: int) -> bytes:
        data = self.stream.read(count)
        if len(data) < count:
            raise cut_short(self._storage.size, self._storage.size + count - len(data))
        return data

    def skip(self, count: int) -> Window:
        """Step over bytes, and give a window on them."""
        start = self.stream.tell()
        if start + count > self._storage.size:
            raise cut_short(self._storage.size, start + count)
        self.stream.seek(start + count)
        return Window(self._storage, start, count)

    def unsigned(self, width: int) -> int:
        return int.from_bytes(self.take(width), "little")

    def _check_limits(self, steps: int) -> None:
        self._steps += steps
        if self._steps > self._most_steps:
            raise Refusal(f"its pickle passes the limit of {self._most_steps} instructions")
        if max(self._objects, len(self._memo), len(self._stack), len(self._marks)) > self._most_objects:
            raise Refusal(f"its pickle passes the limit of {self._most_objects} objects")
        if self._loaded > limits.TEXT_BYTES:
            raise Refusal(f"its pickle passes the limit of {limits.TEXT_BYTES} bytes")

    def _push(self, value: Any) -> None:
        self._stack.append(value)

    def _make(self, container: Any) -> None:
        self._objects += 1
        self._stack.append(container)

    def _copying(self, count: int) -> None:
        self._objects += count
        self._check_limits(0)

    def _pop(self, count: int) -> list[Any]:
        if count > len(self._stack):
            raise IndexError("too few values on the stack")
        return self._pop_from(len(self._stack) - count)

    def _pop_from(self, start: int) -> list[Any]:
        values = self._stack[start:]
        del self._stack[start:]
        return values

    def _marked(self) -> list[Any]:
        return self._pop_from(self._marks.pop())

    def _discard(self) -> None:
        on_mark = self._marks and self._marks[-1] == len(self._stack)
        (self._marks if on_mark else self._stack).pop()

    def _line(self, limit: int = _LONGEST_LOADED_STRING) -> bytes:
        line = self.stream.readline(limit)
        self._loaded += len(line)
        self._check_limits(0)
        if not line.endswith(b"\n"):
            self.take(1)
            raise ValueError("a line is too long")
        return line[:-1]

    def _decimal(self) -> int:
        text = self._line(2 * limits.INTEGER_BYTES)
        return text == b"01" if text in (b"00", b"01") else int(text.removesuffix(b"L"))

    def _long(self, length: int) -> None:
        if length > limits.INTEGER_BYTES:
            raise Refusal(f"an integer in its pickle passes the limit of {limits.INTEGER_BYTES} bytes")
        self._loaded += length
        self._stack.append(int.from_bytes(self.take(length), "little", signed=True))

    def _string(self, width: int, *, text: bool, python2: bool = False) -> None:
        length = self.unsigned(width)
        if length > _LONGEST_LOADED_STRING:
            self._make(Blob(self.skip(length), text and not python2))
            return
        self._loaded += length
        data = self.take(length)
        self._stack.append(decode(data) if text else data)

    def _quoted(self) -> None:
        escaped = self._line(limits.TEXT_BYTES)[1:-1]
        if not _VALID_ESCAPES.fullmatch(escaped):
            raise ValueError("a string has an unknown escape")
        self._stack.append(decode(codecs.decode(escaped, "unicode_escape").encode("latin-1")))

    def _global(self, module: object, name: object) -> Global:
        if not isinstance(module, str) or not isinstance(name, str):
            raise ValueError("a global's name is not text")
        self._objects += 1
        return Global(_PYTHON2_MODULES.get(module, module), name)

    def _named_global(self) -> Global:
        return self._global(decode(self._line()), decode(self._line()))

    def _put(self, index: int) -> None:
        self._memo[index] = self._stack[-1]

    def _put_decimal(self) -> None:
        self._put(int(self._line(16)))

    def _call(self, function: Any, args: Any, keywords: Any = None) -> None:
        if type(args) is not tuple:
            raise ValueError("a call's arguments are not a tuple")
        if isinstance(keywords, Pairs) and keywords.flat:
            self._copying(len(args))
            args = (*args, keywords)
        is_standard = type(function) is Global and function.module in ("collections", "builtins", "copyreg")
        self._make(self._standard(function, args) if is_standard else PickledCall(function, args))

    def _standard(self, function: Global, args: tuple[Any, ...]) -> Any:
        """Give the many spellings of a dict, and of a new object, one form each."""
        match function.name, args:
            case ("OrderedDict" | "Counter" | "dict", ()) | ("defaultdict", _):
                return Pairs([])
            case "OrderedDict" | "Counter" | "dict", (Pairs() as pairs,):
                return pairs
            case "OrderedDict" | "dict", (list(rows),):
                self._copying(len(rows))
                if not all(isinstance(row, list | tuple) and len(row) == 2 for row in rows):
                    raise ValueError("a dict's items are not pairs")
                return Pairs([part for row in rows for part in row])
            case "_reconstructor", (cls, _, Pairs() as entries):
                return PickledCall(cls, (), entries=entries)
            case "_reconstructor", (cls, _, list(items)):
                return PickledCall(cls, (), items=items)
            case "_reconstructor", (cls, _, value):
                return PickledCall(cls, () if value is None else (value,))
            case "__newobj__", _:
                self._copying(len(args))
                return PickledCall(args[0], args[1:])
        return PickledCall(function, args)

    def _instance(self, parts: list[Any]) -> None:
        self._call(parts[0], tuple(parts[1:]))

    def _build(self) -> None:
        state, target = self._stack.pop(), self._stack[-1]
        # On a dict this is a state dict's `_metadata`, which is of no use without the module's code.
        if isinstance(target, PickledCall):
            target.state = state

    def _append(self, values: list[Any]) -> None:
        target = self._stack[-1]
        if isinstance(target, PickledCall):
            target.items = target.items or []
            target = target.items
        if type(target) is not list:
            raise ValueError("only a list can be appended to")
        target.extend(values)

    def _add(self, values: list[Any]) -> None:
        match self._stack[-1]:
            case PickledCall(Global("builtins", "set"), (list(members),)):
                members.extend(values)
            case _:
                raise ValueError("only a set can be added to")

    def _set_items(self, flat: list[Any]) -> None:
        target = self._stack[-1]
        if isinstance(target, PickledCall):
            target.entries = target.entries or Pairs([])
            target = target.entries
        if not isinstance(target, Pairs) or len(flat) % 2:
            raise ValueError("only a dict takes keys and values")
        target.flat.extend(flat)

    def _dict(self) -> None:
        flat = self._marked()
        self._make(Pairs([]))
        self._set_items(flat)


def _unsupported(what: str) -> Callable[[Machine], None]:
    def refuse(machine: Machine) -> None:
        raise Refusal(f"its pickle uses {what}")

    return refuse


_SET = Global("builtins", "set")
_VALID_ESCAPES = re.compile(rb"(?:[^\\]++|\\[\\'\"nrtx])*+")
_OPCODES: dict[bytes, Callable[[Machine], object]] = {
    b"": lambda m: m.take(1),
    pickle.PROTO: lambda m: m.take(1),
    pickle.FRAME: lambda m: m.take(8),
    pickle.MARK: lambda m: m._marks.append(len(m._stack)),
    pickle.POP: Machine._discard,
    pickle.POP_MARK: Machine._marked,
    pickle.DUP: lambda m: m._push(m._stack[-1]),
    pickle.PUT: Machine._put_decimal,
    pickle.BINPUT: lambda m: m._put(m.take(1)[0]),
    pickle.LONG_BINPUT: lambda m: m._put(m.unsigned(4)),
    pickle.MEMOIZE: lambda m: m._put(len(m._memo)),
    pickle.GET: lambda m: m._push(m._memo[m._decimal()]),
    pickle.BINGET: lambda m: m._stack.append(m._memo[m.take(1)[0]]),
    pickle.LONG_BINGET: lambda m: m._stack.append(m._memo[m.unsigned(4)]),
    pickle.NONE: lambda m: m._stack.append(None),
    pickle.NEWTRUE: lambda m: m._stack.append(True),
    pickle.NEWFALSE: lambda m: m._stack.append(False),
    pickle.INT: lambda m: m._push(m._decimal()),
    pickle.LONG: lambda m: m._push(m._decimal()),
    pickle.BININT: lambda m: m._stack.append(int.from_bytes(m.take(4), "little", signed=True)),
    pickle.BININT1: lambda m: m._stack.append(m.take(1)[0]),
    pickle.BININT2: lambda m: m._stack.append(m.unsigned(2)),
    pickle.LONG1: lambda m: m._long(m.unsigned(1)),
    pickle.LONG4: lambda m: m._long(m.unsigned(4)),
    pickle.FLOAT: lambda m: m._push(float(m._line())),
    pickle.BINFLOAT: lambda m: m._stack.append(struct.unpack(">d", m.take(8))[0]),
    pickle.STRING: Machine._quoted,
    pickle.SHORT_BINSTRING: lambda m: m._string(1, text=True, python2=True),
    pickle.BINSTRING: lambda m: m._string(4, text=True, python2=True),
    pickle.UNICODE: lambda m: m._push(m._line(limits.TEXT_BYTES).decode("raw_unicode_escape")),
    pickle.SHORT_BINUNICODE: lambda m: m._string(1, text=True),
    pickle.BINUNICODE: lambda m: m._string(4, text=True),
    pickle.BINUNICODE8: lambda m: m._string(8, text=True),
    pickle.SHORT_BINBYTES: lambda m: m._string(1, text=False),
    pickle.BINBYTES: lambda m: m._string(4, text=False),
    pickle.BINBYTES8: lambda m: m._string(8, text=False),
    pickle.BYTEARRAY8: lambda m: m._string(8, text=False),
    pickle.READONLY_BUFFER: lambda m: None,
    pickle.EMPTY_TUPLE: lambda m: m._stack.append(()),
    pickle.TUPLE1: lambda m: m._make((m._stack.pop(),)),
    pickle.TUPLE2: lambda m: m._make(tuple(m._pop(2))),
    pickle.TUPLE3: lambda m: m._make(tuple(m._pop(3))),
    pickle.TUPLE: lambda m: m._make(tuple(m._marked())),
    pickle.EMPTY_LIST: lambda m: m._make([]),
    pickle.LIST: lambda m: m._make(m._marked()),
    pickle.APPEND: lambda m: m._append(m._pop(1)),
    pickle.APPENDS: lambda m: m._append(m._marked()),
    pickle.EMPTY_DICT: lambda m: m._make(Pairs([])),
    pickle.DICT: Machine._dict,
    pickle.SETITEM: lambda m: m._set_items(m._pop(2)),
    pickle.SETITEMS: lambda m: m._set_items(m._marked()),
    pickle.EMPTY_SET: lambda m: m._make(PickledCall(_SET, ([],))),
    pickle.FROZENSET: lambda m: m._make(PickledCall(_SET, (m._marked(),))),
    pickle.ADDITEMS: lambda m: m._add(m._marked()),
    pickle.GLOBAL: lambda m: m._push(m._named_global()),
    pickle.STACK_GLOBAL: lambda m: m._push(m._global(*m._pop(2))),
    pickle.REDUCE: lambda m: m._call(*m._pop(2)),
    pickle.NEWOBJ: lambda m: m._call(*m._pop(2)),
    pickle.NEWOBJ_EX: lambda m: m._call(*m._pop(3)),
    pickle.INST: lambda m: m._instance([m._named_global(), *m._marked()]),
    pickle.OBJ: lambda m: m._instance(m._marked()),
    pickle.BUILD: Machine._build,
    pickle.PERSID: lambda m: m._make(m._resolve(decode(m._line()))),
    pickle.BINPERSID: lambda m: m._make(m._resolve(m._stack.pop())),
    pickle.NEXT_BUFFER: _unsupported("out-of-band buffers, which are not in the file"),
    **dict.fromkeys(
        (pickle.EXT1, pickle.EXT2, pickle.EXT4), _unsupported("extension codes, which only its writer knows")
    ),
}
