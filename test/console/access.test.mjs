import assert from "node:assert/strict";
import { chown, mkdir, readFile, rm, stat, writeFile } from "node:fs/promises";
import { test } from "node:test";
import { eventually, forkd, json, newLink, newPage, row, run, sees, shoot } from "./browser.mjs";

const home = process.env.FORKD_HOME;

test("forkd console opens a link, which works once", async (t) => {
  await writeFile(`${home}/browser`, `#!/bin/sh\necho "$1" >'${home}/opened'\n`, { mode: 0o755 });
  const { stdout } = await run("forkd", ["console"], { env: { ...process.env, BROWSER: `${home}/browser` } });
  await eventually(async () => (await readFile(`${home}/opened`, "utf8")).endsWith(".html\n"), true);
  const opened = new URL(await readFile(`${home}/opened`, "utf8"));
  assert.equal((await stat(opened)).mode & 0o777, 0o600);

  const [first, second] = [await newPage(t), await newPage(t)];
  await first.goto(opened.href, { waitUntil: "commit" });
  await row(first, "python").waitFor();
  await second.goto(stdout);
  await sees(second, "This link is used");
  await shoot(second, "signed-out");
  await second.goto(await newLink()); // only the fragment changes
  await row(second, "python").waitFor();

  // A toast goes by itself, maybe before a slow machine has looked.
  await first.addInitScript(() => {
    const remember = () => (window.toasted ||= document.getElementById("toast")?.textContent);
    new MutationObserver(remember).observe(document, { childList: true, subtree: true });
  });
  await first.goto(stdout);
  await eventually(() => first.evaluate(() => window.toasted?.includes("keeps its earlier session")), true);
  await row(first, "python").waitFor();

  await first.getByRole("button", { name: "Sign out" }).click();
  await sees(first, "You have signed out");
  assert.equal(await first.evaluate(() => sessionStorage.getItem("forkd-session")), null);
});

test("root starts no browser in another user's home", { skip: process.getuid() !== 0 && "needs root" }, async () => {
  await mkdir(`${home}/user`, { recursive: true });
  await chown(`${home}/user`, 65534, 65534);
  const { stdout, stderr } = await run("forkd", ["console"], { env: { ...process.env, BROWSER: "true", HOME: `${home}/user` } });
  assert.match(stdout, /#link=/);
  assert.match(stderr, /No browser was opened: it would run as root/);
});

test("a tenant sees its quota and how to start, until its token is revoked", async (t) => {
  await writeFile(`${home}/forkd.toml`, "[tenants.red]\nmax_sandboxes = 7\n");
  t.after(() => rm(`${home}/forkd.toml`));
  await eventually(async () => (await json("tenants")).map((tenant) => tenant.name), ["default", "red"]);
  const page = await newPage(t);
  await page.goto(await newLink("--daemon-token", (await readFile(`${home}/token.red`, "utf8")).trim()));
  for (const text of ["No snapshots yet", "forkd quickstart", "Quota of red", "0 of 7", "Isolation", /^Live$/]) await sees(page, text);
  assert.equal(await page.getByText("Capacity").count(), 0);
  await shoot(page, "empty");

  await rm(`${home}/token.red`);
  await sees(page, "The session has ended");
});

test("a guest's page gets nothing of the session, and can't use the console", async (t) => {
  const id = await forkd("fork", "--tag", "python", "--network", "none");
  t.after(() => forkd("kill", id));
  const server = `
import http.server, threading
class Echo(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200); self.send_header("Content-Type", "text/plain"); self.end_headers()
        self.wfile.write(f"guest {self.path}\\n{self.headers}".encode())
    def log_message(self, *_): pass
threading.Thread(target=http.server.ThreadingHTTPServer(("", 8000), Echo).serve_forever, daemon=True).start()`;
  await forkd("eval", id, "--", server);
  const page = await (await newPage(t)).context().newPage(); // breaches are expected here
  await page.goto(await newLink());
  await row(page, "python").waitFor();
  const address = new URL("/console/", page.url()).href;
  const session = await page.evaluate(() => sessionStorage.getItem("forkd-session"));
  assert.deepEqual(await page.context().cookies(), []);

  const forward = (await forkd("port-forward", id, "8000", "--keep")).match(/127\.0\.0\.1:\d+/)[0];
  for (const guest of [`http://${forward}`, await forkd("port-forward", id, "8000", "--url")]) {
    await page.goto(guest);
    await page.goto(new URL("/console/", guest).href);
    const received = await page.locator("body").textContent();
    assert.match(received, /^guest \/console\//);
    assert.doesNotMatch(received, /cookie|authorization/i);
    assert.equal(await page.evaluate(() => sessionStorage.length), 0);

    // Even the session would be of no use from here.
    const outcomes = await page.evaluate(
      async ([address, session, id]) => {
        const socket = new WebSocket(`${address.replace("http", "ws")}streams/v1/events`, ["forkd-console", session]);
        const opened = new Promise((resolve) => Object.assign(socket, { onopen: () => resolve("open"), onerror: () => resolve("refused") }));
        const suspend = (init) => fetch(`${address}api/v1/sandboxes/${id}/suspend`, { method: "POST", ...init }).then((r) => r.type, () => "refused");
        await suspend({ mode: "no-cors", credentials: "include" });
        await new Promise((onload) => document.body.append(Object.assign(document.createElement("iframe"), { src: address, onload })));
        return [await opened, await suspend({ headers: { Authorization: `Bearer ${session}` } })];
      },
      [address, session, id],
    );
    assert.deepEqual(outcomes, ["refused", "refused"]);
    await eventually(() => page.frames()[1].url(), "chrome-error://chromewebdata/");
  }
  assert.equal((await json("ls")).find((s) => s.id === id).state, "running");
});
