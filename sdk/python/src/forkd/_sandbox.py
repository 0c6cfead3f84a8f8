"""A handle on one sandbox, and the ownership of its forks."""

from __future__ import annotations

import math
import tempfile
from collections.abc import Awaitable, Callable, Iterable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, TypeVar, cast

from . import _apply, _trees
from ._blocking import Facade, blocking, complete
from ._commands import AsyncCommands, Commands
from ._controller import AsyncController, BlockingTwin, Controller
from ._errors import ForkdError, NotFoundError
from ._files import AsyncFiles, Files
from ._http import StrPath, route
from ._output import Collector, Display, EvalResult, OnText
from ._types import BranchMode, Changes, CreateOptions, OnTimeout, SandboxInfo, Snapshot

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack

S = TypeVar("S")
V = TypeVar("V")


@dataclass(frozen=True)
class Best(Generic[S, V]):
    """The fork that won, still running, with the variant that it tried."""

    sandbox: S
    variant: V
    score: float


@dataclass(frozen=True)
class Forward:
    """A loopback port of the daemon's host, which leads to `port` in the guest."""

    port: int
    host: str
    host_port: int

    @property
    def url(self) -> str:
        return f"http://{self.host}:{self.host_port}"


class AsyncSandbox:
    """A running machine, from create or connect. Leaving its `async with` kills it, its forks and theirs."""

    def __init__(self, controller: AsyncController, sandbox_id: str, parent: AsyncSandbox | None = None) -> None:
        if not isinstance(controller, AsyncController):
            raise TypeError("use await AsyncSandbox.create(tag), and give it no controller but an AsyncController")
        self.controller, self.id = controller, sandbox_id
        self._session, self._path = controller._session, route("sandboxes", sandbox_id)
        self.commands = AsyncCommands(self._session, self._path)
        self.files = AsyncFiles(self._session, self._path)
        # The blocks that would kill it: its own, and those of its ancestors. Each holds the sandboxes that are left.
        self._owned: set[AsyncSandbox] = set()
        self._owners: list[set[AsyncSandbox]] = [self._owned, *(parent._owners if parent else ())]
        for owner in self._owners:
            owner.add(self)
        # The forks that are under way in its whole family, each with the sandbox that is being forked.
        self._forking: dict[Future[None], AsyncSandbox] = parent._forking if parent else {}

    @classmethod
    async def create(
        cls, tag: str = "python", *, controller: AsyncController | None = None, **options: Unpack[CreateOptions]
    ) -> Self:
        """Forks a snapshot."""
        controller = controller or AsyncController._unpooled()
        [info] = await controller.spawn_sandboxes(tag, 1, **options)
        return cls(controller, info["id"])

    @classmethod
    async def connect(cls, sandbox_id: str, *, controller: AsyncController | None = None) -> Self:
        """Returns a handle on a sandbox that exists. It is kept: a block kills only the forks made through it."""
        controller = controller or AsyncController._unpooled()
        return cls(controller, (await controller.get_sandbox(sandbox_id))["id"]).keep()

    def __repr__(self) -> str:
        return f"<AsyncSandbox {self.id}>"

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await _release([self])

    def keep(self) -> Self:
        """Lets it outlive every block, until it is killed or times out."""
        for owner in self._owners:
            owner.discard(self)
        return self

    async def kill(self) -> None:
        """Ends it, if it hasn't ended. Its forks run on."""
        with suppress(NotFoundError):
            await self.controller.kill_sandbox(self.id)
        self.keep()

    async def info(self) -> SandboxInfo:
        return await self.controller.get_sandbox(self.id)

    async def ping(self) -> dict[str, Any]:
        return await self.controller.ping_sandbox(self.id)

    async def logs(self) -> str:
        """Gives the guest's console log."""
        return (await self._session.read("GET", self._path + "/logs")).decode(errors="replace")

    async def set_timeout(self, ttl_secs: int, on_timeout: OnTimeout | None = None) -> SandboxInfo:
        """Sets how long it lasts with no call; 0 is for ever."""
        return await self.controller.set_timeout(self.id, ttl_secs, on_timeout)

    async def suspend(self) -> SandboxInfo:
        """Stores it, and frees its memory and its process."""
        return await self.controller.suspend_sandbox(self.id)

    async def resume(self) -> SandboxInfo:
        return await self.controller.resume_sandbox(self.id)

    async def eval(
        self,
        code: str,
        timeout: float | None = None,
        *,
        on_stdout: OnText = None,
        on_stderr: OnText = None,
        on_display: Callable[[Display], object] | None = None,
    ) -> EvalResult:
        """Runs Python in the warm interpreter, whose globals persist. An exception there is in the result."""
        body = {"code": code, "timeout_secs": timeout}
        events = self._session.events("POST", self._path + "/eval/stream", "result", body)
        return await Collector(on_stdout, on_stderr, on_display).eval(events)

    async def interrupt(self) -> None:
        """Raises KeyboardInterrupt in the eval that is running."""
        await self._session.call("POST", self._path + "/eval/interrupt")

    async def fork(self, n: int = 1, **options: Unpack[CreateOptions]) -> AsyncForks:
        """Makes n copies of it as it is now: memory, processes and disk."""
        done: Future[None] = Future()
        done.set_running_or_notify_cancel()  # so that no waiter can cancel it
        self._forking[done] = self
        try:
            children = await self.controller.fork_sandbox(self.id, n, **options)
            return AsyncForks(AsyncSandbox(self.controller, child["id"], self) for child in children)
        finally:
            del self._forking[done]
            done.set_result(None)

    async def best_of(
        self,
        variants: Iterable[V],
        attempt: Callable[[AsyncSandbox, V], Awaitable[float | None]],
        **options: Unpack[CreateOptions],
    ) -> Best[AsyncSandbox, V] | None:
        """Calls attempt(fork, variant) for all variants at once, each in a fork of its own.

        The highest score wins, and of equals the first. None, False and NaN rule a variant out. Every fork but the
        winner is killed; if an attempt raises, all are, and the exception goes on.
        """

        async def judge(child: AsyncSandbox, variant: V) -> Best[AsyncSandbox, V] | None:
            score = await attempt(child, variant)
            return None if score is None or score is False or math.isnan(score) else Best(child, variant, score)

        if not (variants := list(variants)):
            return None
        children = await self.fork(len(variants), **options)
        calls = [judge(child, variant) for child, variant in zip(children, variants, strict=True)]
        try:
            results = await self._session.io.gather(calls, lambda: _release(children))
            best = max(filter(None, results), key=lambda result: result.score, default=None)
            await _release([child for child in children if not best or child is not best.sandbox])
        except BaseException:
            await _release(children)  # an attempt may have forked while it was being aborted
            raise
        return best

    async def branch(
        self,
        tag: str | None = None,
        *,
        mode: BranchMode | None = None,
        wait: bool = True,
        replace: bool = False,
        sync: bool = False,
    ) -> Snapshot:
        """Saves it as a snapshot, which stays until Controller.delete_snapshot. It runs on."""
        return await self.controller.branch_sandbox(self.id, tag, mode=mode, wait=wait, replace=replace, sync=sync)

    async def rollback(self, to: str | Snapshot) -> SandboxInfo:
        """Puts it back to a snapshot. It keeps its id and its options."""
        return await self.controller.rollback_sandbox(self.id, _tag(to))

    async def changes(self, path: str = "/", *, since: str | Snapshot | None = None) -> Changes:
        """Lists what has changed below path since its fork or last rollback, or since a snapshot."""
        return cast(
            Changes, await self._session.call("GET", self._path + "/changes", path=path, since=since and _tag(since))
        )

    async def apply_changes(
        self,
        path: str,
        local: StrPath,
        *,
        since: str | Snapshot | None = None,
        force: bool = False,
        outside_links: bool = False,
    ) -> Changes:
        """Makes the changes below the directory path in a local directory, deletions included, and returns them.

        A file that changed only locally stays. If any changed on both sides, this raises ApplyConflictError and
        changes nothing, unless force is set. Links are treated as by files.download.
        """
        if (await self.files.stat(path))["type"] != "dir":
            raise NotADirectoryError(f"{path} is not a directory in the sandbox: use files.download")
        directory, changes = Path(local).resolve(), self._path + "/changes"
        pair = {"path": path, "local": _trees.name_for_daemon(directory)}
        empty = _apply.is_missing_or_empty(directory)
        with tempfile.TemporaryFile() as bundle:
            await self._session.save(bundle, changes + "/bundle", since=since and _tag(since), empty=empty, **pair)
            manifest, refused = await self._session.io.offload(
                lambda: _apply.apply(bundle, directory, force=force, outside_links=outside_links)
            )
        if manifest["entries"]:
            # The changes are made. Without this record, a later apply may only report a conflict.
            with suppress(ForkdError):
                await self._session.call("POST", changes + "/applied", {"entries": manifest["entries"]}, **pair)
        _trees.report_refused(directory, refused)
        return cast(Changes, manifest["changes"])

    async def patch(
        self, path: str, local: StrPath = ".", *, since: str | Snapshot | None = None, outside_links: bool = False
    ) -> bytes:
        """Returns the changes below the directory path as a diff for git apply, without what .gitignore names.

        local is the directory that the diff is for. Its uploads count as the starting point.
        """
        return await self._session.read(
            "GET",
            self._path + "/changes/patch",
            path=path,
            local=_trees.name_for_daemon(Path(local)),
            since=since and _tag(since),
            outside_links=outside_links,
        )

    async def forward(self, port: int) -> Forward:
        """Opens a loopback port of the daemon's host, which leads to a port in the guest until the sandbox ends."""
        opened = await self._session.call("POST", self._path + "/ports", {"port": port})
        return Forward(port, opened["address"].rpartition(":")[0], opened["host_port"])

    async def close_forward(self, port: int) -> None:
        await self._session.call("DELETE", f"{self._path}/ports/{port:d}")

    async def proxy(self, port: int) -> dict[str, str]:
        """Gives the url, host and key by which any machine reaches an HTTP server in the guest, through the daemon."""
        return dict(await self._session.call("GET", f"{self._path}/ports/{port:d}/proxy"))


def _tag(snapshot: str | Snapshot) -> str:
    return snapshot if isinstance(snapshot, str) else snapshot["tag"]


async def _release(roots: list[AsyncSandbox]) -> None:
    """Kills all that roots own. Neither a failure nor a cancellation spares the rest."""

    async def kill_all() -> None:
        failures = []
        tried: set[AsyncSandbox] = set()

        async def attempt(step: Awaitable[None]) -> None:
            try:
                await step
            except BaseException as error:  # noqa: BLE001 - it is raised below
                failures.append(error)

        def left() -> set[AsyncSandbox]:
            return {owned for root in roots for owned in root._owned.copy()} - tried

        def forking() -> list[tuple[Future[None], AsyncSandbox]]:
            return [
                (done, parent)
                for root in roots
                for done, parent in root._forking.copy().items()
                if any(owner is root._owned for owner in parent._owners)
            ]

        # A fork that is under way adds children. One that is kept may go on forking, so later forks of it don't count.
        forks = forking()
        while (batch := left()) or forks:
            tried |= batch
            for sandbox in batch:
                await attempt(sandbox.kill())
            for done, _ in forks + [fork for fork in forking() if fork[1] in batch]:
                await attempt(roots[0]._session.io.wait(done))
            forks = []
        if failures:
            raise failures[0]

    if roots:
        await roots[0]._session.io.shield(kill_all())


class AsyncForks(list[AsyncSandbox]):
    """A list of forks. As a block, it kills them sooner than their parent's would."""

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await _release(self)


def _twin_of(controller: Controller | None) -> AsyncController:
    if controller is not None and not isinstance(controller, Controller):
        raise TypeError("a Sandbox needs a Controller: an AsyncController goes with AsyncSandbox")
    return controller._twin if controller else BlockingTwin._unpooled()


class Sandbox(Facade[AsyncSandbox]):
    """Forks a snapshot into a running machine. Leaving its `with` kills it, its forks and theirs."""

    def __init__(
        self, tag: str = "python", *, controller: Controller | None = None, **options: Unpack[CreateOptions]
    ) -> None:
        self._twin = complete(AsyncSandbox.create(tag, controller=_twin_of(controller), **options))

    @classmethod
    def create(
        cls, tag: str = "python", *, controller: Controller | None = None, **options: Unpack[CreateOptions]
    ) -> Self:
        """Is the same as Sandbox(tag)."""
        return cls(tag, controller=controller, **options)

    @classmethod
    def connect(cls, sandbox_id: str, *, controller: Controller | None = None) -> Self:
        """Returns a handle on a sandbox that exists. It is kept: a block kills only the forks made through it."""
        return cls._of(complete(AsyncSandbox.connect(sandbox_id, controller=_twin_of(controller))))

    @property
    def id(self) -> str:
        return self._twin.id

    @property
    def controller(self) -> Controller:
        return Controller._of(self._twin.controller)

    @property
    def commands(self) -> Commands:
        return Commands._of(self._twin.commands)

    @property
    def files(self) -> Files:
        return Files._of(self._twin.files)

    def __repr__(self) -> str:
        return f"<Sandbox {self.id}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        complete(_release([self._twin]))

    def keep(self) -> Self:
        """Lets it outlive every block, until it is killed or times out."""
        self._twin.keep()
        return self

    def fork(self, n: int = 1, **options: Unpack[CreateOptions]) -> Forks:
        """Makes n copies of it as it is now: memory, processes and disk."""
        return Forks(map(Sandbox._of, complete(self._twin.fork(n, **options))))

    def best_of(
        self, variants: Iterable[V], attempt: Callable[[Sandbox, V], float | None], **options: Unpack[CreateOptions]
    ) -> Best[Sandbox, V] | None:
        """Is AsyncSandbox.best_of, with each attempt on a thread of its own."""

        async def blocking_attempt(child: AsyncSandbox, variant: V) -> float | None:
            return attempt(Sandbox._of(child), variant)

        best = complete(self._twin.best_of(variants, blocking_attempt, **options))
        return Best(Sandbox._of(best.sandbox), best.variant, best.score) if best else None

    kill = blocking(AsyncSandbox.kill)
    info = blocking(AsyncSandbox.info)
    ping = blocking(AsyncSandbox.ping)
    logs = blocking(AsyncSandbox.logs)
    set_timeout = blocking(AsyncSandbox.set_timeout)
    suspend = blocking(AsyncSandbox.suspend)
    resume = blocking(AsyncSandbox.resume)
    eval = blocking(AsyncSandbox.eval)
    interrupt = blocking(AsyncSandbox.interrupt)
    branch = blocking(AsyncSandbox.branch)
    rollback = blocking(AsyncSandbox.rollback)
    changes = blocking(AsyncSandbox.changes)
    apply_changes = blocking(AsyncSandbox.apply_changes)
    patch = blocking(AsyncSandbox.patch)
    forward = blocking(AsyncSandbox.forward)
    close_forward = blocking(AsyncSandbox.close_forward)
    proxy = blocking(AsyncSandbox.proxy)


class Forks(list[Sandbox]):
    """A list of forks. As a block, it kills them sooner than their parent's would."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        complete(_release([sandbox._twin for sandbox in self]))
