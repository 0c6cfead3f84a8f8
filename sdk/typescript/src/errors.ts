import type { CommandResult, EvalResult } from "./output.js";

/** The base of this package's errors. */
export class ForkdError extends Error {
  override name: string = this.constructor.name;
}

/** The daemon couldn't be found, started or reached, or its reply broke off. */
export class UnreachableError extends ForkdError {}

/** The daemon refused a call, or failed at it. */
export class ControllerError extends ForkdError {
  constructor(
    message: string,
    /** The daemon's stable word for why. It is empty if something else answered. */
    readonly code: string,
    readonly status: number,
  ) {
    super(message);
  }
}

/** An argument is wrong, too large or unsupported. */
export class InvalidRequestError extends ControllerError {}
/** The token is missing or wrong. */
export class UnauthorizedError extends ControllerError {}
/** The token doesn't allow this. */
export class ForbiddenError extends ControllerError {}
/** There is no such sandbox, snapshot, workspace, process or file. */
export class NotFoundError extends ControllerError {}
/** The name is taken, or the object's state doesn't allow this. */
export class ConflictError extends ControllerError {}
/** The sandbox is suspended, has failed, or ended during the call. */
export class NotRunningError extends ConflictError {}
/** Files changed both in the sandbox and in the local directory, so nothing was applied. */
export class ApplyConflictError extends ConflictError {
  constructor(
    readonly directory: string,
    readonly paths: string[],
  ) {
    const hint = "pass force to take the sandbox's versions";
    super(`nothing was applied, because these changed both in the sandbox and in ${directory}: ${JSON.stringify(paths)} (${hint})`, "conflict", 409);
  }
}
/** There is no room for more sandboxes or data. */
export class CapacityError extends ControllerError {}
/** A step of a build failed. */
export class BuildError extends ControllerError {}
/** The guest failed, or didn't answer in time. */
export class GuestError extends ControllerError {}

/** What check() throws for a command whose status isn't 0. */
export class CommandError extends ForkdError {
  constructor(readonly result: CommandResult) {
    const how = result.timedOut ? "timed out" : `exited with ${result.exitCode}`;
    super(`the command ${how}\n${(result.stderr || result.stdout).slice(-2000)}`.trimEnd());
  }
}

/** What check() throws for Python that raised an exception, or was stopped. */
// biome-ignore lint/suspicious/noShadowRestrictedNames: it is the name in the Python SDK, and nothing throws the global
export class EvalError extends ForkdError {
  constructor(readonly result: EvalResult) {
    super(result.error ?? `the code exited with ${result.exitCode}`);
  }
}
