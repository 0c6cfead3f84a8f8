// A file's name is bytes, and need not be UTF-8. Node would damage such a name if it decoded it.

/** A path with one character for each of its bytes. node:path can join these, and node:fs takes them through bytesOf. */
export type RawPath = string;

/** Makes a call of node:fs give names as bytes. */
export const asBytes = { encoding: "buffer" } as const;

export const rawOf = (path: string | Uint8Array): RawPath => Buffer.from(path).toString("latin1");

/** @internal */
export const bytesOf = (path: RawPath): Buffer => Buffer.from(path, "latin1");

/** Gives a path as text for a message. */
export const textOf = (path: RawPath): string => bytesOf(path).toString();
