// No test machine has room for 1,000 guests, so here the listings and the events are made up.

import assert from "node:assert/strict";
import { test } from "node:test";
import { eventually, fitsWidth, named, newLink, newPage, outline, row, sees, shoot } from "./browser.mjs";

const name = (i) => `s${String(i).padStart(7, "0")}`;
const id = (i) => name(i).padEnd(24, "x");
const sandbox = (i, more) => ({
  id: id(i),
  snapshot_tag: "python",
  created_at_unix: 2e9 + i,
  engine: "kvm",
  state: "running",
  labels: { try: `${i}.` },
  mem_size_mib: 512,
  memory_private_bytes: 4 << 20,
  memory_shared_bytes: 96 << 20,
  ...more,
});

const snapshot = (tag, more) => ({ tag, created_at_unix: 1, status: "ready", ancestors: [], own_bytes: 0, shared_bytes: 0, ...more });

async function fakeAPI(t, more) {
  const page = await newPage(t);
  const api = { page, sandboxes: new Map(), snapshots: [snapshot("python")], beforeListing: () => {}, ...more };
  const listed = { snapshots: 0, sandboxes: 0 };
  // The page's clock stands still, so that no listing comes by itself. A listing
  // rests from when it lands, so see it land before passing the hour for the next.
  await page.addInitScript(() => Object.assign(performance, { now: () => 0 }));
  api.passAnHour = () => page.evaluate(() => void Object.assign(performance, { now: ((now) => () => now)(performance.now() + 3600e3) }));
  await page.route("**/api/v1/snapshots", (route) => {
    listed.snapshots++;
    return route.fulfill({ json: api.snapshots });
  });
  await page.route("**/api/v1/sandboxes", async (route) => {
    listed.sandboxes++;
    const json = [...api.sandboxes.values()];
    await api.beforeListing();
    await route.fulfill({ json });
  });
  await page.routeWebSocket("**/streams/v1/events", (socket) => {
    api.socket = socket;
    socket.send(JSON.stringify(api.refusal ? { type: "error", error: api.refusal } : { type: "watching" }));
    if (api.refusal) socket.close();
  });
  api.announce = (kind, s) => {
    const removed = kind === "removed";
    if (removed) api.sandboxes.delete(s.id);
    else api.sandboxes.set(s.id, s);
    const change = { kind: `sandbox.${kind}`, at_unix_ms: Date.now(), id: s.id, duration_ms: 5 + (s.created_at_unix % 7), sandbox: removed ? undefined : s };
    api.socket.send(JSON.stringify({ type: "change", change }));
  };
  await page.goto(await newLink());
  await row(page, "python").waitFor();
  await sees(page, api.refusal ? "Not live" : /^Live$/);
  // The page lists as it loads, and again some time after it is live. No change of a test's may get into those.
  const times = api.refusal ? 1 : 2;
  await eventually(() => listed, { snapshots: times, sandboxes: times });
  return api;
}

test("1,000 sandboxes stay usable", async (t) => {
  const { page, announce } = await fakeAPI(t);
  for (let i = 0; i < 1000; i++) announce("created", sandbox(i, i % 10 ? { forked_from: id(i - (i % 10)) } : {}));
  await sees(named(page, "region", "Sandboxes"), "1,000 running");
  await sees(named(page, "region", "Memory"), "against 500 GiB");
  assert.ok((await outline(page)).length < 60, "only the rows in view are drawn");

  const tree = page.getByRole("tree");
  async function press(key, expected) {
    await tree.press(key);
    await eventually(() => page.locator("#detail h2").textContent(), expected);
  }
  await press("End", id(999));
  const [outer, inner] = [await tree.boundingBox(), await row(page, name(999)).boundingBox()];
  assert.ok(inner.y >= outer.y && inner.y + inner.height <= outer.y + outer.height, "the selection is in view");
  await press("ArrowLeft", id(990));
  await tree.press("ArrowLeft");
  await sees(row(page, name(990)), "+9");
  await press("ArrowUp", id(989));
  await shoot(page, "crowd");

  announce("failed", sandbox(500, { state: "failed" }));
  announce("removed", sandbox(0));
  await sees(named(page, "region", "Sandboxes"), "1 failed · 998 running");
  assert.equal(await page.locator("#detail h2").textContent(), id(989));
  await tree.evaluate((e) => e.scrollTo(0, 500 * 32));
  await sees(row(page, name(500)), "failed");

  await page.getByLabel("Filter").fill("try=777.");
  await eventually(() => outline(page), ["python", ` ${name(770)}`, `  ${name(777)}`]);
});

test("a chain of 1,000 forks fits", async (t) => {
  const { page, announce } = await fakeAPI(t);
  for (let i = 0; i < 1000; i++) announce("created", sandbox(i, { forked_from: id(i - 1) }));
  await sees(page, "1,000 running");
  await page.getByRole("tree").press("End");
  await eventually(() => row(page, name(999)).getAttribute("aria-level"), "1001");
  await fitsWidth(page);
  await shoot(page, "chain");
});

test("no change is lost to a broken stream or a slow listing", async (t) => {
  const api = await fakeAPI(t);
  api.sandboxes.set(id(1), sandbox(1));
  api.snapshots.push(snapshot("missed"));
  await api.socket.close();
  // Only the listings that follow a new stream can show these.
  await eventually(() => outline(api.page), ["python", ` ${name(1)}`, "missed"]);

  // This listing has the sandbox, but arrives after its removal. The next never does.
  api.beforeListing = async () => {
    api.beforeListing = () => new Promise(() => {});
    api.announce("removed", sandbox(1));
    await row(api.page, name(1)).waitFor({ state: "detached" });
  };
  api.sandboxes.set(id(2), sandbox(2));
  api.snapshots.push(snapshot("hourly"));
  await api.passAnHour();
  await row(api.page, name(2)).waitFor();
  await row(api.page, "hourly").waitFor();
  assert.deepEqual(await outline(api.page), ["python", ` ${name(2)}`, "missed", "hourly"]);

  // A share has no event, and waits for no listing of sandboxes.
  api.snapshots.push(snapshot("shared"));
  await api.passAnHour();
  await row(api.page, "shared").waitFor();
});

test("a branch with no ancestors is under its sandbox", async (t) => {
  const branches = ["writing", "failed", "ready"].map((status) => snapshot(`is-${status}`, { status, branched_from: id(1) }));
  const { page } = await fakeAPI(t, { snapshots: [snapshot("python"), snapshot("undefined"), ...branches], sandboxes: new Map([[id(1), sandbox(1)]]) });
  await eventually(() => outline(page), ["python", ` ${name(1)}`, "  is-writing", "  is-failed", "  is-ready", "undefined"]);
});

test("a held sandbox says so, with the cause", async (t) => {
  const api = await fakeAPI(t, { sandboxes: new Map([[id(1), sandbox(1)]]) });
  api.announce("held", sandbox(1, { hold: "its writes wait for space", hold_cause: "disk_full" }));
  await sees(row(api.page, name(1)), "held");
  await row(api.page, name(1)).click();
  await sees(api.page.locator("#detail"), /its writes wait for space/i);
  api.announce("released", sandbox(1));
  await row(api.page, name(1)).getByRole("img", { name: "running" }).waitFor();
});

test("a refused event stream says why, and the tree is still listed", async (t) => {
  const api = await fakeAPI(t, { refusal: { error: "too many\u3164requests", code: "capacity" } });
  await sees(api.page, "Not live. Too many\\u{3164}requests");
  api.refusal = undefined;
  await sees(api.page, /^Live$/);
});

test("a terminal says when its input is cut off or unread", async (t) => {
  const { page } = await fakeAPI(t, { sandboxes: new Map([[id(1), sandbox(1)]]) });
  const inputs = [];
  await page.route("**/resize", (route) => route.fulfill({ status: 204 }));
  await page.routeWebSocket("**/exec/stream", (socket) => socket.send('{"type": "started", "process": {"pid": 7}}'));
  await page.routeWebSocket("**/stdin", (socket) => {
    const messages = [];
    inputs.push({ socket, messages });
    socket.onMessage((message) => messages.push(message));
  });
  await page.reload(); // for those routes to hold
  await row(page, name(1)).click();
  await named(page, "tab", "Terminal").click();
  await eventually(() => inputs.length, 1);
  await inputs[0].socket.close();
  await sees(page, "Some typing may be lost");
  await page.keyboard.type("abcdefghijklmnopq");
  await eventually(() => inputs[1]?.messages.join(""), "abcdefghijklmnop");
  await page.locator(".xterm textarea").evaluate((area) => {
    const clipboardData = new DataTransfer();
    clipboardData.setData("text/plain", "x".repeat(2 << 20));
    area.dispatchEvent(new ClipboardEvent("paste", { clipboardData }));
  });
  await page.keyboard.type("z");
  await sees(page, "what you typed last was dropped");
  assert.equal(inputs[1].messages.length, 16);
  inputs[1].socket.send(Buffer.alloc(0));
  await eventually(() => inputs[1].messages.join(""), "abcdefghijklmnopq");

  await named(page, "button", "End shell").click();
  await named(page.getByRole("dialog"), "button", "End shell").click();
  await sees(page, "No shell is open");
});
