import { open, stat } from "node:fs/promises";
import { NotFoundError } from "./errors.js";
import { type DownloadOptions, nameForDaemon, receive, unpack } from "./local.js";
import { rawOf } from "./rawpath.js";
import { type Content, collect, decoder, type Session } from "./session.js";
import { pack } from "./tar.js";
import type { FileInfo } from "./types.js";

export interface FileOptions {
  /** Permissions, such as 0o755. By default, an old file keeps its own. */
  mode?: number;
  /** The owner; the image's user by default. */
  user?: string;
}

/** The files of a sandbox. A relative path starts from the image's working folder. */
export class Files {
  readonly #session: Session;
  readonly #sandboxPath: string;
  readonly #path: string;

  constructor(session: Session, sandboxPath: string) {
    this.#session = session;
    this.#sandboxPath = sandboxPath;
    this.#path = `${sandboxPath}/files`;
  }

  /** Gives a file as UTF-8 text. */
  async read(path: string): Promise<string> {
    return decoder().decode(await this.readBytes(path));
  }

  readBytes(path: string): Promise<Uint8Array> {
    return collect(this.readStream(path));
  }

  readStream(path: string): AsyncGenerator<Uint8Array, void> {
    return this.#session.stream("GET", this.#path, { query: { path } });
  }

  /** Replaces a file, and makes the folders above it. If the upload breaks off, the old file stays. */
  async write(path: string, content: Content, { mode, user }: FileOptions = {}): Promise<FileInfo> {
    if (content === undefined || content === null) throw new TypeError(`the content for ${path} is ${content}: give "" to empty it`);
    return this.#session.call("PUT", this.#path, { content, query: { path, user, mode: mode?.toString(8) } });
  }

  stat(path: string, { follow = true }: { follow?: boolean } = {}): Promise<FileInfo> {
    return this.#session.call("GET", `${this.#path}/stat`, { query: { path, follow } });
  }

  async exists(path: string): Promise<boolean> {
    try {
      return !!(await this.stat(path));
    } catch (error) {
      if (!(error instanceof NotFoundError)) throw error;
      await this.#session.call("GET", this.#sandboxPath); // throws if it is the sandbox that has gone
      return false;
    }
  }

  list(path: string): Promise<FileInfo[]> {
    return this.#session.call("GET", `${this.#path}/list`, { query: { path } });
  }

  /** Makes a folder and those above it. */
  mkdir(path: string, { mode, user }: FileOptions = {}): Promise<FileInfo> {
    return this.#session.call("POST", `${this.#path}/mkdir`, { query: { path, user, mode: mode?.toString(8) } });
  }

  move(from: string, to: string): Promise<FileInfo> {
    return this.#session.call("POST", `${this.#path}/move`, { body: { from, to } });
  }

  remove(path: string, { recursive }: { recursive?: boolean } = {}): Promise<void> {
    return this.#session.call("DELETE", this.#path, { query: { path, recursive } });
  }

  /**
   * Makes path a copy of a local file or directory. Other files that are in the directory already stay.
   * The files of a directory become the starting point from which applyChanges and patch find changes.
   */
  async upload(local: string, path: string, { user }: Pick<FileOptions, "user"> = {}): Promise<void> {
    const info = await stat(local);
    if (info.isDirectory()) {
      const query = { path, user, local: await nameForDaemon(local) };
      return this.#session.call("PUT", `${this.#sandboxPath}/changes/base`, { content: pack(rawOf(local)), query });
    }
    const file = await open(local);
    try {
      await this.write(path, file.createReadStream(), { mode: info.mode & 0o777, user });
    } finally {
      await file.close();
    }
  }

  /** Is upload, the other way. A file replaces a link at local. Links that lead out of a folder are left out, and then named in an error. */
  async download(path: string, local: string, options: DownloadOptions = {}): Promise<void> {
    const { type, mode } = await this.stat(path);
    if (type === "dir") return unpack(this.#session.stream("GET", `${this.#path}/tar`, { query: { path } }), local, options);
    await receive(local, this.readStream(path), mode);
  }
}
