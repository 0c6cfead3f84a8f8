"""Files in a sandbox."""

import builtins
import tempfile
from pathlib import Path
from typing import IO, Any, cast

from . import _trees
from ._blocking import Facade, blocking
from ._errors import NotFoundError
from ._http import Session, StrPath, content_of
from ._types import FileInfo


def _octal(mode: int | None) -> str | None:
    return None if mode is None else f"{mode:o}"


class AsyncFiles:
    """A relative path in the sandbox starts from the image's working folder."""

    def __init__(self, session: Session, sandbox_path: str) -> None:
        self._session, self._sandbox_path, self._path = session, sandbox_path, sandbox_path + "/files"

    async def _describe(self, method: str, rest: str, body: Any = None, **query: Any) -> FileInfo:
        return cast(FileInfo, await self._session.call(method, self._path + rest, body, **query))

    async def read(self, path: str, encoding: str = "utf-8") -> str:
        return (await self.read_bytes(path)).decode(encoding)

    async def read_bytes(self, path: str) -> bytes:
        return await self._session.read("GET", self._path, path=path)

    async def write(
        self, path: str, data: str | bytes | IO[bytes], *, mode: int | None = None, user: str | None = None
    ) -> FileInfo:
        """Replaces a file, and makes the folders above it. If the upload breaks off, the old file stays."""
        return await self._describe("PUT", "", content_of(data), path=path, mode=_octal(mode), user=user)

    async def stat(self, path: str, *, follow: bool = True) -> FileInfo:
        return await self._describe("GET", "/stat", path=path, follow=follow)

    async def exists(self, path: str) -> bool:
        try:
            await self.stat(path)
        except NotFoundError:
            await self._session.call("GET", self._sandbox_path)  # raises if it is the sandbox that has gone
            return False
        return True

    async def list(self, path: str) -> builtins.list[FileInfo]:
        return list(await self._session.call("GET", self._path + "/list", path=path))

    async def mkdir(self, path: str, *, mode: int | None = None, user: str | None = None) -> FileInfo:
        """Makes a folder and those above it."""
        return await self._describe("POST", "/mkdir", path=path, mode=_octal(mode), user=user)

    async def move(self, source: str, to: str) -> FileInfo:
        return await self._describe("POST", "/move", {"from": source, "to": to})

    async def remove(self, path: str, *, recursive: bool = False) -> None:
        await self._session.call("DELETE", self._path, path=path, recursive=recursive)

    async def upload(self, local: StrPath, path: str, *, user: str | None = None) -> None:
        """Makes path a copy of a local file or folder. Other files that are in the folder already stay.

        The files of a directory become the starting point from which apply_changes and patch find changes.
        """
        source = Path(local)
        if not source.is_dir():
            with await self._session.io.offload(lambda: source.open("rb")) as file:
                await self.write(path, file, mode=source.stat().st_mode & 0o777, user=user)
            return
        with tempfile.TemporaryFile() as tar:
            await self._session.io.offload(lambda: _trees.pack(source, tar))
            base = self._sandbox_path + "/changes/base"
            await self._session.call("PUT", base, tar, path=path, local=_trees.name_for_daemon(source), user=user)

    async def download(self, path: str, local: StrPath, *, outside_links: bool = False) -> None:
        """Is upload, the other way. A file replaces a link at local.

        Unless outside_links is set, links that lead out of a folder are left out, and then named in an error.
        """
        info = await self.stat(path)
        if info["type"] != "dir":
            with _trees.receiving(Path(local), info["mode"]) as file:
                await self._session.save(file, self._path, path=path)
            return
        with tempfile.TemporaryFile() as tar:
            await self._session.save(tar, self._path + "/tar", path=path)
            await self._session.io.offload(lambda: _trees.unpack(tar, Path(local), outside_links=outside_links))


class Files(Facade[AsyncFiles]):
    """AsyncFiles, with calls that block."""

    read = blocking(AsyncFiles.read)
    read_bytes = blocking(AsyncFiles.read_bytes)
    write = blocking(AsyncFiles.write)
    stat = blocking(AsyncFiles.stat)
    exists = blocking(AsyncFiles.exists)
    list = blocking(AsyncFiles.list)
    mkdir = blocking(AsyncFiles.mkdir)
    move = blocking(AsyncFiles.move)
    remove = blocking(AsyncFiles.remove)
    upload = blocking(AsyncFiles.upload)
    download = blocking(AsyncFiles.download)
