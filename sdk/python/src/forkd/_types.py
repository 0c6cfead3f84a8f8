"""The daemon's JSON, as /openapi.json describes it. A reply may have more fields than are named here."""

from typing import Any, Literal, TypedDict

BranchMode = Literal["full", "diff", "live"]
OnTimeout = Literal["kill", "suspend", "auto"]


class ExtraOptions(TypedDict, total=False):
    """The create options that Controller.spawn_sandboxes takes only by name."""

    ttl_secs: int
    deadline_unix: int
    on_timeout: OnTimeout
    env: dict[str, str]
    labels: dict[str, str]
    network: dict[str, Any]
    volumes: list[dict[str, Any]]
    cpu_limit: float
    cold: bool


class CreateOptions(ExtraOptions, total=False):
    per_child_netns: bool
    memory_limit_mib: int
    prewarm: bool
    live_fork: bool
    hugepages: bool


class CommandOptions(TypedDict, total=False):
    env: dict[str, str]
    cwd: str
    user: str


class BuildOptions(TypedDict, total=False):
    """Paths are absolute, and are on the daemon's host."""

    replace: bool
    image: str
    registry_auth: dict[str, str]
    extra: list[str]
    size_mib: int
    rootfs: str
    cold: bool
    kernel: str
    mem_size_mib: int
    vcpus: int
    env: dict[str, str]
    steps: list[dict[str, Any]]
    preload: list[str]
    start: str
    entrypoint: bool
    ready: str
    network: dict[str, Any]
    trust_host_cas: bool
    boot_wait_secs: float
    exec_timeout_secs: float


class _SandboxNotes(CreateOptions, total=False):
    expires_at_unix: int
    forked_from: str
    workspace: str
    failure: str
    hold: str
    hold_cause: str
    warning: str
    jail: list[str]


class SandboxInfo(_SandboxNotes):
    id: str
    snapshot_tag: str
    created_at_unix: int
    pid: int
    netns: str | None
    guest_addr: str
    engine: str
    state: str


class _SnapshotNotes(TypedDict, total=False):
    warning: str
    source: str
    branched_from: str
    pause_ms: float


class Snapshot(_SnapshotNotes):
    tag: str
    dir: str
    created_at_unix: int
    status: str
    bootable: bool
    engine: str
    vcpus: int
    mem_size_mib: int
    content_hash: str
    parent_tag: str | None
    parent_content_hash: str | None
    chain_depth: int
    ancestors: list[str]
    dependents: list[str]
    own_bytes: int
    shared_bytes: int
    memory_logical_bytes: int
    memory_physical_bytes: int
    disk_logical_bytes: int
    disk_physical_bytes: int
    vmstate_bytes: int


class _WorkspaceNotes(TypedDict, total=False):
    warning: str


class Workspace(_WorkspaceNotes):
    id: str
    name: str
    source_snapshot_tag: str
    current_state_tag: str | None
    status: str
    live_sandbox_id: str | None
    created_at_unix: int
    last_active_unix: int


class _Link(TypedDict, total=False):
    target: str


class FileInfo(_Link):
    name: str
    path: str
    type: str
    size: int
    mode: int
    uid: int
    gid: int
    modified_at_unix: int


class _Ended(TypedDict, total=False):
    exit: dict[str, Any]


class ProcessInfo(_Ended):
    pid: int
    args: list[str]
    pty: bool
    started_at_unix: int


class Changes(TypedDict):
    """Absolute paths, in order. A folder's ends with a slash."""

    added: list[str]
    modified: list[str]
    deleted: list[str]
