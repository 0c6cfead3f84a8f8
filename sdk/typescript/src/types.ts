// The daemon's JSON, which /openapi.json describes, with its field names in camelCase.

export type OnTimeout = "kill" | "suspend" | "auto";
export type BranchMode = "live" | "diff" | "full";

export interface Network {
  mode?: "public" | "none" | "allowlist";
  allow?: string[];
}

export interface Volume {
  /** An absolute path on the daemon's host. */
  hostPath: string;
  guestPath: string;
  readOnly?: boolean;
}

export interface CreateOptions {
  /** It times out when it has had no call for this long: an hour by default, and 0 for never. */
  ttlSecs?: number;
  /** It also times out at this time, even during a call. */
  deadlineUnix?: number;
  onTimeout?: OnTimeout;
  env?: Record<string, string>;
  labels?: Record<string, string>;
  network?: Network;
  volumes?: Volume[];
  memoryLimitMib?: number;
  cpuLimit?: number;
  perChildNetns?: boolean;
  /** Boot the snapshot's disk instead of restoring its memory. */
  cold?: boolean;
  liveFork?: boolean;
  prewarm?: boolean;
  hugepages?: boolean;
}

export interface SandboxInfo extends CreateOptions {
  id: string;
  snapshotTag: string;
  state: "running" | "suspended" | "failed";
  failure?: string;
  failureCause?: "lost" | "memory_limit" | "out_of_memory" | "guest_panic" | "stopped";
  /** Why it is held, if it is. It is still running, and goes on once the cause has gone. */
  hold?: string;
  holdCause?: "disk_full";
  warning?: string;
  forkedFrom?: string;
  workspace?: string;
  createdAtUnix: number;
  expiresAtUnix?: number;
  pid: number;
  netns: string | null;
  guestAddr: string;
  engine: string;
  jail?: string[];
  memSizeMib?: number;
  memoryPrivateBytes?: number;
  memorySharedBytes?: number;
}

export interface BranchOptions {
  mode?: BranchMode;
  /** With false, return once the source has resumed, while the status is still writing. */
  wait?: boolean;
  /** Move the tag if it exists. */
  replace?: boolean;
  /** Accepted and ignored: every branch syncs the guest's files. */
  sync?: boolean;
}

/** Give one of image, rootfs and parent. Paths are absolute, and are on the daemon's host. */
export interface BuildOptions {
  image?: string;
  rootfs?: string;
  /** A snapshot to build on top of. */
  parent?: string;
  replace?: boolean;
  registryAuth?: { username?: string; password?: string; identityToken?: string; registryToken?: string };
  extra?: string[];
  sizeMib?: number;
  memSizeMib?: number;
  vcpus?: number;
  kernel?: string;
  cold?: boolean;
  env?: Record<string, string>;
  steps?: ({ run: string } | { copy: { from: string; to: string } })[];
  preload?: string[];
  start?: string;
  entrypoint?: boolean;
  ready?: string;
  network?: Network;
  trustHostCas?: boolean;
  bootWaitSecs?: number;
  execTimeoutSecs?: number;
  onProgress?: (progress: Progress) => unknown;
  signal?: AbortSignal;
}

export interface Progress {
  step: string;
  done?: number;
  total?: number;
  log?: string;
}

export interface Snapshot {
  tag: string;
  status: "writing" | "ready" | "failed";
  bootable: boolean;
  /** It is the operator's, who shares it with this tenant. */
  shared?: boolean;
  warning?: string;
  dir: string;
  createdAtUnix: number;
  engine: string;
  source?: string;
  vcpus: number;
  memSizeMib: number;
  branchedFrom?: string;
  pauseMs?: number;
  contentHash: string;
  parentTag: string | null;
  parentContentHash: string | null;
  chainDepth: number;
  ancestors: string[];
  dependents: string[];
  ownBytes: number;
  sharedBytes: number;
  memoryLogicalBytes: number;
  memoryPhysicalBytes: number;
  diskLogicalBytes: number;
  diskPhysicalBytes: number;
  vmstateBytes: number;
}

export interface Workspace {
  id: string;
  name: string;
  status: "running" | "suspended" | "stale";
  /** That it is held, or that a resume had to start it afresh. */
  warning?: string;
  sourceSnapshotTag: string;
  currentStateTag: string | null;
  liveSandboxId: string | null;
  createdAtUnix: number;
  lastActiveUnix: number;
}

export interface CommandOptions {
  env?: Record<string, string>;
  cwd?: string;
  user?: string;
  /** Kill it and all its descendants after this long. */
  timeoutSecs?: number;
}

export interface Exit {
  /** 128 plus the number of a fatal signal; 124 after a timeout. */
  exitCode: number;
  timedOut: boolean;
}

export interface Output extends Exit {
  stdout: string;
  stderr: string;
  /** Whether any of it was left out. */
  truncated: boolean;
}

export interface EvalOutput extends Output {
  /** The repr of the last expression; null if there is none, or it is None. */
  result: string | null;
  /** The traceback, or why the code was stopped. */
  error: string | null;
}

export interface ProcessInfo {
  pid: number;
  args: string[];
  pty: boolean;
  startedAtUnix: number;
  /** Absent while it runs. */
  exit?: Exit;
}

export interface FileInfo {
  name: string;
  path: string;
  type: "file" | "dir" | "symlink" | "other";
  size: number;
  mode: number;
  uid: number;
  gid: number;
  modifiedAtUnix: number;
  /** Where a link points. */
  target?: string;
}

/** Absolute paths, in order. A folder's ends with a slash. */
export interface Changes {
  added: string[];
  modified: string[];
  deleted: string[];
}

/** The way to an HTTP or WebSocket server in a guest, through the daemon. */
export interface ProxyInfo {
  /** For a browser. It holds the key. */
  url: string;
  /** The Host header that leads from the daemon's address to the port. */
  host: string;
  /** For the header Forkd-Proxy-Key. */
  key: string;
}

export interface Pong {
  pong: boolean;
  pid: number;
}

export interface Version {
  version: string;
  api: string;
  engine: string;
  warning?: string;
}
