// The rules of applyChanges. The Go and Python tests run the same table of cases.
import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { mkdirSync, readFileSync } from "node:fs";
import { after, before, test } from "node:test";
import { Sandbox } from "forkd";
import { scratch } from "./helpers.mjs";

const { cases: table } = JSON.parse(readFileSync(new URL("apply-cases.json", import.meta.url)));

// Runs the given scripts of each case, in a directory that is named for the case.
function script(cases, ...fields) {
  const lines = cases.flatMap((c) => [`(mkdir -p ${c.name}; cd ${c.name}`, ...fields.map((field) => c[field]), ")"]);
  return ["set -e", "umask 022", ...lines].join("\n");
}

function run(cwd, text) {
  mkdirSync(cwd, { recursive: true });
  return execFileSync("sh", ["-ec", text], { cwd, encoding: "latin1" });
}

const describe = (directory) => run(directory, "{ find . -mindepth 1 -printf '%p %M %l\\n'; find . -type f -exec sha256sum {} +; } | LC_ALL=C sort");

let sandbox;
before(async () => {
  sandbox = await Sandbox.create();
});
after(() => sandbox.kill());

for (const conflicting of [false, true]) {
  test(`the cases ${conflicting ? "with" : "without"} conflicts`, async (t) => {
    const cases = table.filter((c) => c.conflicts.length > 0 === conflicting);
    const root = await scratch(t);
    const [repo, guest] = [`${root}/repo`, `/repo-${conflicting}`];
    run(repo, script(cases, "start"));
    await sandbox.files.upload(repo, guest);
    (await sandbox.commands.run(script(cases, "guest"), { cwd: guest })).check();
    run(repo, script(cases, "local"));
    if (conflicting) {
      const unchanged = describe(repo);
      const paths = cases.flatMap((c) => c.conflicts.map((name) => `${c.name}/${name}`)).sort();
      await assert.rejects(sandbox.applyChanges(guest, repo), { name: "ApplyConflictError", code: "conflict", paths });
      assert.equal(describe(repo), unchanged);
    }
    await sandbox.applyChanges(guest, repo, { force: conflicting });
    run(`${root}/expected`, script(cases, "start", "result"));
    assert.equal(describe(repo), describe(`${root}/expected`));
    run(root, "chmod -R u+w ."); // only root can empty a read-only directory
  });
}

test("a patch, and a second apply", async (t) => {
  const repo = await scratch(t);
  run(repo, "echo 0 >f; echo 0 >g");
  await sandbox.files.upload(repo, "/twice");
  (await sandbox.commands.run("echo 1 | tee f g", { cwd: "/twice" })).check();
  assert.match(Buffer.from(await sandbox.patch("/twice")).toString(), /b\/f\n@@ -1,1 \+1,1 @@\n-0\n\+1\n/);
  await sandbox.applyChanges("/twice", repo);
  await sandbox.files.write("/twice/f", "2\n");
  run(repo, "echo mine >g");
  await sandbox.applyChanges("/twice", repo);
  assert.equal(run(repo, "cat f g"), "2\nmine\n");
});

test("a refused link, a cleanup, and a path with dots", async (t) => {
  const root = await scratch(t);
  const repo = `${root}/repo`;
  run(repo, "mkdir -p a/b dir; echo 0 >dir/f; echo 0 >f; ln -s ../.. a/b/l; ln -s a/b d");
  await sandbox.files.upload(repo, "/again");
  (await sandbox.commands.run("rm -r dir d; ln -s /etc dir; mkdir d; ln -s ../.. d/l; echo 1 >junk", { cwd: "/again" })).check();
  await assert.rejects(sandbox.applyChanges("/again", repo), /d\/l.*dir/);
  assert.equal(run(repo, "cat dir/f; rm junk"), "0\n");

  await sandbox.applyChanges("/again", repo, { outsideLinks: true });
  assert.equal(run(repo, "readlink dir; ls"), "/etc\na\nd\ndir\nf\n");
  await sandbox.applyChanges("/again", repo, { force: true });
  assert.equal(run(repo, "cat junk; echo mine >f"), "1\n");

  await sandbox.files.write("/again/f", "theirs");
  await assert.rejects(sandbox.applyChanges("/again", `${root}/missing/../repo`), { name: "ApplyConflictError", paths: ["f"] });
  assert.equal(run(repo, "cat f"), "mine\n");
});

test("a download keeps names that are not UTF-8", async (t) => {
  const root = await scratch(t);
  run(`${root}/in`, String.raw`n=$(printf 'caf\351'); mkdir "$n"; echo 1 >"$n/é"; ln -s "$n" "l$n"`);
  await sandbox.files.upload(`${root}/in`, "/odd");
  await sandbox.files.download("/odd", `${root}/é`);
  assert.equal(describe(`${root}/é`), describe(`${root}/in`));
});
