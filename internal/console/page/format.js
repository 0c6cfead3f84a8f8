// Turns values into text.

export const MiB = 1 << 20;

/** @param {number} n */
const figure = (n) => n.toLocaleString("en", { maximumFractionDigits: n < 100 ? 1 : 0 });

/** @param {number} n */
export function bytes(n) {
  const power = Math.min(4, Math.floor(Math.log2(Math.max(1, n)) / 10));
  return `${figure(n / 1024 ** power)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

/** @param {number} ms */
export function duration(ms) {
  if (ms < 1000) return `${figure(ms)} ms`;
  if (ms < 120e3) return `${figure(ms / 1000)} s`;
  return ms < 3600e3 ? `${figure(ms / 60e3)} min` : `${figure(ms / 3600e3)} h`;
}

/** @param {number} unix */
export const moment = (unix) => new Date(unix * 1000).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "medium" });

/** @param {number} n */
export const count = (n) => n.toLocaleString("en");

/**
 * @param {number} n
 * @param {string} noun
 */
export const plural = (n, noun) => `${count(n)} ${noun}${n === 1 ? "" : /(x|ch)$/.test(noun) ? "es" : "s"}`;

/** @param {string} id */
export const short = (id) => id.slice(0, 8);

/**
 * Spells out the characters with which a name could hide, or turn round, a part of itself.
 * @param {string} text
 */
export const visible = (text) => text.replace(/[\p{Cc}\p{Cf}\p{Zl}\p{Zp}\p{Default_Ignorable_Code_Point}]/gu, (c) => `\\u{${c.codePointAt(0)?.toString(16)}}`);

/** @param {Record<string, string> | undefined} map */
export const pairs = (map) => Object.entries(map ?? {}).map(([name, value]) => visible(`${name}=${value}`));

/** @param {unknown} error */
export function reason(error) {
  const text = error instanceof Error ? error.message : String(error);
  return (text.charAt(0).toUpperCase() + text.slice(1)).split("\n").map(visible).join("\n");
}

/**
 * A sandbox that is held is still running, as far as the API's state goes.
 * @param {Sandbox} sandbox
 */
export const stateOf = (sandbox) => (sandbox.hold ? "held" : sandbox.state);
