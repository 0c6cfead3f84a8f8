import { type ApplyOptions, apply, isMissingOrEmpty, resolveDirectory } from "./apply.js";
import { Commands } from "./commands.js";
import { Controller } from "./controller.js";
import { ForkdError, NotFoundError } from "./errors.js";
import { Family, settle } from "./family.js";
import { Files } from "./files.js";
import { type DownloadOptions, nameForDaemon, reportRefused } from "./local.js";
import { type Display, type EvalResult, evalResult, type Listeners } from "./output.js";
import { textOf } from "./rawpath.js";
import { collect, decoder, type Session } from "./session.js";
import type { BranchOptions, Changes, CreateOptions, OnTimeout, Pong, ProxyInfo, SandboxInfo, Snapshot } from "./types.js";
import { route } from "./wire.js";

export interface PatchOptions extends DownloadOptions {
  /** A snapshot to compare with, in place of the fork or the last rollback. */
  since?: string | Snapshot;
  /** The directory that the diff is for, whose uploads count as the starting point. By default, the working directory. */
  local?: string;
}

export interface SandboxOptions extends CreateOptions {
  /** By default, a new Controller with no options. */
  controller?: Controller;
}

export interface EvalOptions extends Listeners {
  /** Interrupt it after this long. */
  timeoutSecs?: number;
  onDisplay?: (display: Display) => unknown;
}

/** Disposing of the list kills its forks sooner than their parent's scope would. */
export type Forks = [Sandbox, ...Sandbox[]] & AsyncDisposable;

/** Higher is better, and true counts as 1. false, null, undefined and NaN rule a variant out. */
export type Score = number | boolean | null | undefined;

/** The fork that won, still running, with the variant that it tried. */
export interface Best<V> {
  sandbox: Sandbox;
  variant: V;
  score: number;
}

/** A loopback port of the daemon's host, which leads to port in the guest. */
export interface Forward {
  port: number;
  host: string;
  hostPort: number;
  url: string;
}

const tagOf = (snapshot: string | Snapshot): string => (typeof snapshot === "string" ? snapshot : snapshot.tag);

/** A running machine. The end of its scope, by `await using` or Sandbox.with, kills it, its forks and theirs. */
export class Sandbox implements AsyncDisposable {
  readonly commands: Commands;
  readonly files: Files;
  readonly #session: Session;
  readonly #path: string;
  readonly #family: Family;

  private constructor(
    readonly controller: Controller,
    readonly id: string,
    parent?: Sandbox,
  ) {
    this.#session = controller.session;
    this.#path = route("sandboxes", id);
    this.#family = new Family(() => this.kill(), parent ? parent.#family : undefined);
    this.commands = new Commands(this.#session, this.#path);
    this.files = new Files(this.#session, this.#path);
  }

  /** Forks a snapshot. */
  static async create(tag = "python", { controller = new Controller(), ...options }: SandboxOptions = {}): Promise<Sandbox> {
    const [{ id }] = (await controller.spawnSandboxes(tag, 1, options)) as [SandboxInfo];
    return new Sandbox(controller, id);
  }

  /** Is create, with a function as the scope. What the function throws comes before a failure to clean up. */
  static async with<T>(tag: string, use: (sandbox: Sandbox) => T | Promise<T>, options?: SandboxOptions): Promise<T> {
    const sandbox = await Sandbox.create(tag, options);
    const result = await Sandbox.#orEnd([sandbox], async () => use(sandbox));
    await sandbox.#family.end();
    return result;
  }

  /** Returns a handle on a sandbox that exists. It is kept: a scope kills only the forks made through it. */
  static async connect(id: string, { controller = new Controller() }: Pick<SandboxOptions, "controller"> = {}): Promise<Sandbox> {
    return new Sandbox(controller, (await controller.getSandbox(id)).id).keep();
  }

  static #end(sandboxes: Sandbox[]): Promise<void> {
    return settle(sandboxes.map((sandbox) => sandbox.#family.end()));
  }

  static async #orEnd<T>(sandboxes: Sandbox[], work: () => Promise<T>): Promise<T> {
    try {
      return await work();
    } catch (error) {
      await Sandbox.#end(sandboxes).catch(() => {});
      throw error;
    }
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.#family.end();
  }

  /** Lets it outlive every scope, until it is killed or times out. */
  keep(): this {
    this.#family.disown();
    return this;
  }

  /** Ends it, if it hasn't ended. Its forks run on. */
  async kill(): Promise<void> {
    try {
      await this.controller.killSandbox(this.id);
    } catch (error) {
      if (!(error instanceof NotFoundError)) throw error;
    }
    this.#family.disown();
  }

  info(): Promise<SandboxInfo> {
    return this.controller.getSandbox(this.id);
  }

  ping(): Promise<Pong> {
    return this.controller.pingSandbox(this.id);
  }

  /** Gives the guest's console log. */
  async logs(): Promise<string> {
    return decoder().decode(await collect(this.#session.stream("GET", `${this.#path}/logs`)));
  }

  /** Sets how long it lasts with no call; 0 is for ever. */
  setTimeout(ttlSecs: number, onTimeout?: OnTimeout): Promise<SandboxInfo> {
    return this.controller.setTimeout(this.id, ttlSecs, onTimeout);
  }

  /** Stores it, and frees its memory and its process. */
  suspend(): Promise<SandboxInfo> {
    return this.controller.suspendSandbox(this.id);
  }

  resume(): Promise<SandboxInfo> {
    return this.controller.resumeSandbox(this.id);
  }

  /** Runs Python in the warm interpreter, whose globals persist. An exception there is in the result. */
  eval(code: string, { onStdout, onStderr, onDisplay, signal, ...options }: EvalOptions = {}): Promise<EvalResult> {
    const events = this.#session.events("POST", `${this.#path}/eval/stream`, "result", { body: { ...options, code }, signal });
    return evalResult(events, { onStdout, onStderr, onDisplay });
  }

  /** Raises KeyboardInterrupt in the eval that is running. */
  interrupt(): Promise<void> {
    return this.#session.call("POST", `${this.#path}/eval/interrupt`);
  }

  /** Makes n copies of it as it is now: memory, processes and disk. */
  async fork(n = 1, options?: CreateOptions): Promise<Forks> {
    const forking = this.controller.forkSandbox(this.id, n, options);
    const children = await this.#family.during(forking.then((all) => all.map(({ id }) => new Sandbox(this.controller, id, this))));
    return Object.defineProperty([...children], Symbol.asyncDispose, { value: () => Sandbox.#end(children) }) as Forks;
  }

  /**
   * Calls attempt for all variants at once, each in a fork of its own. The highest score wins, and of equals the
   * first. Every fork but the winner is killed; if an attempt throws, all are, and the error goes on.
   */
  async bestOf<V>(
    variants: Iterable<V>,
    attempt: (fork: Sandbox, variant: V) => Score | Promise<Score>,
    options?: CreateOptions,
  ): Promise<Best<V> | undefined> {
    const all = [...variants];
    const forks = all.length ? await this.fork(all.length, options) : [];
    const judge = async (sandbox: Sandbox, i: number): Promise<Best<V>> => {
      const variant = all[i] as V;
      const score = await attempt(sandbox, variant);
      return { sandbox, variant, score: score === false ? Number.NaN : Number(score ?? Number.NaN) };
    };
    return Sandbox.#orEnd(forks, async () => {
      const tried = await Promise.all(forks.map(judge));
      const [best] = tried.filter(({ score }) => !Number.isNaN(score)).sort((a, b) => b.score - a.score);
      await Sandbox.#end(forks.filter((fork) => fork !== best?.sandbox));
      return best;
    });
  }

  /** Saves it as a snapshot, which stays until Controller.deleteSnapshot. It runs on. */
  branch(tag?: string, options?: BranchOptions): Promise<Snapshot> {
    return this.controller.branchSandbox(this.id, tag, options);
  }

  /** Puts it back to a snapshot. It keeps its id and its options. */
  rollback(to: string | Snapshot): Promise<SandboxInfo> {
    return this.controller.rollbackSandbox(this.id, tagOf(to));
  }

  /** Lists what has changed below path since its fork or last rollback, or since a snapshot. */
  changes(path = "/", { since }: { since?: string | Snapshot } = {}): Promise<Changes> {
    return this.#session.call("GET", `${this.#path}/changes`, { query: { path, since: since && tagOf(since) } });
  }

  /**
   * Makes the changes below the directory path in a local directory, deletions included, and gives them.
   * A file that changed only locally stays. If any changed on both sides, it throws ApplyConflictError and changes
   * nothing, unless force is set. Links are treated as by files.download.
   */
  async applyChanges(path: string, local: string, { since, force, outsideLinks }: ApplyOptions = {}): Promise<Changes> {
    if ((await this.files.stat(path)).type !== "dir") throw new ForkdError(`${path} is not a directory in the sandbox: use files.download`);
    const root = await resolveDirectory(local);
    const pair = { path, local: textOf(root) };
    const empty = await isMissingOrEmpty(root);
    const bundle = this.#session.stream("GET", `${this.#path}/changes/bundle`, { query: { ...pair, empty, since: since && tagOf(since) } });
    const { changes, entries, refused } = await apply(bundle, root, { force, outsideLinks });
    if (entries.length) {
      // The changes are made. Without this record, a later apply may only report a conflict.
      await this.#session.call("POST", `${this.#path}/changes/applied`, { query: pair, body: { entries } }).catch(() => undefined);
    }
    reportRefused(local, refused);
    return changes;
  }

  /** Gives the changes below the directory path as a diff for git apply, without what .gitignore names. */
  async patch(path: string, { since, local = ".", outsideLinks }: PatchOptions = {}): Promise<Uint8Array> {
    const query = { path, local: await nameForDaemon(local), since: since && tagOf(since), outside_links: outsideLinks };
    return collect(this.#session.stream("GET", `${this.#path}/changes/patch`, { query }));
  }

  /** Opens a loopback port of the daemon's host, which leads to a port in the guest until the sandbox ends. */
  async forward(port: number): Promise<Forward> {
    const { address, hostPort } = await this.#session.call<{ address: string; hostPort: number }>("POST", `${this.#path}/ports`, { body: { port } });
    return { port, host: address.replace(/:\d+$/, ""), hostPort, url: `http://${address}` };
  }

  closeForward(port: number): Promise<void> {
    return this.#session.call("DELETE", `${this.#path}/ports/${encodeURIComponent(port)}`);
  }

  /** Says how any machine reaches an HTTP server in the guest, through the daemon. */
  proxy(port: number): Promise<ProxyInfo> {
    return this.#session.call("GET", `${this.#path}/ports/${encodeURIComponent(port)}/proxy`);
  }
}
