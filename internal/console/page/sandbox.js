// The details of a sandbox: its buttons and its tabs.

import * as actions from "./actions.js";
import { badge, button, el, patch } from "./dom.js";
import { stateOf } from "./format.js";
import { changesPanel, denialsPanel, logPanel, overviewPanel } from "./panels.js";
import { state } from "./store.js";
import { hasTerminal, terminalPanel } from "./terminal.js";

/** @import {View} from "./main.js" */

/** @type {Record<string, (id: string) => View>} */
const panels = { Overview: overviewPanel, Terminal: terminalPanel, Changes: changesPanel, Denials: denialsPanel, Log: logPanel };

/**
 * Arrows only move the focus, as opening a tab may start work in the guest.
 * @param {HTMLElement[]} tabs
 */
function tabList(tabs) {
  const list = el("div", { role: "tablist" }, ...tabs);
  list.onkeydown = (event) => {
    const at = tabs.findIndex((tab) => tab.matches(":focus"));
    const to = { ArrowLeft: at - 1, ArrowRight: (at + 1) % tabs.length, Home: 0, End: -1 }[event.key];
    if (to === undefined) return;
    event.preventDefault();
    tabs.at(to)?.focus();
  };
  return list;
}

/**
 * @param {string} id
 * @returns {View}
 */
export function sandboxView(id) {
  /** @param {(sandbox: Sandbox) => unknown} act */
  const acting = (act) => () => {
    const sandbox = state.sandboxes.get(id);
    if (sandbox) act(sandbox);
  };
  const fork = button("Fork", acting(actions.fork), "primary");
  const branch = button("Branch", acting(actions.branch));
  const pause = button("Suspend", acting((s) => (s.state === "suspended" ? actions.resume : actions.suspend)(s)));
  const buttons = el("div", "actions", fork, branch, button("Roll back", acting(actions.rollBack)), pause, button("Kill", acting(actions.kill), "danger"));
  const [title, body] = [el("div", "title"), el("div", { class: "body", role: "tabpanel", tabindex: 0 })];
  const tabs = Object.keys(panels).map((name) => Object.assign(button(name, () => show(name, true)), { role: "tab" }));
  /** @type {View | undefined} */
  let panel;

  /**
   * @param {string} name
   * @param {boolean} asked
   */
  function show(name, asked) {
    for (const tab of tabs) {
      tab.ariaSelected = String(tab.textContent === name);
      tab.tabIndex = tab.textContent === name ? 0 : -1;
    }
    panel?.close?.();
    panel = panels[name]?.(id);
    body.ariaLabel = name;
    body.replaceChildren(...(panel?.nodes ?? []));
    panel?.update();
    if (asked) panel?.focus?.();
  }

  show(hasTerminal(id) ? "Terminal" : "Overview", false);
  return {
    nodes: [el("div", "head", title, buttons), tabList(tabs), body],
    close: () => panel?.close?.(),
    update() {
      const s = state.sandboxes.get(id);
      if (!s) return;
      patch(title, el("h2", "mono", id), badge(stateOf(s)));
      fork.disabled = branch.disabled = pause.disabled = s.state === "failed";
      patch(pause, s.state === "suspended" ? "Resume" : "Suspend");
      panel?.update();
    },
  };
}
