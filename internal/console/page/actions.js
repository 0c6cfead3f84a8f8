// What the buttons do.

import { call, sandboxPath } from "./api.js";
import { button, el, toast } from "./dom.js";
import { duration, plural, reason, short } from "./format.js";
import { state } from "./store.js";

/**
 * Asks, and then acts. After a failure it stays open, with what was typed.
 * @param {{title: string, text: string, verb: string, danger?: boolean, field?: [string, HTMLElement]}} question
 * @param {() => Promise<string>} act Returns what was done.
 */
export function ask({ title, text, verb, danger, field }, act) {
  const cancel = button("Cancel", () => dialog.close());
  const confirm = el("button", danger ? "danger filled" : "primary", verb);
  const error = el("p", { class: "notice bad", role: "alert", hidden: true });
  const form = el("form", "", el("h2", "", title), el("p", "muted", text), field && el("label", "", ...field), error, el("div", "actions", cancel, confirm));
  const dialog = el("dialog", { "aria-label": title }, form);
  form.onsubmit = async (event) => {
    event.preventDefault();
    if (confirm.ariaBusy) return;
    [confirm.ariaBusy, cancel.textContent] = ["true", "Hide"];
    try {
      toast(await act());
      dialog.close();
    } catch (failure) {
      Object.assign(error, { hidden: false, textContent: reason(failure) });
      if (!dialog.open) toast(reason(failure));
    }
    [confirm.ariaBusy, cancel.textContent] = [null, "Cancel"];
  };
  dialog.onclose = () => dialog.remove();
  document.body.append(dialog);
  dialog.showModal();
  if (field?.[1] instanceof HTMLInputElement) field[1].select();
}

/**
 * @param {string} name
 * @param {string} text
 * @param {(n: number) => Promise<Sandbox[]>} fork
 */
function askFork(name, text, fork) {
  const n = el("input", { type: "number", min: 1, max: 1000, value: 1, required: true });
  ask({ title: `Fork ${name}`, text, verb: "Fork", field: ["Sandboxes", n] }, async () => `Forked ${plural((await fork(n.valueAsNumber)).length, "sandbox")} from ${name}.`);
}

/** @param {string} tag */
export const forkSnapshot = (tag) => askFork(tag, "Each new sandbox starts as this snapshot was.", (n) => call("POST", "/v1/sandboxes", { snapshot_tag: tag, n }));

/** @param {Sandbox} sandbox */
export const fork = ({ id }) =>
  askFork(short(id), "Each new sandbox starts with this one's memory, processes and files.", (n) => call("POST", `${sandboxPath(id)}/fork`, { n }));

/** @param {Sandbox} sandbox */
export function branch({ id }) {
  const tag = el("input", { placeholder: "One is made up by default", autocomplete: "off", spellcheck: "false" });
  ask({ title: `Branch ${short(id)}`, text: "Saves it as a snapshot that you can fork, or roll back to.", verb: "Branch", field: ["Tag", tag] }, async () => {
    /** @type {Snapshot} */
    const made = await call("POST", `${sandboxPath(id)}/branch`, { tag: tag.value.trim() });
    return `Saved ${made.tag}${made.pause_ms ? `, with a pause of ${duration(made.pause_ms)}` : ""}.`;
  });
}

/** @param {Sandbox} sandbox */
export function rollBack({ id, snapshot_tag }) {
  /** @param {Snapshot} s */
  const rank = (s) => (s.branched_from === id ? 2 : Number(s.tag === snapshot_tag));
  const ready = [...state.snapshots.values()].filter((s) => s.status === "ready").sort((a, b) => rank(b) - rank(a) || b.created_at_unix - a.created_at_unix);
  const tag = el("select", { required: true }, ...ready.map((s) => el("option", { value: s.tag }, s.tag, ["", " (its snapshot)", " (its branch)"][rank(s)])));
  const text = "Its memory, processes and files are replaced. What you haven't saved in a branch is lost.";
  ask({ title: `Roll back ${short(id)}?`, text, verb: "Roll back", danger: true, field: ["To snapshot", tag] }, async () => {
    await call("POST", `${sandboxPath(id)}/rollback`, { tag: tag.value });
    return `Rolled ${short(id)} back to ${tag.value}.`;
  });
}

/** @param {Sandbox} sandbox */
export function suspend({ id }) {
  const text = "Its memory and files are stored. Calls in progress are cut off, terminals among them.";
  ask({ title: `Suspend ${short(id)}?`, text, verb: "Suspend" }, () => call("POST", `${sandboxPath(id)}/suspend`).then(() => `Suspended ${short(id)}.`));
}

/** @param {Sandbox} sandbox */
export const resume = async ({ id }) => toast(await call("POST", `${sandboxPath(id)}/resume`).then(() => `Resumed ${short(id)}.`, reason));

/** @param {Sandbox} sandbox */
export function kill({ id, workspace }) {
  const text = workspace
    ? `It belongs to the workspace ${workspace}, so it is suspended and keeps its files. forkd workspace delete removes it.`
    : "Its memory, processes and files are lost. Its branches and forks stay.";
  const done = `${workspace ? "Stopped" : "Killed"} ${short(id)}.`;
  ask({ title: `Kill ${short(id)}?`, text, verb: "Kill", danger: true }, () => call("DELETE", sandboxPath(id)).then(() => done));
}
