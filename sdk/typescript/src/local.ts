// Writes local files. Names that come from a guest are hostile: none reaches outside the folder given.
import { randomBytes } from "node:crypto";
import { chmod, type FileHandle, lstat, mkdir, mkdtemp, open, readlink, realpath, rename, rm, symlink, writeFile } from "node:fs/promises";
import { tmpdir } from "node:os";
import { basename, dirname, isAbsolute, join, resolve, sep } from "node:path";
import { ForkdError } from "./errors.js";
import { asBytes, bytesOf, type RawPath, rawOf, textOf } from "./rawpath.js";
import { type Member, members, types } from "./tar.js";

/** Gives an unused name to write under before a rename. */
export const draftIn = (directory: RawPath): RawPath => join(directory, `.forkd-${randomBytes(6).toString("hex")}`);

/** Has make write under another name, which then replaces path. */
async function replace(path: RawPath, make: (draft: Buffer) => Promise<void>): Promise<void> {
  const draft = bytesOf(draftIn(dirname(path)));
  try {
    await make(draft);
    await rename(draft, bytesOf(path));
  } finally {
    await rm(draft, { force: true });
  }
}

export interface DownloadOptions {
  /** Also makes the links that lead out of the folder. A later write below one lands wherever the guest chose. */
  outsideLinks?: boolean;
}

/** Replaces a file or a link, and keeps a file's mode. A device, a pipe or the likes of /dev/stdout is written to. */
export async function receive(path: string, content: AsyncIterable<Uint8Array>, mode: number): Promise<void> {
  await mkdir(dirname(path), { recursive: true });
  const old = await lstat(path).catch(() => undefined);
  const stream = old?.isSymbolicLink() ? ["/dev", "/dev/fd", "/proc/self/fd"].includes(dirname(path)) : old && !old.isFile();
  await (stream ? writeFile(path, content) : saveFile(rawOf(path), content, old?.isFile() ? old.mode : mode));
}

/** The file appears whole or not at all. */
function saveFile(path: RawPath, content: AsyncIterable<Uint8Array>, mode: number): Promise<void> {
  return replace(path, async (draft) => {
    await writeFile(draft, content, { flag: "wx", mode: 0o600 });
    await chmod(draft, mode & 0o777);
  });
}

/** Gives the text by which the daemon knows a local directory again: its path with no links, even if it is missing. */
export async function nameForDaemon(directory: string): Promise<string> {
  const resolved = await realpath(directory).catch(unless("ENOENT"));
  return resolved ?? join(await nameForDaemon(dirname(resolve(directory))), basename(resolve(directory)));
}

/** Gives a handler that lets some errors pass, and throws the others. */
export const unless =
  (...codes: string[]) =>
  (error: Error & { code?: string }): undefined => {
    if (!codes.includes(error.code ?? "")) throw error;
  };

const outside = (root: RawPath, name: RawPath): ForkdError =>
  new ForkdError(`the sandbox sent the name ${JSON.stringify(textOf(name))}, which leads out of ${textOf(root)}`);

const resolveLinks = async (path: RawPath): Promise<RawPath> => rawOf(await realpath(bytesOf(path), asBytes));

const within = (root: RawPath, path: RawPath): boolean => join(path, sep).startsWith(join(root, sep));

/** Splits a name from a guest, and refuses one that leads out of root. */
export function partsOf(root: RawPath, name: RawPath): RawPath[] {
  const parts = name.split("/").filter((part) => part && part !== ".");
  if (name.startsWith("/") || parts.some((part) => part === ".." || part.includes(sep))) throw outside(root, name);
  return parts;
}

/** Makes and resolves all but the last part of a name, which callers never follow. The root itself gives undefined. */
async function inside(root: RawPath, name: RawPath): Promise<RawPath | undefined> {
  const parts = partsOf(root, name);
  const last = parts.pop();
  let folder = root;
  for (const part of parts) {
    await mkdir(bytesOf(join(folder, part))).catch(unless("EEXIST"));
    folder = await resolveLinks(join(folder, part));
    if (!within(root, folder)) throw outside(root, name);
  }
  return last && join(folder, last);
}

/** Judges a link that is to be made at path. There must be no link between root and path. */
export async function leadsOut(root: RawPath, path: RawPath, target: RawPath): Promise<boolean> {
  if (target === (await readlink(bytesOf(path), asBytes).then(rawOf, () => undefined))) return false;
  if (isAbsolute(target)) return true;
  let [at, named] = [dirname(path), false];
  for (const part of target.split("/").filter((part) => part && part !== ".")) {
    // After a name, which may yet become a link, ".." could lead anywhere.
    if (part.includes(sep) || (named && part === "..")) return true;
    named = part !== "..";
    const next = join(at, part);
    at = await resolveLinks(next).catch(() => next);
    if (!within(root, at)) return true;
  }
  return false;
}

export async function* contentOf(archive: FileHandle, { start, size }: Member): AsyncGenerator<Uint8Array, void> {
  const step = 1 << 20;
  for (let at = 0; at < size; at += step) {
    yield (await archive.read({ buffer: Buffer.alloc(Math.min(step, size - at)), position: start + at })).buffer;
  }
}

async function extract(archive: FileHandle, member: Member, path: RawPath): Promise<void> {
  if (member.type === types.folder) await mkdir(bytesOf(path), { mode: member.mode | 0o700, recursive: true });
  if (member.type === types.link) await replace(path, (draft) => symlink(bytesOf(member.target), draft));
  if (member.type === types.file) await saveFile(path, contentOf(archive, member), member.mode);
}

/** Calls use once all of a tar is in a temporary file. */
export async function withArchive<T>(tar: AsyncIterable<Uint8Array>, use: (archive: FileHandle, all: Member[]) => Promise<T>): Promise<T> {
  const scratch = await mkdtemp(join(tmpdir(), "forkd-"));
  let archive: FileHandle | undefined;
  try {
    archive = await open(join(scratch, "tar"), "w+");
    await writeFile(archive, tar);
    return await use(archive, await members(archive));
  } finally {
    await archive?.close();
    await rm(scratch, { recursive: true });
  }
}

/** Extracts a tar. One that breaks off changes nothing. */
export function unpack(tar: AsyncIterable<Uint8Array>, folder: string, { outsideLinks }: DownloadOptions): Promise<void> {
  return withArchive(tar, async (archive, all) => {
    for (const member of all) partsOf(rawOf(folder), member.name);
    await mkdir(folder, { recursive: true });
    const root = await resolveLinks(rawOf(folder));
    const refused: string[] = [];
    for (const member of all) {
      const path = await inside(root, member.name);
      if (!path) continue;
      if (member.type === types.link && !outsideLinks && (await leadsOut(root, path, member.target))) refused.push(textOf(member.name));
      else await extract(archive, member, path);
    }
    reportRefused(textOf(root), refused);
  });
}

/** Throws if any links were left out. */
export function reportRefused(directory: string, links: string[]): void {
  if (links.length) {
    throw new ForkdError(`left out the links that lead out of ${directory}: ${JSON.stringify(links)} (if you trust the sandbox, pass outsideLinks)`);
  }
}
