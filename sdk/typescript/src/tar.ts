// As much of the pax format as the daemon uses.
import { createReadStream } from "node:fs";
import { type FileHandle, lstat, readdir, readlink } from "node:fs/promises";
import { join } from "node:path";
import { ForkdError } from "./errors.js";
import { asBytes, bytesOf, type RawPath, rawOf } from "./rawpath.js";

const block = 512;
const maxRecords = 1 << 20;
const padding = (size: number): number => (block - (size % block)) % block;

export const types = { file: "0", link: "2", folder: "5", records: "x" };

export interface Member {
  type: string;
  name: RawPath;
  target: RawPath;
  mode: number;
  size: number;
  /** Where its content is in the archive. */
  start: number;
}

/** The sum of a header's bytes, with spaces in the place of the sum itself. */
const checksum = (header: Uint8Array): number => header.reduce((sum, byte, i) => sum + (i >= 148 && i < 156 ? 32 : byte), 0);

function header(type: string, mode: number, size: number): Uint8Array {
  const fields = Buffer.alloc(block);
  fields.write(mode.toString(8), 100);
  fields.write(size.toString(8), 124);
  fields.write(type, 156);
  fields.write("ustar\x0000", 257);
  fields.write(checksum(fields).toString(8), 148);
  return fields;
}

/** A record starts with its length, which counts its own digits. */
function record([key, value]: [string, RawPath | number]): string {
  const rest = ` ${key}=${value}\n`;
  const size = rest.length;
  return size + String(size + String(size).length).length + rest;
}

/** Yields a folder's content as a tar. Sockets, pipes and devices are left out. */
export async function* pack(root: RawPath, folder: RawPath = ""): AsyncGenerator<Uint8Array, void> {
  for (const entry of await readdir(bytesOf(join(root, folder)), asBytes)) {
    const name = join(folder, rawOf(entry));
    const path = bytesOf(join(root, name));
    const info = await lstat(path);
    const type = info.isFile() ? types.file : info.isDirectory() ? types.folder : info.isSymbolicLink() && types.link;
    if (!type) continue;
    const size = type === types.file ? info.size : 0;
    const link = type === types.link && { linkpath: rawOf(await readlink(path, asBytes)) };
    const fields = { path: name, size, mtime: Math.floor(info.mtimeMs / 1000), ...link };
    const records = bytesOf(Object.entries(fields).map(record).join(""));
    yield Buffer.concat([header(types.records, 0, records.length), records, Buffer.alloc(padding(records.length)), header(type, info.mode & 0o777, 0)]);
    if (size) {
      const content = createReadStream(path, { end: size - 1 });
      yield* content;
      if (content.bytesRead < size) throw new ForkdError(`${path} shrank while it was read: try again`);
      yield Buffer.alloc(padding(size));
    }
    if (type === types.folder) yield* pack(root, name);
  }
  if (!folder) yield Buffer.alloc(2 * block);
}

const malformed = (why: string): ForkdError => new ForkdError(`the sandbox sent a bad tar: ${why}`);

function parseRecords(data: Buffer): Map<string, string> {
  const records = new Map<string, string>();
  for (let at = 0; at < data.length; ) {
    const length = Number.parseInt(data.toString("latin1", at, at + 8), 10);
    const [, key, value] = /^\d+ ([^=]+)=(.*)\n$/s.exec(data.toString("latin1", at, at + length)) ?? [];
    if (!key || value === undefined) throw malformed("a record is damaged");
    records.set(key, value);
    at += length;
  }
  return records;
}

/** Lists the members of a whole archive, which a hostile guest may have written. */
export async function members(archive: FileHandle): Promise<Member[]> {
  const read = async (at: number, size: number): Promise<Buffer> => {
    const { buffer, bytesRead } = await archive.read(Buffer.alloc(size), 0, size, at);
    if (bytesRead < size) throw malformed("it ends early");
    return buffer;
  };
  const all: Member[] = [];
  let records = new Map<string, string>();
  for (let start = block; ; start += block) {
    const fields = await read(start - block, block);
    if (!fields.some(Boolean)) return all;
    const text = (at: number, size: number): string => fields.toString("latin1", at, at + size).replace(/\0.*/s, "");
    const octal = (at: number, size: number): number => Number.parseInt(text(at, size), 8);
    const [type, size] = [text(156, 1), Number(records.get("size") ?? octal(124, 12))];
    if (octal(148, 8) !== checksum(fields) || !Number.isSafeInteger(size) || size < 0) throw malformed("a header is damaged");
    if (type === types.records) {
      if (size > maxRecords) throw malformed("a header is too large");
      records = parseRecords(await read(start, size));
    } else {
      const name = records.get("path") ?? [text(345, 155), text(0, 100)].filter(Boolean).join("/");
      all.push({ type, name, target: records.get("linkpath") ?? text(157, 100), mode: octal(100, 8) & 0o777, size, start });
      records = new Map();
    }
    start += size + padding(size);
  }
}
