"""The warm interpreter: runs the agent's requests in one lasting namespace.

Messages on descriptor 3 are a kind byte, a little-endian u32 length and a
payload. Output goes to descriptors 1 and 2, where the agent collects it. Each
page that an eval touches is copied in every child, so the common path is short.
"""

from __future__ import annotations

import ast
import gc
import importlib
import io
import linecache
import os
import signal
import site
import sys
import traceback
import types
import warnings
from collections.abc import Callable
from importlib.machinery import PathFinder
from typing import Any

import forkd_generators

CHANNEL = 3
MAX_TEXT = 256 << 10
MAX_DISPLAY = 2 << 20
POOL_BYTES = 16 << 10 if sys.version_info >= (3, 10) else 4 << 10
MAX_PLUGS = 20_000
# What os.environ wraps. Going through that costs a child more pages.
ENVIRON: dict[bytes, bytes] = vars(os.environb)["_data"]
RICH_REPRS = (
    ("_repr_png_", b"image/png"),
    ("_repr_svg_", b"image/svg+xml"),
    ("_repr_html_", b"text/html"),
)


def read_exactly(size: int) -> bytes:
    data = b""
    while len(data) < size:
        more = os.read(CHANNEL, size - len(data))
        if not more:
            os._exit(0)
        data += more
    return data


def message(kind: bytes, payload: bytes) -> bytes:
    return kind + len(payload).to_bytes(4, "little") + payload


def text_message(kind: bytes, text: str) -> bytes:
    data = text[: MAX_TEXT + 1].encode("utf-8", "backslashreplace")
    cut = message(b"T", b"") if len(data) > MAX_TEXT else b""
    return cut + message(kind, data[:MAX_TEXT])


def display_message(mime: bytes, data: bytes) -> bytes:
    if len(data) > MAX_DISPLAY:
        return message(b"T", b"")
    return message(b"D", mime + b"\n" + data)


def displays(value: object) -> bytes:
    """Renders the value if it knows how, then every open matplotlib figure."""
    out = b""
    for method, mime in RICH_REPRS:
        data = getattr(value, method)() if hasattr(type(value), method) else None
        if isinstance(data, (str, bytes)):
            out += display_message(mime, data.encode() if isinstance(data, str) else data)
    pyplot = sys.modules.get("matplotlib.pyplot")
    if pyplot:
        for number in pyplot.get_fignums():
            png = io.BytesIO()
            try:
                pyplot.figure(number).savefig(png, format="png")
            finally:
                pyplot.close(number)
            out += display_message(b"image/png", png.getvalue())
    return out


def plug_holes() -> list[object]:
    """Returns objects that fill the gaps in CPython's pools of small blocks.

    A child's objects then share a few new pages, where each would have had it
    copy an old one.
    """
    plugs: list[object] = []
    for size in range(16, 513, 16):
        most, pool, run = POOL_BYTES // size, 0, 0
        for _ in range(MAX_PLUGS):
            plug = object() if size == 16 else len(plugs) + 1000 if size == 32 else b"\0" * (size - 33)
            plugs.append(plug)
            pool, run = id(plug) // POOL_BYTES, run + 1 if id(plug) // POOL_BYTES == pool else 1
            if run >= 0.9 * most:  # this pool was empty, so the others are full
                del plugs[-run:]
                break
    return plugs


def is_stale(since_ns: int) -> bool:
    """Says whether a new interpreter would load other code than this one has."""

    def changed(path: str) -> bool:
        try:
            return os.stat(path).st_ctime_ns >= since_ns
        except OSError:
            return True

    importlib.invalidate_caches()
    for name, module in list(sys.modules.items()):
        spec = vars(module).get("__spec__") if type(module) is types.ModuleType else None
        if not (spec and spec.has_location):
            continue
        found = PathFinder.find_spec(name) if name == spec.name and "." not in name else None
        if changed(spec.origin) or (found and found.origin != spec.origin and changed(found.origin or "")):
            return True
    folders = site.getsitepackages() + ([site.getusersitepackages()] if site.ENABLE_USER_SITE else [])
    for folder in filter(os.path.isdir, folders):
        hooks = (os.path.join(folder, name) for name in os.listdir(folder) if name.endswith(".pth"))
        if (folder not in sys.path and changed(folder)) or any(map(changed, hooks)):
            return True
    return changed(sys.executable)


def describe(error: BaseException) -> str:
    """Formats a traceback without the frames of the interpreter itself."""
    report = traceback.TracebackException.from_exception(error)
    report.stack[:] = [frame for frame in report.stack if frame.filename not in (__file__, forkd_generators.__file__)]
    return "".join(report.format()).rstrip()


class Interpreter:
    def __init__(self) -> None:
        main = types.ModuleType("__main__")
        self.own_module = sys.modules["__main__"]  # its globals die with it
        sys.modules["__main__"] = main
        self.globals: dict[str, Any] = main.__dict__
        self.hooks: list[Callable[[], object]] = []
        self.hook_failures = ""
        self.count = 0
        self.plugs: list[object] = []
        self.replaced: dict[bytes, bytes | None] = {}  # what each fork's variables hid
        self.interruptible = False
        self.pid = os.getpid()
        api = types.ModuleType("forkd_guest")
        api.__dict__["after_fork"] = self.after_fork
        sys.modules[api.__name__] = api

    def after_fork(self, hook: Callable[[], object]) -> Callable[[], object]:
        """Calls hook in every child, before the child's first eval."""
        self.hooks.append(hook)
        return hook

    def on_interrupt(self, _number: int, _frame: object) -> None:
        if self.interruptible:
            raise KeyboardInterrupt

    def refresh(self, env: bytes, hooks: bool) -> None:
        forkd_generators.reseed(forked=True, rehearsal=not hooks)
        wanted = self.replaced.copy()
        for entry in env.split(b"\0"):
            key, _, wanted[key] = entry.partition(b"=")
        for key, value in wanted.items():
            self.replaced.setdefault(key, ENVIRON.get(key))
            if value is None:
                os.environb.pop(key, None)
            else:
                os.putenv(key, value)
                ENVIRON[key] = value
        for hook in self.hooks if hooks else ():
            try:
                hook()
            except BaseException as error:  # noqa: BLE001 - the hook is user code
                self.hook_failures += "an after_fork hook failed:\n" + describe(error) + "\n"

    def preload(self, specs: str) -> None:
        for spec in specs.splitlines():
            name, _, alias = spec.partition(" as ")
            module = importlib.import_module(name)
            top = name.partition(".")[0]
            self.globals[top] = sys.modules[top]
            if alias:
                self.globals[alias] = module
        # A full collection in a child would otherwise write to every object.
        gc.collect()
        self.plugs.append(plug_holes())
        gc.freeze()

    def evaluate(self, source: str) -> object:
        self.count += 1
        name = f"<eval {self.count}>"
        linecache.cache[name] = (len(source), None, source.splitlines(True), name)
        try:
            last = compile(source, name, "eval", dont_inherit=True)
        except SyntaxError:
            last = None
        if last is None:
            tree = compile(source, name, "exec", ast.PyCF_ONLY_AST, dont_inherit=True)
            assert isinstance(tree, ast.Module)
            if tree.body and isinstance(tree.body[-1], ast.Expr):
                last = compile(ast.Expression(tree.body[-1].value), name, "eval", dont_inherit=True)
                tree.body.pop()
            exec(compile(tree, name, "exec", dont_inherit=True), self.globals)  # noqa: S102
        return None if last is None else eval(last, self.globals)

    def run(self, kind: bytes, text: str) -> bytes:
        if kind == b"P":
            self.preload(text)
            return message(b"K", forkd_generators.table_location())
        if kind == b"S":
            sys.exit(int(is_stale(int(text))))
        if self.hook_failures:
            os.write(2, self.hook_failures.encode("utf-8", "backslashreplace"))
            self.hook_failures = ""
        value = self.evaluate(text)
        reply = b"" if value is None else text_message(b"R", repr(value))
        return reply + displays(value) if kind == b"V" else reply

    def answer(self, kind: bytes, text: str) -> bytes:
        code = 0
        if not text.isdigit():  # a number, which rehearsals ask for, runs nothing
            forkd_generators.numpy_key = None
        try:
            try:
                self.interruptible = True
                reply = self.run(kind, text)
            finally:
                self.interruptible = False
        except SystemExit as error:
            code = error.code & 0xFF if isinstance(error.code, int) else int(error.code is not None)
            reply = text_message(b"X", f"SystemExit: {error.code}") if code else b""
        except BaseException as error:  # noqa: BLE001 - it is the eval's result
            code = 130 if isinstance(error, KeyboardInterrupt) else 1
            reply = text_message(b"X", describe(error))
        if os.getpid() != self.pid:  # the code forked, and this is the copy
            os._exit(code)
        return reply + message(b"Z", bytes([code]))

    def serve(self) -> None:
        while True:
            header = read_exactly(5)
            kind, payload = header[:1], read_exactly(int.from_bytes(header[1:], "little"))
            if kind in b"FG":
                self.refresh(payload, kind == b"F")
                continue
            if kind == b"H":
                forkd_generators.reseed(forked=False, rehearsal=False)
                continue
            reply = memoryview(self.answer(kind, payload.decode()))
            while reply:
                reply = reply[os.write(CHANNEL, reply) :]


def main() -> None:
    os.set_inheritable(CHANNEL, False)
    os.environ.setdefault("MPLBACKEND", "Agg")
    warnings.filterwarnings("ignore", ".*(non-interactive|non-GUI backend).*")
    sys.path[0], sys.argv = "", [""]
    forkd_generators.install()
    interpreter = Interpreter()
    signal.signal(signal.SIGINT, interpreter.on_interrupt)
    interpreter.serve()


if __name__ == "__main__":
    main()
