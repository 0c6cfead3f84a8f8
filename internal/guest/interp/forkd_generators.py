"""Gives the warm interpreter's random generators a new state in each copy of a sandbox.

The interpreter calls reseed before the copy's first eval. That is too late for
a thread or an eval that was running at the snapshot. So this module also lists
the key of each Mersenne Twister in a table, and the agent replaces those keys
while the process is frozen. The agent's half is reseed/python.go.

The process can be frozen at any instruction, so a slot is always set by one
store. A generator that can be freed is listed by a weak reference, which CPython
itself clears in time. A callback wouldn't do: an exception can cut that short.
"""

from __future__ import annotations

import array
import atexit
import functools
import os
import random
import sys
import weakref
from collections.abc import Callable
from importlib.machinery import PathFinder, SourceFileLoader
from typing import Any

KEY_WORDS = 624
KEY_BYTES = 4 * KEY_WORDS
TABLE_SLOTS = 4096
TOKEN_SLOTS = 2
RANDOM_SLOT, NUMPY_SLOT, NONE_SLOT, KEY_OFFSET_SLOT, FIRST_FREE_SLOT = range(TOKEN_SLOTS, TOKEN_SLOTS + 5)
# A weak reference's pointer to its object follows the header that all objects have.
REFERENT_OFFSET = object.__basicsize__

# The generator behind random's functions, and the C class's own methods.
GLOBAL: Any = getattr(random.seed, "__self__", None)
TWISTER: Any = random.Random.__mro__[1]

table = array.array("Q", os.urandom(8 * TOKEN_SLOTS).ljust(8 * TABLE_SLOTS, b"\0"))
free_slots = array.array("H", range(TABLE_SLOTS - 1, FIRST_FREE_SLOT - 1, -1))
# The generators that were given no seed, by id. One has no slot if the table was full.
unseeded: dict[int, tuple[weakref.ref[Any], int | None]] = {}
# Keeps the memory that NUMPY_SLOT points to.
numpy_generator: object = None
# The memory of numpy's key, while nothing but a rehearsal has run since a whole reseed.
numpy_key: memoryview | None = None


def read_memory(address: int, size: int) -> bytes:
    """Returns no bytes for an address that can't be read."""
    try:
        with open("/proc/self/mem", "rb", buffering=0) as memory:
            return os.pread(memory.fileno(), size, address)
    except (OSError, OverflowError):
        return b""


def find_key_offset() -> int | None:
    """Returns where a Random has its key, or None on a Python that keeps it elsewhere."""
    reference = weakref.ref(GLOBAL)
    if read_memory(id(reference) + REFERENT_OFFSET, 8) != id(GLOBAL).to_bytes(8, sys.byteorder):
        return None
    key = array.array("I", TWISTER.getstate(GLOBAL)[:KEY_WORDS]).tobytes()
    offset = read_memory(id(GLOBAL), getattr(TWISTER, "__basicsize__", 0)).find(key)
    return offset if offset >= 0 else None


KEY_OFFSET = find_key_offset()


def table_location() -> bytes:
    """Returns this process's id, the table's address and its token, for the agent."""
    return (array.array("Q", [os.getpid(), table.buffer_info()[0]]) + table[:TOKEN_SLOTS]).tobytes()


def track(generator: random.Random) -> None:
    identity = id(generator)
    if identity in unseeded and unseeded[identity][0]() is generator:
        return
    untrack(identity)  # an earlier generator at this address may have left its entry
    reference = weakref.ref(generator, lambda _: untrack(identity))
    slot = None
    if KEY_OFFSET is not None:
        try:
            slot = free_slots.pop()
        except IndexError:
            pass
    unseeded[identity] = (reference, slot)
    if slot is not None:
        table[slot] = id(reference) + REFERENT_OFFSET


def untrack(identity: int) -> None:
    # The slot is cleared first: a KeyboardInterrupt may come between any two lines.
    _, slot = unseeded.get(identity, (None, None))
    if slot is not None:
        table[slot] = 0
    if unseeded.pop(identity, None) and slot is not None:
        free_slots.append(slot)


def watch_seeding() -> None:
    """Tracks each Random from when the system seeds it until the program does."""
    plain_seed, plain_setstate = random.Random.seed, random.Random.setstate

    @functools.wraps(plain_seed)
    def seed(self: random.Random, a: Any = None, version: int = 2) -> None:
        if a is None:
            track(self)  # before it has a key that a snapshot could share
        else:
            untrack(id(self))
        plain_seed(self, a, version)

    @functools.wraps(plain_setstate)
    def setstate(self: random.Random, state: Any) -> None:
        untrack(id(self))
        plain_setstate(self, state)

    for method in (seed, setstate):
        setattr(random.Random, method.__name__, method)
        setattr(random, method.__name__, getattr(GLOBAL, method.__name__))


def list_numpy_key(module: Any) -> int:
    """Puts the key of numpy's global generator in the table, and returns its address or 0."""
    global numpy_generator
    table[NUMPY_SLOT] = 0
    try:
        generator = module.mtrand._rand._bit_generator
        key, address = generator.state["state"]["key"].tobytes(), generator.ctypes.state_address
    except (AttributeError, ImportError, KeyError, TypeError):  # another generator, or an old numpy
        return 0
    if len(key) == KEY_BYTES and read_memory(address, KEY_BYTES) == key:
        numpy_generator = generator
        table[NUMPY_SLOT] = address
    return table[NUMPY_SLOT]


def vary_clock_sequence(module: Any) -> None:
    """Gives each uuid1 a random clock sequence, as uuid does when it has no libuuid.

    libuuid draws one sequence and keeps it, and all children have one MAC address.
    """
    if sys.version_info < (3, 9) and getattr(module, "_uuid", None):
        module._load_system_functions()
    generate = getattr(module, "_generate_time_safe", None)
    if generate is None:
        return

    def generate_with_new_sequence() -> tuple[bytes, object]:
        value, safety = generate()
        high, low = os.urandom(2)
        return value[:8] + bytes([0x80 | high & 0x3F, low]) + value[10:], safety  # RFC 9562, section 5.1

    module._generate_time_safe = generate_with_new_sequence


class ImportWatcher:
    """Calls a function on a module as soon as it is imported, which may be in a running eval."""

    def __init__(self, actions: dict[str, Callable[[Any], object]]) -> None:
        self.actions = actions

    def find_spec(self, name: str, path: Any, _target: object = None) -> Any:
        action = self.actions.get(name)
        spec: Any = PathFinder.find_spec(name, path) if action else None
        if action is None or spec is None or not isinstance(spec.loader, SourceFileLoader):
            return None
        loader: Any = spec.loader
        load = loader.exec_module

        def load_and_act(module: Any) -> None:
            del loader.exec_module
            load(module)
            action(module)

        loader.exec_module = load_and_act
        return spec


def withdraw_table() -> None:
    """Hides the table from the agent. An exiting Python frees objects without telling us."""
    table[0] = 0


def install() -> None:
    """Starts keeping the table."""
    if KEY_OFFSET is not None:
        table[RANDOM_SLOT] = id(GLOBAL) + KEY_OFFSET
        table[NONE_SLOT], table[KEY_OFFSET_SLOT] = id(None), KEY_OFFSET
    watch_seeding()
    track(GLOBAL)
    actions: dict[str, Callable[[Any], object]] = {"numpy.random": list_numpy_key, "uuid": vary_clock_sequence}
    for name, action in actions.items():
        if name in sys.modules:  # a .pth file imported it
            action(sys.modules[name])
    sys.meta_path.insert(sys.meta_path.index(PathFinder), ImportWatcher(actions))
    atexit.register(withdraw_table)


def reseed_numpy(rehearsal: bool) -> None:
    """Reseeds numpy's global generator.

    A rehearsal does so in full, and finds the key. Until other code runs,
    overwriting that key is a whole reseed, which has a child copy far fewer pages.
    """
    global numpy_key
    if numpy_key is not None and not rehearsal:
        numpy_key[:] = os.urandom(KEY_BYTES)
        numpy_key = None
        return
    numpy_key = None
    module = sys.modules.get("numpy.random")
    if not module:
        return
    try:
        key = memoryview(os.urandom(KEY_BYTES)).cast("I")
        module.set_state({"bit_generator": "MT19937", "state": {"key": key, "pos": KEY_WORDS}})
    except (AttributeError, KeyError, TypeError, ValueError):  # another generator, or an old numpy
        if hasattr(module, "seed"):  # or a thread is still importing it
            module.seed()
        return
    if rehearsal and not sys.modules["_thread"]._count() and list_numpy_key(module):
        memory = (sys.modules["ctypes"].c_char * KEY_BYTES).from_address(table[NUMPY_SLOT])
        numpy_key = memoryview(memory).cast("B")
        numpy_key[:] = os.urandom(KEY_BYTES)


def reseed_sqlite(module: Any) -> None:
    """Has SQLite seed the generator behind random() and randomblob() again."""
    try:
        import ctypes  # few programs need it, and it is slow to load

        ctypes.CDLL(getattr(module, "__file__", None)).sqlite3_randomness(0, None)
    except (AttributeError, ImportError, OSError):  # this build hides SQLite's functions
        pass


def reseed(forked: bool, rehearsal: bool) -> None:
    """Reseeds what the system seeded. After a fork it also reseeds the global generators."""
    if forked:
        track(GLOBAL)
        reseed_numpy(rehearsal)
    for reference, _ in list(unseeded.values()):
        generator = reference()
        if generator is not None:
            TWISTER.seed(generator, int.from_bytes(os.urandom(32), "little"))
            generator.gauss_next = None
    modules = sys.modules
    if "_ssl" in modules:
        # The agent has seen to every OpenSSL whose structures it recognizes.
        modules["_ssl"].RAND_add(os.urandom(48), 48.0)
    if "_sqlite3" in modules:
        reseed_sqlite(modules["_sqlite3"])
