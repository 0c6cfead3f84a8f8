// A sandbox's tabs, apart from the terminal.

import { get, sandboxPath } from "./api.js";
import { meter } from "./charts.js";
import { badge, el, facts, notice, patch, section, table } from "./dom.js";
import { bytes, count, duration, MiB, moment, pairs, plural, reason, visible } from "./format.js";
import { sandboxLink, snapshotLink } from "./selection.js";
import { state } from "./store.js";

/** @import {View} from "./main.js" */
/** @import {Child} from "./dom.js" */

const mostChanges = 2000;

/** @param {string[] | undefined} texts */
const chips = (texts) => !!texts?.length && el("span", "chips", ...texts.map((text) => el("code", "", text)));

/** @param {Sandbox} s */
function memory({ mem_size_mib = 0, memory_private_bytes: own = 0, memory_shared_bytes: shared = 0 }) {
  const legend = [`${bytes(own)} private`, `${bytes(shared)} shared`, `${bytes(mem_size_mib * MiB)} as a full copy`];
  return own > 0 && section("Memory", meter(mem_size_mib * MiB, own, shared), el("p", "legend", ...legend.map((text) => el("span", "", text))));
}

/** @param {Sandbox} s */
function whenIdle(s) {
  if (!s.ttl_secs) return "Never times out";
  const after = `after ${duration(s.ttl_secs * 1000)}`;
  if (s.on_timeout === "auto") return `Killed ${after}, or suspended if it has a background job`;
  return `${s.on_timeout === "suspend" ? "Suspended" : "Killed"} ${after}`;
}

/** @param {Sandbox} s */
const overview = (s) => [
  s.failure && notice(reason(s.failure), "bad"),
  s.hold && notice(reason(s.hold)),
  s.warning && notice(reason(s.warning)),
  memory(s),
  section(
    "State",
    facts({
      Snapshot: snapshotLink(s.snapshot_tag),
      "Forked from": sandboxLink(s.forked_from),
      Workspace: s.workspace,
      Created: moment(s.created_at_unix),
      "Times out": !!s.expires_at_unix && moment(s.expires_at_unix),
      Engine: s.engine + (s.cold ? ", booted cold" : ""),
      Jail: chips(s.jail),
    }),
  ),
  section(
    "Settings",
    facts({
      "When idle": whenIdle(s),
      Deadline: !!s.deadline_unix && moment(s.deadline_unix),
      Network: s.network?.mode ?? "public",
      Allowed: chips(s.network?.allow?.map(visible)),
      "Memory limit": s.memory_limit_mib ? bytes(s.memory_limit_mib * MiB) : "None",
      "CPU limit": s.cpu_limit ? plural(s.cpu_limit, "CPU") : "None",
      Labels: chips(pairs(s.labels)),
      // The values are often secrets, and screens are shared.
      Environment: chips(Object.keys(s.env ?? {}).map((name) => `${visible(name)}=•••`)),
      Volumes: chips(s.volumes?.map((v) => visible(`${v.host_path} → ${v.guest_path}${v.read_only ? " (read-only)" : ""}`))),
    }),
  ),
];

/**
 * @param {string} id
 * @returns {View}
 */
export function overviewPanel(id) {
  const content = el("div", "stack");
  return {
    nodes: [content],
    update() {
      const sandbox = state.sandboxes.get(id);
      if (sandbox) patch(content, ...overview(sandbox));
    },
  };
}

/**
 * Shows a reply, and asks again when its form is sent. Leaving drops the call.
 * @template Reply
 * @param {() => string} path
 * @param {(reply: Reply) => Child[]} show
 * @param {Child[]} controls
 * @returns {View}
 */
function fetched(path, show, ...controls) {
  const [form, content] = [el("form", "toolbar", ...controls, el("button", "", "Refresh")), el("div", "stack")];
  let request = new AbortController();
  async function load() {
    request.abort();
    request = new AbortController();
    const { signal } = request;
    patch(content, el("p", "empty", "Loading…"));
    const children = await get(path(), signal).then(show, (error) => [notice(reason(error), "bad")]);
    if (!signal.aborted) patch(content, ...children);
  }
  form.onsubmit = (event) => {
    event.preventDefault();
    load();
  };
  load();
  return { nodes: [form, content], update() {}, close: () => request.abort() };
}

/** @param {Changes} changes */
function showChanges(changes) {
  const all = Object.entries(changes).flatMap(([kind, paths]) => (paths ?? []).map((path) => ({ kind, path })));
  if (all.length === 0) return [el("p", "empty", "No file here has changed since the fork.")];
  all.sort((a, b) => (a.path < b.path ? -1 : 1));
  return [
    all.length > mostChanges && notice(`These are the first ${count(mostChanges)} of ${count(all.length)}. Give a narrower folder for the rest.`),
    el("ul", "files", ...all.slice(0, mostChanges).map(({ kind, path }) => el("li", "", badge(kind), el("span", "mono", visible(path))))),
  ];
}

/** @param {string} id */
export function changesPanel(id) {
  const folder = el("input", { value: "/", class: "mono", required: true, spellcheck: "false" });
  return fetched(() => `${sandboxPath(id)}/changes?path=${encodeURIComponent(folder.value)}`, showChanges, el("label", "", "Folder", folder));
}

/** @param {Denial[] | null} denials */
function showDenials(denials) {
  if (!denials?.length) return [el("p", "empty", "No connection has been denied.")];
  /** @param {Denial} d */
  const row = (d) => [el("span", "mono", visible(`${d.protocol} ${d.name ?? ""} ${d.target}`)), visible(d.reason), count(d.count), moment(d.at_unix)];
  return [table(["Target", "Reason", "Tries", "Last"], denials.toReversed().map(row))];
}

/** @param {string} id */
export const denialsPanel = (id) => fetched(() => `${sandboxPath(id)}/network/denials`, showDenials, el("span", "muted", "What its network policy kept it from reaching"));

/** @param {string} log */
const showLog = (log) => [log.trim() ? el("pre", "log", log.replaceAll("\t", "    ").split(/\r*\n/).map(visible).join("\n")) : el("p", "empty", "The log is empty.")];

/** @param {string} id */
export const logPanel = (id) => fetched(() => `${sandboxPath(id)}/logs`, showLog, el("span", "muted", "The end of the guest's console log"));
