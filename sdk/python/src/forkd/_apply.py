"""Makes a sandbox's changes in a local directory, by a three-way comparison.

The daemon sends a bundle: a tar of new content that ends with a manifest. For each changed path, the manifest gives
the sandbox's state and the local states that hold no local change. The Go and TypeScript SDKs have the same rules.
"""

from __future__ import annotations

import base64
import errno
import hashlib
import json
import os
import shutil
import stat
import tarfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from . import _trees
from ._errors import ApplyConflictError, ForkdError

MANIFEST = "manifest.json"
# The usual umasks differ in these bits, so they show no local change.
UMASK_BITS = 0o022
# The kernel refuses a link with a longer target.
MAX_TARGET = 4096


@dataclass(frozen=True)
class Version:
    """What a path holds. The state is absent, dir, special, or file, exec or link with a digest."""

    state: str
    mode: int = 0

    @property
    def kind(self) -> str:
        return self.state.partition(":")[0]


ABSENT = Version("absent")


@dataclass
class Step:
    """Takes one local path from one version to another."""

    path: Path
    old: Version
    new: Version
    member: str | None = None
    """The member of the bundle that holds the content, if the content changes."""
    staged: Path | None = None


def is_missing_or_empty(directory: Path) -> bool:
    try:
        return not os.listdir(directory)
    except FileNotFoundError:
        return True


def apply(
    source: IO[bytes], directory: Path, *, force: bool, outside_links: bool
) -> tuple[dict[str, Any], list[str]]:
    """Applies a bundle. Returns its manifest, and the links that were left out because they lead out."""
    source.seek(0)
    try:
        with tarfile.open(fileobj=source, mode="r:") as bundle:
            members = {member.name: member for member in bundle}

            def content(name: str) -> IO[bytes]:
                file = bundle.extractfile(members[name]) if name in members else None
                if file is None:
                    raise ForkdError(f"the sandbox sent a bundle of changes that lacks {name!r}")
                return file

            manifest: dict[str, Any] = json.load(content(MANIFEST))
            directory.mkdir(parents=True, exist_ok=True)
            plan = Plan(directory.resolve(), manifest["entries"])
            if plan.conflicts and not force:
                raise ApplyConflictError(str(directory), sorted(map(plan.name_of, plan.conflicts)))
            return manifest, _carry_out(plan, content, outside_links)
    except tarfile.TarError as error:
        raise ForkdError(f"the sandbox sent a bad tar: {error}") from error


class Plan:
    """The result of the comparison. Making it changes nothing."""

    def __init__(self, root: Path, entries: list[dict[str, Any]]) -> None:
        self.root = root
        self.steps: dict[Path, Step] = {}  # includes those that override a conflict
        self.conflicts: set[Path] = set()
        for entry in entries:
            self._add(entry)
        for step in list(self.steps.values()):
            if step.new != ABSENT:
                self._check_surroundings(step)

    def name_of(self, path: Path) -> str:
        return path.relative_to(self.root).as_posix()

    def _add(self, entry: dict[str, Any]) -> None:
        path = _trees.below(self.root, os.fsdecode(base64.b64decode(entry["path"])))
        local, new = self._observe(path), Version(entry["state"], entry["mode"] & 0o777)
        if _changed_locally(entry, new, local):
            if entry.get("synced"):
                return
            self.conflicts.add(path)
        if local.kind == new.kind and not entry.get("old_modes"):
            new = Version(new.state, local.mode)  # only the user may have changed the mode
        if local != new:
            self.steps[path] = Step(path, local, new, entry.get("member") if local.state != new.state else None)

    def _check_surroundings(self, step: Step) -> None:
        """Finds the local files that are in a step's way although the sandbox has not changed them."""
        _, blocker = self.descend(step.path)
        if blocker and blocker not in self.steps and (local := self._observe(blocker)) != ABSENT:
            self.conflicts.add(blocker)
            self.steps[blocker] = Step(blocker, local, ABSENT)
        if step.old.kind == "dir" and step.new.kind != "dir" and self._keeps_content(step.path):
            self.conflicts.add(step.path)

    def _keeps_content(self, directory: Path) -> bool:
        """Tells whether a directory has anything that no step deletes."""
        for path in directory.iterdir():
            step = self.steps.get(path)
            if step is None or step.new != ABSENT or (step.old.kind == "dir" and self._keeps_content(path)):
                return True
        return False

    def descend(self, path: Path) -> tuple[Path, Path | None]:
        """Walks toward path without following a link.

        Returns the last directory that it reached, and the first parent that is missing or is not a directory.
        """
        reached = self.root
        for part in path.relative_to(self.root).parts[:-1]:
            if (reached / part).is_symlink() or not (reached / part).is_dir():
                return reached, reached / part
            reached /= part
        return reached, None

    def _observe(self, path: Path) -> Version:
        """Returns the local version. What lies behind a link is absent."""
        if self.descend(path)[1]:
            return ABSENT
        try:
            mode = path.lstat().st_mode
        except FileNotFoundError:
            return ABSENT
        if stat.S_ISDIR(mode):
            return Version("dir", mode & 0o777)
        if stat.S_ISLNK(mode):
            return Version("link:" + hashlib.sha256(os.readlink(os.fsencode(path))).hexdigest())
        if not stat.S_ISREG(mode):
            return Version("special")
        digest = hashlib.sha256()
        with path.open("rb") as file:
            while block := file.read(1 << 20):
                digest.update(block)
        return Version(("exec:" if mode & stat.S_IXUSR else "file:") + digest.hexdigest(), mode & 0o777)


def _changed_locally(entry: dict[str, Any], new: Version, local: Version) -> bool:
    """Tells whether the entry would overwrite a local change."""
    if local.state != new.state and local.state not in entry.get("replaces", []):
        return True
    if local.kind != new.kind or not entry.get("old_modes"):
        return False
    return all((mode ^ local.mode) & ~UMASK_BITS for mode in [new.mode, *entry["old_modes"]])


def _carry_out(plan: Plan, content: Callable[[str], IO[bytes]], outside_links: bool) -> list[str]:
    """Changes nothing until all new content is written under temporary names."""
    steps = sorted(plan.steps.values(), key=lambda step: step.path.parts)
    refused = []
    try:
        for step in steps:
            if step.member:
                _stage(plan, step, content(step.member))
        for step in reversed(steps):
            _remove(step, overriding=step.path in plan.conflicts)
        for step in steps:
            if not _create(plan, step, outside_links):
                refused.append(plan.name_of(step.path))
        for step in reversed(steps):  # last, because a directory may become read-only
            if step.new != ABSENT and not step.member:
                step.path.chmod(step.new.mode)
    finally:
        for step in steps:
            if step.staged:
                step.staged.unlink(missing_ok=True)
    return refused


def _stage(plan: Plan, step: Step, content: IO[bytes]) -> None:
    """Writes as near to the file's place as it can, so that a rename works even across a mount point."""
    step.staged = _trees.draft_in(plan.descend(step.path)[0])
    if step.new.kind == "link":
        step.staged.symlink_to(os.fsdecode(content.read(MAX_TARGET)))
        return
    with step.staged.open("xb") as file:
        step.staged.chmod(step.new.mode)
        shutil.copyfileobj(content, file)


def _remove(step: Step, *, overriding: bool) -> None:
    """Removes what a rename won't replace."""
    if step.old.kind != "dir":
        if step.old != ABSENT and step.new.kind in ("absent", "dir"):
            step.path.unlink()
    elif step.new == ABSENT:
        try:
            step.path.rmdir()
        except OSError as error:
            if error.errno != errno.ENOTEMPTY:  # it holds files that the sandbox never had
                raise
    elif step.new.kind != "dir":
        (shutil.rmtree if overriding else os.rmdir)(step.path)


def _create(plan: Plan, step: Step, outside_links: bool) -> bool:
    """Returns False if it leaves out a link."""
    if not step.staged and (step.new.kind != "dir" or step.old.kind == "dir"):
        return True
    while missing := plan.descend(step.path)[1]:
        missing.mkdir()  # fails at a file or a link
    if not step.staged:
        step.path.mkdir(0o700)
        return True
    if step.new.kind == "link" and not outside_links and _trees.leads_out(plan.root, step.path, os.readlink(step.staged)):
        return False
    step.staged.replace(step.path)
    step.staged = None
    return True
