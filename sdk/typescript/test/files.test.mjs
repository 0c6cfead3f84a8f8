import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { randomBytes } from "node:crypto";
import { mkdir, open, readdir, readFile, readlink, stat, symlink, writeFile } from "node:fs/promises";
import { after, before, describe, test } from "node:test";
import { ConflictError, NotFoundError, Sandbox } from "forkd";
import { mock, scratch } from "./helpers.mjs";

describe("in one sandbox", () => {
  let sandbox, files;
  before(async () => {
    sandbox = await Sandbox.create();
    files = sandbox.files;
  });
  after(() => sandbox.kill());

  test("files of any name and content", async () => {
    const [path, bytes] = ["/work/a b+c&d?é#%", randomBytes(300_000)];
    const { size, mode, uid } = await files.write(path, bytes, { mode: 0o640, user: "nobody" });
    assert.deepEqual([size, mode, uid], [300_000, 0o640, 65534]);
    await files.write("/work/copy", files.readStream(path));
    assert.ok(bytes.equals(await files.readBytes("/work/copy")));
    await files.write("/work/copy", "\ufeffé");
    await files.mkdir("/work/dir");
    await files.move("/work/copy", "/work/dir/text");
    assert.equal(await files.read("/work/dir/text"), "\ufeffé");
    assert.deepEqual(
      (await files.list("/work")).map((file) => file.path),
      [path, "/work/dir"],
    );
    await files.remove("/work", { recursive: true });
    assert.deepEqual([await files.exists("/work"), await files.exists("/")], [false, true]);
    await assert.rejects(files.read(path), NotFoundError);
  });

  test("a write that fails leaves the old file", async () => {
    await files.write("/tmp/old", "old");
    const reason = new Error("mine");
    async function* broken() {
      yield randomBytes(200_000);
      throw reason;
    }
    await assert.rejects(files.write("/tmp/old", broken()), (error) => error === reason);
    await assert.rejects(files.write("/tmp/old", undefined), TypeError);
    await assert.rejects(files.write("/tmp/old", { not: "content" }), TypeError);
    await assert.rejects(files.write("/tmp/old/below", randomBytes(20 << 20)), ConflictError);
    assert.equal(await files.read("/tmp/old"), "old");
  });

  test("a folder goes in, comes out, and takes a fork's changes", async (t) => {
    const root = await scratch(t);
    const long = `${"é".repeat(70)}/${"n".repeat(90)}\nx`;
    await mkdir(`${root}/in/${"é".repeat(70)}`, { recursive: true });
    await mkdir(`${root}/in/gone/empty`, { recursive: true });
    await writeFile(`${root}/in/${long}`, randomBytes(1_100_000));
    // These names put a record's length on both sides of 100.
    for (let length = 87; length < 94; length++) await writeFile(`${root}/in/${"x".repeat(length)}`, "");
    await writeFile(`${root}/in/run`, "old", { mode: 0o755 });
    await symlink(long, `${root}/in/link`);
    await files.upload(`${root}/in`, "/repo");
    await files.download("/repo", `${root}/out`);
    execFileSync("diff", ["-r", "--no-dereference", `${root}/in`, `${root}/out`]);
    assert.equal((await stat(`${root}/out/run`)).mode & 0o777, 0o755);

    const [fork] = await sandbox.fork();
    t.after(() => fork.kill());
    (await fork.commands.run("echo new > run; rm -r gone link; mkdir link; ln -s ../run link/added", { cwd: "/repo" })).check();
    await writeFile(`${root}/out/gone/mine`, "");
    assert.deepEqual(await fork.applyChanges("/repo/", `${root}/out`), {
      added: ["/repo/link/", "/repo/link/added"],
      modified: ["/repo/run"],
      deleted: ["/repo/gone/", "/repo/gone/empty/", "/repo/link"],
    });
    assert.deepEqual([await readFile(`${root}/out/link/added`, "utf8"), await readdir(`${root}/out/gone`)], ["new\n", ["mine"]]);
  });

  test("one file goes in and comes out, in place of a link", async (t) => {
    const root = await scratch(t);
    await writeFile(`${root}/in`, "text", { mode: 0o700 });
    await files.upload(`${root}/in`, "/tmp/one");
    await files.download("/tmp/one", `${root}/new/out`);
    assert.deepEqual([await readFile(`${root}/new/out`, "utf8"), (await stat(`${root}/new/out`)).mode & 0o777], ["text", 0o700]);
    await symlink("target", `${root}/link`);
    await files.download("/tmp/one", `${root}/link`);
    assert.deepEqual([await readdir(root), await readFile(`${root}/link`, "utf8")], [["in", "link", "new"], "text"]);
    const held = await open(`${root}/held`, "w");
    await files.download("/tmp/one", `/dev/fd/${held.fd}`).finally(() => held.close());
    assert.equal(await readFile(`${root}/held`, "utf8"), "text");
  });

  test("links that lead out are left out unless they are asked for", async (t) => {
    const root = await scratch(t);
    await mkdir(`${root}/real`);
    await symlink("real", `${root}/out`);
    await symlink(root, `${root}/out/mine`);
    const links = `ln -s ${root} absolute; ln -s .. a/top; ln -s later/.. late; ln -s ${root} mine; ln -s .. up; ln -s mine/x via`;
    (await sandbox.commands.run(`mkdir -p /links/a; cd /links; touch z; ${links}`)).check();
    await assert.rejects(files.download("/links", `${root}/out`), /\["absolute","late","up","via"\].*outsideLinks/);
    await assert.rejects(sandbox.applyChanges("/links", `${root}/out`), /outsideLinks/);
    assert.deepEqual([await readdir(`${root}/real`), await readlink(`${root}/real/a/top`)], [["a", "mine", "z"], ".."]);
    await files.download("/links", `${root}/all`, { outsideLinks: true });
    await sandbox.applyChanges("/links", `${root}/out`, { outsideLinks: true });
    assert.deepEqual([await readlink(`${root}/all/absolute`), await readlink(`${root}/out/up`)], [root, ".."]);
  });
});

test("a bad reply writes and deletes nothing outside the folder", async (t) => {
  const root = await scratch(t);
  await mkdir(`${root}/source`);
  await mkdir(`${root}/outside`);
  await writeFile(`${root}/outside/mine`, "mine");
  await writeFile(`${root}/source/file`, "theirs".repeat(200));
  await symlink(`${root}/outside`, `${root}/source/link`);
  const tar = (name) => execFileSync("tar", ["-cP", "-C", `${root}/source`, `--transform=s,^file$,${name},`, "link", "file"]);
  let reply;
  const controller = await mock(t, ({ url }, response) => {
    response.end(/\/(tar|bundle)\?/.test(url) ? reply.tar : JSON.stringify({ id: "id", type: "dir", path: "/repo" }));
  });
  const sandbox = await Sandbox.connect("id", { controller });
  for (const [given, expected] of [
    [{ tar: tar("../outside/mine") }, /leads out/],
    [{ tar: tar(`${root}/outside/mine`) }, /leads out/],
    [{ tar: tar("link/mine") }, /leads out/],
    [{ tar: tar("link/new/file") }, /leads out/],
    [{ tar: tar("file").subarray(0, 1500) }, /ends early/],
    [{ tar: Buffer.alloc(2048, "x") }, /damaged/],
  ]) {
    reply = given;
    await assert.rejects(sandbox.files.download("/repo", `${root}/local`, { outsideLinks: true }), expected);
    assert.deepEqual([await readdir(`${root}/outside`), await readFile(`${root}/outside/mine`, "utf8")], [["mine"], "mine"]);
  }
  assert.deepEqual(await readdir(`${root}/local`), ["link"]);

  await writeFile(`${root}/source/target`, `${root}/outside`);
  const entry = (path, state, member) => ({ path: btoa(path), state, member, mode: 0o644 });
  for (const [entries, expected] of [
    [[entry("../outside/mine", "absent")], /leads out/],
    [[entry(`${root}/outside/mine`, "file:0", "file")], /leads out/],
    [[entry(".", "absent")], /no name/],
    [[entry("a", "file:0", "file"), entry("b", "file:0", "missing")], /lacks "missing"/],
    [[entry("new", "link:0", "target"), entry("new/mine", "file:0", "file")], /EEXIST/],
  ]) {
    await writeFile(`${root}/source/manifest.json`, JSON.stringify({ entries }));
    reply = { tar: execFileSync("tar", ["-c", "-C", `${root}/source`, "file", "target", "manifest.json"]) };
    await assert.rejects(sandbox.applyChanges("/repo", `${root}/local`, { force: true, outsideLinks: true }), expected);
    assert.deepEqual([await readdir(`${root}/outside`), await readFile(`${root}/outside/mine`, "utf8")], [["mine"], "mine"]);
  }
  assert.deepEqual(await readdir(`${root}/local`), ["link", "new"]);
});
