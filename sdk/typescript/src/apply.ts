// Makes a sandbox's changes in a local directory, by a three-way comparison.
//
// The daemon sends a bundle: a tar of new content that ends with a manifest. For each changed path, the manifest gives the
// sandbox's state and the local states that hold no local change. The Go and Python SDKs have the same rules.
import { createHash } from "node:crypto";
import { createReadStream } from "node:fs";
import { chmod, type FileHandle, lstat, mkdir, readdir, readlink, realpath, rename, rm, rmdir, symlink, unlink, writeFile } from "node:fs/promises";
import { basename, dirname, join, relative, resolve, sep } from "node:path";
import { ApplyConflictError, ForkdError } from "./errors.js";
import { contentOf, type DownloadOptions, draftIn, leadsOut, partsOf, unless, withArchive } from "./local.js";
import { asBytes, bytesOf, type RawPath, rawOf, textOf } from "./rawpath.js";
import { collect, decoder } from "./session.js";
import type { Member } from "./tar.js";
import type { Changes, Snapshot } from "./types.js";

export interface ApplyOptions extends DownloadOptions {
  /** A snapshot to compare with, in place of the fork or the last rollback. */
  since?: string | Snapshot;
  /** Takes the sandbox's version of each path that is in conflict, and makes the changes of an earlier apply again where they were reverted. */
  force?: boolean;
}

/** One changed path, as the daemon spells it. */
interface Entry {
  path: string;
  state: string;
  mode: number;
  member?: string;
  replaces?: string[];
  old_modes?: number[];
  synced?: boolean;
  applied?: boolean;
}

export interface Applied {
  changes: Changes;
  /** The entries that were not left out. */
  entries: Entry[];
  /** The links that were left out, because they lead out of the directory. */
  refused: string[];
}

/** What a path holds. The state is absent, dir, special, or file, exec or link with a digest. */
interface Version {
  state: string;
  kind: string;
  mode: number;
}

/** Takes one local path from one version to another. */
interface Step {
  path: RawPath;
  from: Version;
  to: Version;
  /** The member of the bundle that holds the content, if the content changes. */
  member?: string;
  staged?: RawPath;
}

const version = (state: string, mode = 0): Version => ({ state, kind: state.replace(/:.*/, ""), mode: mode & 0o777 });
const absent = version("absent");

/** The write permission of the group and of others. */
const sharedWrite = 0o022;

/** Resolves the links and the dots in a path whose last parts may be missing. */
export async function resolveDirectory(directory: string): Promise<RawPath> {
  if (!directory || directory === dirname(directory)) return rawOf(await realpath(directory, asBytes));
  const path = join(await resolveDirectory(dirname(directory)), rawOf(Buffer.from(basename(directory))));
  const resolved = await realpath(bytesOf(path), asBytes).catch(unless("ENOENT"));
  return resolved ? rawOf(resolved) : path;
}

export async function isMissingOrEmpty(root: RawPath): Promise<boolean> {
  return !(await readdir(bytesOf(root)).catch(unless("ENOENT")))?.length;
}

/** Applies a bundle in a directory whose path is resolved. A bundle that breaks off changes nothing. */
export function apply(bundle: AsyncIterable<Uint8Array>, root: RawPath, options: ApplyOptions): Promise<Applied> {
  return withArchive(bundle, async (archive, all) => {
    const content = contentsOf(archive, all);
    const { changes, entries }: Applied = JSON.parse(decoder().decode(await collect(content("manifest.json"))));
    await mkdir(bytesOf(root), { recursive: true });
    const plan = await Plan.make(root, entries, content, options);
    if (plan.conflicts.size && !options.force) {
      throw new ApplyConflictError(
        textOf(root),
        [...plan.conflicts].sort().map((path) => plan.nameOf(path)),
      );
    }
    await carryOut(plan, content);
    const refused = [...plan.refused].sort().map((path) => plan.nameOf(path));
    return { changes, entries: entries.filter((entry) => !plan.isLeftOut(plan.pathOf(entry))), refused };
  });
}

type Contents = (member: string) => AsyncIterable<Uint8Array>;

function contentsOf(archive: FileHandle, all: Member[]): Contents {
  const byName = new Map(all.map((member) => [member.name, member]));
  return (name) => {
    const member = byName.get(name);
    if (!member) throw new ForkdError(`the sandbox sent a bundle of changes that lacks ${JSON.stringify(name)}`);
    return contentOf(archive, member);
  };
}

/** The result of the comparison. Making it changes nothing. */
class Plan {
  /** Includes the steps that override a conflict. */
  readonly steps = new Map<RawPath, Step>();
  readonly conflicts = new Set<RawPath>();
  /** The links that are left out. */
  readonly refused = new Set<RawPath>();
  /** The identities of the local files that steps delete. */
  readonly #deleted = new Set<string>();

  private constructor(readonly root: RawPath) {}

  static async make(root: RawPath, entries: Entry[], content: Contents, { force = false, outsideLinks }: ApplyOptions): Promise<Plan> {
    const plan = new Plan(root);
    // Deletions come first, because #add looks for them.
    for (const entry of entries.filter(({ state }) => state === "absent")) await plan.#add(entry, force);
    for (const entry of entries.filter(({ state }) => state !== "absent")) await plan.#add(entry, force);
    if (!outsideLinks) await plan.#refuseLinks(content);
    for (const step of [...plan.steps.values()]) {
      if (step.to.kind !== "absent") await plan.#checkSurroundings(step);
    }
    return plan;
  }

  nameOf(path: RawPath): string {
    return textOf(relative(this.root, path));
  }

  pathOf(entry: Entry): RawPath {
    const parts = partsOf(this.root, rawOf(Buffer.from(entry.path, "base64")));
    if (!parts.length) throw new ForkdError("the sandbox sent a change that has no name");
    return join(this.root, ...parts);
  }

  /** Tells whether a path is at or below a refused link. */
  isLeftOut(path: RawPath): boolean {
    return path !== this.root && (this.refused.has(path) || this.isLeftOut(dirname(path)));
  }

  async #add(entry: Entry, force: boolean): Promise<void> {
    const path = this.pathOf(entry);
    let local = await this.observe(path);
    const to = version(entry.state, entry.mode);
    if (local.kind === to.kind && !entry.old_modes?.length) {
      to.mode = local.mode; // only the user may have changed it
    } else if (local.kind !== "absent") {
      to.mode &= local.mode | ~sharedWrite; // never let more users write
    }
    if (local.kind !== "absent" && to.kind !== "absent" && this.#deleted.has(await identify(path))) {
      local = absent; // the disk ignores case, and the file's old name is to be deleted
    } else if (entry.applied && !force) {
      return;
    } else if (changedLocally(entry, to, local)) {
      if (entry.synced) return;
      this.conflicts.add(path);
    }
    if (local.state !== to.state) this.steps.set(path, { path, from: local, to, member: entry.member });
    else if (local.mode !== to.mode) this.steps.set(path, { path, from: local, to });
    if (local.kind !== "absent" && to.kind === "absent") this.#deleted.add(await identify(path));
  }

  /** Drops the step of each link that leads out, and the steps that would empty a directory to make way for one. */
  async #refuseLinks(content: Contents): Promise<void> {
    for (const { path, to, member } of this.steps.values()) {
      if (to.kind !== "link" || !member) continue;
      if (await this.#leadsOut(path, rawOf(Buffer.from(await collect(content(member)))))) this.refused.add(path);
    }
    for (const path of [...this.steps.keys()].filter((path) => this.isLeftOut(path))) {
      this.steps.delete(path);
      this.conflicts.delete(path);
    }
  }

  /** Judges a link whose parent directories may not exist yet. */
  async #leadsOut(path: RawPath, target: RawPath): Promise<boolean> {
    const unused = draftIn(this.root);
    if (await leadsOut(unused, join(unused, relative(this.root, path)), target)) return true; // an empty tree tests only the text
    const destination = resolve(dirname(path), target);
    const step = this.steps.get((await this.descend(destination)).blocker ?? destination);
    if (step && step.to.kind !== "link") return false; // any local link on the way is about to go
    return leadsOut(this.root, unused, relative(this.root, destination));
  }

  /** Finds the local files that are in a step's way although the sandbox has not changed them. */
  async #checkSurroundings({ path, from, to }: Step): Promise<void> {
    const { blocker } = await this.descend(path);
    if (blocker && !this.steps.has(blocker)) {
      const local = await this.observe(blocker);
      if (local.kind !== "absent") {
        this.conflicts.add(blocker);
        this.steps.set(blocker, { path: blocker, from: local, to: absent });
      }
    }
    if (from.kind === "dir" && to.kind !== "dir" && (await this.#keepsContent(path))) this.conflicts.add(path);
  }

  /** Tells whether a directory has anything that no step deletes. */
  async #keepsContent(directory: RawPath): Promise<boolean> {
    for (const name of await readdir(bytesOf(directory), asBytes)) {
      const step = this.steps.get(join(directory, rawOf(name)));
      if (step?.to.kind !== "absent") return true;
      if (step.from.kind === "dir" && (await this.#keepsContent(step.path))) return true;
    }
    return false;
  }

  /** Walks toward path without following a link. The blocker is the first parent that is missing or is not a directory. */
  async descend(path: RawPath): Promise<{ reached: RawPath; blocker?: RawPath }> {
    let reached = this.root;
    for (const part of relative(this.root, path).split(sep).slice(0, -1)) {
      const next = join(reached, part);
      const info = await lstat(bytesOf(next)).catch(unless("ENOENT"));
      if (!info?.isDirectory()) return { reached, blocker: next };
      reached = next;
    }
    return { reached };
  }

  /** Gives the local version. What lies behind a link is absent. */
  async observe(path: RawPath): Promise<Version> {
    if ((await this.descend(path)).blocker) return absent;
    const info = await lstat(bytesOf(path)).catch(unless("ENOENT"));
    if (!info) return absent;
    if (info.isDirectory()) return version("dir", info.mode);
    const digest = createHash("sha256");
    if (info.isSymbolicLink()) return version(`link:${digest.update(await readlink(bytesOf(path), asBytes)).digest("hex")}`);
    if (!info.isFile()) return version("special");
    for await (const block of createReadStream(bytesOf(path))) digest.update(block);
    return version(`${info.mode & 0o100 ? "exec" : "file"}:${digest.digest("hex")}`, info.mode);
  }
}

/** Gives the same for all spellings of one name on a disk that ignores case. */
async function identify(path: RawPath): Promise<string> {
  const info = await lstat(bytesOf(path), { bigint: true });
  const hardLinked = info.nlink > 1 && !info.isDirectory();
  return `${info.dev} ${info.ino} ${hardLinked ? textOf(path).toLowerCase() : ""}`;
}

/** Tells whether the entry would overwrite a local change. */
function changedLocally({ replaces = [], old_modes: oldModes = [] }: Entry, to: Version, local: Version): boolean {
  if (local.state !== to.state && !replaces.includes(local.state)) return true;
  if (local.kind !== to.kind || !oldModes.length) return false;
  // The usual umasks differ in these bits, so they show no local change.
  return [to.mode, ...oldModes].every((mode) => (mode ^ local.mode) & ~sharedWrite);
}

/** Changes no file until all new content is written under temporary names. */
async function carryOut(plan: Plan, content: Contents): Promise<void> {
  const steps = [...plan.steps.values()].sort((a, b) => (a.path < b.path ? -1 : 1));
  const readOnly = new Map<RawPath, number>(); // the modes of the directories that are writable only for now
  try {
    for (const step of steps) {
      const { reached } = await plan.descend(step.path);
      const { mode } = await lstat(bytesOf(reached));
      if (!(mode & 0o200)) {
        await chmod(bytesOf(reached), mode | 0o200);
        readOnly.set(reached, mode);
      }
      if (step.member) await stage(plan, step, content(step.member));
    }
    for (const step of steps.toReversed()) await remove(step, plan.conflicts.has(step.path));
    for (const step of steps) await create(plan, step);
  } finally {
    for (const { staged } of steps) {
      if (staged) await rm(bytesOf(staged), { force: true });
    }
    for (const [directory, mode] of readOnly) {
      if ((await plan.observe(directory)).kind === "dir") await chmod(bytesOf(directory), mode); // a step may have removed it
    }
  }
  // Modes come last, because a directory may become read-only.
  for (const { path, to, member } of steps.toReversed()) {
    if (to.kind !== "absent" && !member) await chmod(bytesOf(path), to.mode);
  }
}

/** Writes as near to the file's place as it can, so that a rename works even across a mount point. */
async function stage(plan: Plan, step: Step, content: AsyncIterable<Uint8Array>): Promise<void> {
  step.staged = draftIn((await plan.descend(step.path)).reached);
  const draft = bytesOf(step.staged);
  if (step.to.kind === "link") return symlink(Buffer.from(await collect(content)), draft);
  await writeFile(draft, content, { flag: "wx", mode: 0o600 });
  await chmod(draft, step.to.mode);
}

/** Removes what a rename won't replace. */
async function remove({ path, from, to }: Step, overriding: boolean): Promise<void> {
  const file = bytesOf(path);
  if (from.kind !== "dir") {
    if (from.kind !== "absent" && (to.kind === "absent" || to.kind === "dir")) await unlink(file);
  } else if (to.kind === "absent") {
    await rmdir(file).catch(unless("ENOTEMPTY")); // it holds files that the sandbox never had
  } else if (to.kind !== "dir") {
    await (overriding ? rm(file, { recursive: true }) : rmdir(file));
  }
}

async function create(plan: Plan, step: Step): Promise<void> {
  const { path, from, to, staged } = step;
  if (!staged && (to.kind !== "dir" || from.kind === "dir")) return;
  for (let way = await plan.descend(path); way.blocker; way = await plan.descend(path)) {
    await mkdir(bytesOf(way.blocker)); // fails at a file or a link
  }
  if (staged) {
    await rename(bytesOf(staged), bytesOf(path));
    step.staged = undefined;
  } else if ((await plan.observe(path)).kind !== "dir") {
    await mkdir(bytesOf(path), to.mode | 0o700); // it exists already if only the case of its name has changed
  }
}
