// What the page reads of the types in api/. Only tsc uses this file.

interface Sandbox {
  id: string;
  snapshot_tag: string;
  forked_from?: string;
  workspace?: string;
  created_at_unix: number;
  expires_at_unix?: number;
  engine: string;
  state: string;
  failure?: string;
  hold?: string;
  warning?: string;
  ttl_secs?: number;
  deadline_unix?: number;
  on_timeout?: string;
  env?: Record<string, string>;
  labels?: Record<string, string>;
  volumes?: { host_path: string; guest_path: string; read_only?: boolean }[];
  network?: { mode?: string; allow?: string[] };
  cold?: boolean;
  memory_limit_mib?: number;
  cpu_limit?: number;
  jail?: string[];
  mem_size_mib?: number;
  memory_private_bytes?: number;
  memory_shared_bytes?: number;
}

interface Snapshot {
  tag: string;
  created_at_unix: number;
  status: string;
  bootable: boolean;
  engine: string;
  warning?: string;
  source?: string;
  vcpus: number;
  mem_size_mib: number;
  shared?: boolean;
  branched_from?: string;
  pause_ms?: number;
  ancestors: string[] | null;
  own_bytes: number;
  shared_bytes: number;
  memory_physical_bytes: number;
  disk_physical_bytes: number;
}

interface Change {
  kind: string;
  at_unix_ms: number;
  id?: string;
  tag?: string;
  duration_ms?: number;
  sandbox?: Sandbox;
}

interface StreamEvent {
  type: string;
  change?: Change;
  process?: { pid: number };
  data?: string;
  exit?: { exit_code: number };
  error?: { error: string; code: string };
}

interface Host {
  sandboxes: number;
  max_sandboxes: number;
  memory_total_bytes: number;
  memory_available_bytes: number;
  disk_total_bytes: number;
  disk_available_bytes: number;
}

interface Tenant {
  name: string;
  sandboxes: number;
  snapshots: number;
  store_bytes: number;
  quota: { max_sandboxes: number; max_snapshots: number; max_store_mib: number; max_mem_size_mib: number };
}

interface Version {
  version: string;
  engine: string;
  warning?: string;
}

interface Engine {
  name: string;
  emulated: boolean;
  usable: boolean;
  detail: string;
}

interface Layer {
  name: string;
  in_force: boolean;
  detail: string;
}

interface Denial {
  protocol: string;
  target: string;
  name?: string;
  reason: string;
  count: number;
  at_unix: number;
}

type Changes = Record<"added" | "modified" | "deleted", string[] | null>;
