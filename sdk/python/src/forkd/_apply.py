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
# The write permission of the group and of others.
SHARED_WRITE = 0o022
# The kernel refuses a link with a longer target.
MAX_TARGET = 4096

Contents = Callable[[str], IO[bytes]]
FileID = tuple[int, int, str]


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


def apply(source: IO[bytes], directory: Path, *, force: bool, outside_links: bool) -> tuple[dict[str, Any], list[str]]:
    """Applies a bundle in a directory whose path is resolved.

    Returns the manifest without the entries that were left out, and the links that were refused because they lead out.
    """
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
            plan = Plan(directory, force)
            plan.add_entries(manifest["entries"])
            refused = set() if outside_links else plan.refuse_links(content)
            plan.check_surroundings()
            if plan.conflicts and not force:
                raise ApplyConflictError(str(directory), sorted(map(plan.name_of, plan.conflicts)))
            _carry_out(plan, content)
            manifest["entries"] = [e for e in manifest["entries"] if not _at_or_below(refused, plan.path_of(e))]
            return manifest, sorted(map(plan.name_of, refused))
    except tarfile.TarError as error:
        raise ForkdError(f"the sandbox sent a bad tar: {error}") from error


class Plan:
    """The result of the comparison. Making it changes nothing."""

    def __init__(self, root: Path, force: bool) -> None:
        self.root = root
        self.force = force
        self.steps: dict[Path, Step] = {}  # includes those that override a conflict
        self.conflicts: set[Path] = set()
        self._deleted: set[FileID] = set()  # the local files that steps delete

    def name_of(self, path: Path) -> str:
        return path.relative_to(self.root).as_posix()

    def path_of(self, entry: dict[str, Any]) -> Path:
        return _trees.below(self.root, os.fsdecode(base64.b64decode(entry["path"])))

    def add_entries(self, entries: list[dict[str, Any]]) -> None:
        # Deletions come first, because _add looks for them.
        for entry in sorted(entries, key=lambda entry: entry["state"] != "absent"):
            self._add(entry)

    def _add(self, entry: dict[str, Any]) -> None:
        path = self.path_of(entry)
        local, new = self.observe(path), Version(entry["state"], entry["mode"] & 0o777)
        if local.kind == new.kind and not entry.get("old_modes"):
            new = Version(new.state, local.mode)  # only the user may have changed the mode
        elif local != ABSENT:
            new = Version(new.state, new.mode & (local.mode | ~SHARED_WRITE))  # never let more users write
        if ABSENT not in (local, new) and _identify(path) in self._deleted:
            local = ABSENT  # the disk ignores case, and the file's old name is to be deleted
        elif entry.get("applied") and not self.force:
            return
        elif _changed_locally(entry, new, local):
            if entry.get("synced"):
                return
            self.conflicts.add(path)
        if local != new:
            self.steps[path] = Step(path, local, new, entry.get("member") if local.state != new.state else None)
            if new == ABSENT:
                self._deleted.add(_identify(path))

    def refuse_links(self, content: Contents) -> set[Path]:
        """Drops and returns the links that lead out. Also drops the steps that would empty a directory for one."""
        refused = {
            path
            for path, step in self.steps.items()
            if step.new.kind == "link" and step.member and self._leads_out(path, _target(content(step.member)))
        }
        self.steps = {path: step for path, step in self.steps.items() if not _at_or_below(refused, path)}
        self.conflicts = {path for path in self.conflicts if not _at_or_below(refused, path)}
        return refused

    def _leads_out(self, path: Path, target: str) -> bool:
        """Judges a link whose parent directories may not exist yet."""
        unused = _trees.draft_in(self.root)
        if _trees.leads_out(unused, unused / self.name_of(path), target):  # an empty tree tests only the text
            return True
        destination = Path(os.path.normpath(path.parent / target))
        step = self.steps.get(self.descend(destination)[1] or destination)
        if step and step.new.kind != "link":
            return False  # any local link on the way is about to go
        return _trees.leads_out(self.root, unused, self.name_of(destination))

    def check_surroundings(self) -> None:
        for step in list(self.steps.values()):
            if step.new != ABSENT:
                self._check_step(step)

    def _check_step(self, step: Step) -> None:
        """Finds the local files that are in a step's way although the sandbox has not changed them."""
        _, blocker = self.descend(step.path)
        if blocker and blocker not in self.steps and (local := self.observe(blocker)) != ABSENT:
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

    def observe(self, path: Path) -> Version:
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


def _identify(path: Path) -> FileID:
    """Gives the same for all spellings of one name on a disk that ignores case."""
    info = path.lstat()
    hard_linked = info.st_nlink > 1 and not stat.S_ISDIR(info.st_mode)
    return info.st_dev, info.st_ino, str(path).lower() if hard_linked else ""


def _at_or_below(paths: set[Path], path: Path) -> bool:
    return path in paths or not paths.isdisjoint(path.parents)


def _target(content: IO[bytes]) -> str:
    return os.fsdecode(content.read(MAX_TARGET))


def _changed_locally(entry: dict[str, Any], new: Version, local: Version) -> bool:
    """Tells whether the entry would overwrite a local change."""
    if local.state != new.state and local.state not in entry.get("replaces", []):
        return True
    if local.kind != new.kind or not entry.get("old_modes"):
        return False
    # The usual umasks differ in these bits, so they show no local change.
    return all((mode ^ local.mode) & ~SHARED_WRITE for mode in [new.mode, *entry["old_modes"]])


def _carry_out(plan: Plan, content: Contents) -> None:
    """Changes no file until all new content is written under temporary names."""
    steps = sorted(plan.steps.values(), key=lambda step: step.path.parts)
    read_only: dict[Path, int] = {}  # the modes of the directories that are writable only for now
    try:
        for step in steps:
            directory = plan.descend(step.path)[0]
            mode = stat.S_IMODE(directory.stat().st_mode)
            if not mode & stat.S_IWUSR:
                directory.chmod(mode | stat.S_IWUSR)
                read_only[directory] = mode
            if step.member:
                _stage(plan, step, content(step.member))
        for step in reversed(steps):
            _remove(step, overriding=step.path in plan.conflicts)
        for step in steps:
            _create(plan, step)
    finally:
        for step in steps:
            if step.staged:
                step.staged.unlink(missing_ok=True)
        for directory, mode in read_only.items():
            if plan.observe(directory).kind == "dir":  # a step may have removed it
                directory.chmod(mode)
    for step in reversed(steps):  # last, because a directory may become read-only
        if step.new != ABSENT and not step.member:
            step.path.chmod(step.new.mode)


def _stage(plan: Plan, step: Step, content: IO[bytes]) -> None:
    """Writes as near to the file's place as it can, so that a rename works even across a mount point."""
    step.staged = _trees.draft_in(plan.descend(step.path)[0])
    if step.new.kind == "link":
        step.staged.symlink_to(_target(content))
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


def _create(plan: Plan, step: Step) -> None:
    if not step.staged and (step.new.kind != "dir" or step.old.kind == "dir"):
        return
    while missing := plan.descend(step.path)[1]:
        missing.mkdir()  # fails at a file or a link
    if step.staged:
        step.staged.replace(step.path)
        step.staged = None
    elif plan.observe(step.path).kind != "dir":  # it exists already if only the case of its name has changed
        step.path.mkdir(step.new.mode | 0o700)
