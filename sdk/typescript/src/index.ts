/// <reference lib="esnext.disposable" preserve="true" />

export type { ApplyOptions } from "./apply.js";
export type { Chunk, Command, Commands, Process, RunOptions, StartOptions } from "./commands.js";
export { Controller } from "./controller.js";
export * from "./errors.js";
export type { FileOptions, Files } from "./files.js";
export type { ControllerOptions } from "./find.js";
export type { DownloadOptions } from "./local.js";
export type { CommandResult, Display, EvalResult, Listeners } from "./output.js";
export { type Best, type EvalOptions, type Forks, type Forward, type PatchOptions, Sandbox, type SandboxOptions, type Score } from "./sandbox.js";
export type * from "./types.js";
