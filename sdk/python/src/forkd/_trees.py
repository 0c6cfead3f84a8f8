"""Local files and folders. Names that come from a guest are hostile: none reaches outside the folder given."""

import os
import secrets
import shutil
import tarfile
from collections.abc import Generator
from contextlib import contextmanager
from pathlib import Path, PurePath, PurePosixPath
from typing import IO

from ._errors import ForkdError


def pack(folder: Path, out: IO[bytes]) -> None:
    with tarfile.open(fileobj=out, mode="w") as tar:
        for entry in sorted(folder.iterdir()):
            tar.add(entry, entry.name)
    out.seek(0)


def draft_in(directory: Path) -> Path:
    """Returns an unused name to write under before a rename."""
    return directory / (".forkd-" + secrets.token_hex(6))


@contextmanager
def replacing(path: Path) -> Generator[Path, None, None]:
    """Gives a name to write under, which replaces path unless the block fails."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = draft_in(path.parent)
    try:
        yield draft
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def receiving(path: Path, mode: int) -> Generator[IO[bytes], None, None]:
    """Replaces a file or a link, and keeps a file's mode. A device, a pipe or the likes of /dev/stdout is written to."""
    if path.is_symlink():
        stream = str(path.parent) in ("/dev", "/dev/fd", "/proc/self/fd")
    else:
        stream = path.exists() and not path.is_file()
    if stream:
        with path.open("wb") as file:
            yield file
    else:
        if path.is_file() and not path.is_symlink():
            mode = path.stat().st_mode
        with replacing(path) as draft, draft.open("xb") as file:
            draft.chmod(mode & 0o777)
            yield file


def leads_out(root: Path, path: Path, target: str) -> bool:
    """Judges a link that is to be made at path. There must be no link between root and path."""
    if path.is_symlink() and os.readlink(path) == target:
        return False
    parts = PurePath(target).parts
    ups = parts.count("..")
    # After a name, which may yet become a link, ".." could lead anywhere.
    if PurePath(target).anchor or ".." in parts[ups:] or ups > len(path.parent.relative_to(root).parts):
        return True
    return not Path(os.path.realpath(path.parent / target)).is_relative_to(root)


def below(root: Path, name: str) -> Path:
    """Joins a name from a guest to root."""
    relative = PurePosixPath(name)
    if relative.is_absolute() or not relative.parts or ".." in relative.parts:
        raise ForkdError(f"the sandbox sent the name {name!r}, which is not within {root}")
    return root / relative


def _inside(root: Path, name: str) -> Path:
    """Returns a path with no link between root and its last part, which callers never write through."""
    path = below(root, name)
    if any((root / folder).is_symlink() for folder in PurePosixPath(name).parents[:-1]):
        raise ForkdError(f"the sandbox sent the name {name!r}, which leads through a link in {root}")
    return path


def unpack(source: IO[bytes], folder: Path, *, outside_links: bool) -> None:
    """Extracts a tar. Each file appears whole or not at all."""
    folder.mkdir(parents=True, exist_ok=True)
    root = folder.resolve()
    refused = []
    source.seek(0)
    try:
        with tarfile.open(fileobj=source, mode="r:") as tar:
            members = [member for member in tar if PurePosixPath(member.name).parts]
            for member in members:
                path = _inside(root, member.name)
                if member.issym() and not outside_links and leads_out(root, path, member.linkname):
                    refused.append(member.name)
                else:
                    _extract(tar, member, path)
    except tarfile.TarError as error:
        raise ForkdError(f"the sandbox sent a bad tar: {error}") from error
    report_refused(root, refused)


def report_refused(root: Path, links: list[str]) -> None:
    """Raises an error if any links were left out."""
    if links:
        hint = "if you trust the sandbox, pass outside_links=True"
        raise ForkdError(f"left out the links that lead out of {root}: {links} ({hint})")


def name_for_daemon(directory: Path) -> str:
    """Returns the text by which the daemon knows a local directory again."""
    return os.fsencode(directory.resolve()).decode(errors="replace")


def _extract(tar: tarfile.TarFile, member: tarfile.TarInfo, path: Path) -> None:
    if member.isdir():
        path.mkdir(member.mode & 0o777 | 0o700, parents=True, exist_ok=True)
    elif member.issym():
        with replacing(path) as draft:
            draft.symlink_to(member.linkname)
    elif member.isreg() and not member.issparse() and (content := tar.extractfile(member)):
        with replacing(path) as draft, draft.open("xb") as out:
            draft.chmod(member.mode & 0o777)
            shutil.copyfileobj(content, out)
