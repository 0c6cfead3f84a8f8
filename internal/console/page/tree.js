// The tree. Only the rows in view are in the document, so its size costs little.

import { badge, byId, el, patch } from "./dom.js";
import { bytes, count, pairs, short, stateOf } from "./format.js";
import { grow, rowsOf } from "./lineage.js";
import { select, selected } from "./selection.js";
import { state } from "./store.js";

/** @import {Item, Row} from "./lineage.js" */

const rowHeight = 32; // as in views.css
const spareRows = 8;
const deepest = 40; // rows below this level are indented no further

const tree = byId("tree");
const filter = /** @type {HTMLInputElement} */ (byId("filter"));
/** @type {Set<string>} */
const closed = new Set();
/** @type {Row[]} */
let rows = [];
/** The selection that was last scrolled to. */
let revealed = "";

/** @param {Item} item */
function describe({ sandbox: s, snapshot }) {
  if (snapshot) {
    const size = [`${bytes(snapshot.own_bytes)} own`, el("span", "", el("i", "", " · "), `${bytes(snapshot.shared_bytes)} shared`)];
    return [el("i", "mark snapshot"), el("b", "name", snapshot.tag), snapshot.status === "ready" ? el("span", "size", ...size) : badge(snapshot.status)];
  }
  if (!s) return [];
  const shown = stateOf(s);
  return [
    el("i", { class: "mark", "data-kind": shown, role: "img", "aria-label": shown }),
    el("span", "name mono", short(s.id)),
    el("span", "labels", [s.workspace, ...pairs(s.labels)].filter(Boolean).join("  ")),
    shown === "running" ? el("span", "size", s.memory_private_bytes ? bytes(s.memory_private_bytes) : "") : badge(shown),
  ];
}

/**
 * @param {Row} row
 * @param {number} index
 */
function draw({ item, lines, position, siblings, open }, index) {
  const parent = item.children.length > 0;
  const guides = lines.slice(-deepest).map((more, i, all) => el("i", `guide${more ? " on" : ""}${i === all.length - 1 ? " elbow" : ""}`));
  const attributes = {
    id: `row-${index}`,
    role: "treeitem",
    style: `top: ${index * rowHeight}px`,
    "aria-level": lines.length + 1,
    "aria-posinset": position,
    "aria-setsize": siblings,
    "aria-selected": String(item.key === selected()),
    "aria-expanded": parent && String(open),
  };
  const twisty = el("i", parent ? "twisty" : lines.length ? "leaf" : "leaf root");
  return el("div", attributes, ...guides, twisty, ...describe(item), parent && !open && badge(`+${count(item.children.length)}`, "count"));
}

const selectedIndex = () => rows.findIndex((row) => row.item.key === selected());

function drawRows() {
  const first = Math.max(0, Math.floor(tree.scrollTop / rowHeight) - spareRows);
  const last = first + Math.ceil(tree.clientHeight / rowHeight) + 2 * spareRows;
  const active = selectedIndex();
  patch(byId("rows"), ...rows.map((row, i) => ((i >= first && i < last) || i === active) && draw(row, i)));
  if (active < 0) tree.removeAttribute("aria-activedescendant");
  else tree.setAttribute("aria-activedescendant", `row-${active}`);
}

export function drawTree() {
  const items = grow(state.snapshots, state.loaded ? state.sandboxes : new Map()); // or they would first show as roots
  const moved = revealed !== selected() && (items.has(selected()) || !selected());
  if (moved) for (let above = items.get(selected())?.parent; above; above = above.parent) closed.delete(above.key);
  rows = rowsOf(items, closed, filter.value);
  byId("first").hidden = !state.loaded || items.size > 0;
  byId("no-match").hidden = items.size === 0 || rows.length > 0;
  tree.hidden = rows.length === 0;
  byId("count").textContent = rows.length < items.size ? `${count(rows.length)} of ${count(items.size)}` : "";
  const depth = Math.min(deepest, rows.reduce((most, row) => Math.max(most, row.lines.length), 1));
  tree.style.setProperty("--indent", `${Math.max(2, Math.min(20, Math.floor((0.35 * tree.clientWidth) / depth)))}px`);
  byId("rows").style.height = `${rows.length * rowHeight}px`;
  if (moved) {
    revealed = selected();
    const top = selectedIndex() * rowHeight;
    if (top >= 0) tree.scrollTop = Math.max(Math.min(tree.scrollTop, top), top + rowHeight + 12 - tree.clientHeight);
  }
  drawRows();
}

/** @param {Item} item */
function toggle({ key }) {
  if (!closed.delete(key)) closed.add(key);
  drawTree();
}

tree.addEventListener("scroll", drawRows);
tree.addEventListener("click", ({ target }) => {
  if (!(target instanceof Element)) return;
  const row = rows[Number(target.closest("[role=treeitem]")?.id.slice("row-".length))];
  if (row && target.matches(".twisty")) toggle(row.item);
  else if (row) select(row.item.key);
});

tree.addEventListener("keydown", (event) => {
  const at = selectedIndex();
  const row = rows[at];
  const page = Math.floor(tree.clientHeight / rowHeight);
  /** @param {number} index */
  const go = (index) => select(rows[Math.max(0, Math.min(rows.length - 1, index))]?.item.key ?? "");
  /** @type {Record<string, () => unknown>} */
  const keys = {
    ArrowDown: () => go(at + 1),
    ArrowUp: () => go(at - 1),
    PageDown: () => go(at + page),
    PageUp: () => go(at - page),
    Home: () => go(0),
    End: () => go(rows.length),
    ArrowRight: () => (row?.open ? go(at + 1) : row?.item.children.length && toggle(row.item)),
    ArrowLeft: () => (row?.open ? toggle(row.item) : row?.item.parent && select(row.item.parent.key)),
    Enter: () => byId("detail").focus(),
    Escape: () => select(""),
  };
  if (!keys[event.key] || event.altKey || event.ctrlKey || event.metaKey) return;
  event.preventDefault();
  keys[event.key]?.();
});

filter.addEventListener("input", () => {
  closed.clear(); // or a match could be hidden
  tree.scrollTop = 0;
  drawTree();
});
filter.addEventListener("keydown", (event) => {
  if (event.key !== "ArrowDown" && event.key !== "Enter") return;
  event.preventDefault();
  tree.focus();
});
addEventListener("keydown", (event) => {
  if (event.key !== "/" || (event.target instanceof Element && event.target.closest("input, textarea, dialog"))) return;
  event.preventDefault();
  filter.focus();
});
