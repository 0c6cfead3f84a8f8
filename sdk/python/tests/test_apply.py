"""The rules of apply_changes. The Go and TypeScript tests run the same table of cases."""

import json
import os
import pickle
import stat
import subprocess
from pathlib import Path
from typing import Any

import pytest

import forkd

CASES = json.loads((Path(__file__).parents[2] / "typescript/test/apply-cases.json").read_text())["cases"]


def script(cases: list[dict[str, Any]], *fields: str) -> str:
    """Runs the given scripts of each case, in a directory that is named for the case."""
    lines = ["set -e", "umask 022"]
    for case in cases:
        lines += [f"(mkdir -p {case['name']}; cd {case['name']}", *(case[field] for field in fields), ")"]
    return "\n".join(lines)


def run(directory: Path, text: str) -> Path:
    directory.mkdir(exist_ok=True)
    subprocess.run(["sh", "-ec", text], cwd=directory, check=True)
    return directory


def describe(root: Path) -> dict[str, tuple[str, str]]:
    def content(path: Path) -> str:
        if path.is_symlink():
            return os.readlink(path)
        return path.read_text() if path.is_file() else ""

    return {str(p.relative_to(root)): (stat.filemode(p.lstat().st_mode), content(p)) for p in root.rglob("*")}


@pytest.mark.parametrize("conflicting", [False, True])
def test_the_rules(tmp_path: Path, conflicting: bool) -> None:
    cases = [case for case in CASES if bool(case["conflicts"]) == conflicting]
    repo = run(tmp_path / "repo", script(cases, "start"))
    with forkd.Sandbox() as sandbox:
        sandbox.files.upload(repo, "/repo")
        sandbox.commands.run(script(cases, "guest"), cwd="/repo").check()
        before = describe(run(repo, script(cases, "local")))
        if conflicting:
            with pytest.raises(forkd.ApplyConflictError, match="both-edit/f.*force=True") as raised:
                sandbox.apply_changes("/repo", repo)
            conflicts = sorted(f"{case['name']}/{name}" for case in cases for name in case["conflicts"])
            assert raised.value.paths == pickle.loads(pickle.dumps(raised.value)).paths == conflicts
            assert describe(repo) == before
        sandbox.apply_changes("/repo", repo, force=conflicting)
    assert describe(repo) == describe(run(tmp_path / "expected", script(cases, "start", "result")))


def test_a_patch_and_a_second_apply(tmp_path: Path) -> None:
    repo = run(tmp_path / "repo", "echo 0 >f; echo 0 >g")
    with forkd.Sandbox() as sandbox:
        sandbox.files.upload(repo, "/repo")
        sandbox.commands.run("echo 1 | tee f g", cwd="/repo").check()
        assert b"+++ b/f\n@@ -1,1 +1,1 @@\n-0\n+1\n" in sandbox.patch("/repo")
        sandbox.apply_changes("/repo", repo)
        sandbox.files.write("/repo/f", "2\n")
        (repo / "g").write_text("mine")
        sandbox.apply_changes("/repo", repo)
    assert [(repo / name).read_text() for name in "fg"] == ["2\n", "mine"]


def test_a_refused_link_a_cleanup_and_a_path_with_dots(tmp_path: Path) -> None:
    start = "mkdir -p a/b dir; echo 0 >dir/f; echo 0 >f; ln -s ../.. a/b/l; ln -s a/b d"
    repo = run(tmp_path / "repo", start)
    with forkd.Sandbox() as sandbox:
        sandbox.files.upload(repo, "/repo")
        work = "rm -r dir d; ln -s /etc dir; mkdir d; ln -s ../.. d/l; echo 1 >junk"
        sandbox.commands.run(work, cwd="/repo").check()
        with pytest.raises(forkd.ForkdError, match=r"\['d/l', 'dir'\]"):
            sandbox.apply_changes("/repo", repo)
        assert (repo / "dir/f").read_text() == "0\n"

        (repo / "junk").unlink()
        sandbox.apply_changes("/repo", repo, outside_links=True)
        assert os.readlink(repo / "dir") == "/etc"
        assert not (repo / "junk").exists()
        sandbox.apply_changes("/repo", repo, force=True)
        assert (repo / "junk").exists()

        sandbox.files.write("/repo/f", "theirs")
        (repo / "f").write_text("mine")
        with pytest.raises(forkd.ApplyConflictError):
            sandbox.apply_changes("/repo", tmp_path / "missing/../repo")
        assert (repo / "f").read_text() == "mine"
