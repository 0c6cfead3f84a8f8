from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ._output import CommandResult, EvalResult


class ForkdError(RuntimeError):
    """The base of this package's errors."""


class UnreachableError(ForkdError):
    """The daemon couldn't be found, started or reached, or its reply broke off."""


class ControllerError(ForkdError):
    """The daemon refused a call or failed at it. `code` is its stable word for why."""

    def __init__(self, status: int, body: Any, url: str) -> None:
        super().__init__(status, body, url)
        self.status, self.body, self.url = status, body, url
        self.code: str = body.get("code", "") if isinstance(body, dict) else ""

    def __str__(self) -> str:
        if self.code:
            return f"{self.body.get('error')} ({self.code})"
        return f"{self.url} answered {self.status}, and not as a forkd daemon does: {str(self.body)[:200]}"


class InvalidRequestError(ControllerError):
    """An argument is wrong, too large or unsupported."""


class UnauthorizedError(ControllerError):
    """The token is missing or wrong."""


class ForbiddenError(ControllerError):
    """The token doesn't allow this."""


class NotFoundError(ControllerError):
    """There is no such sandbox, snapshot, workspace, process or file."""


class ConflictError(ControllerError):
    """The name is taken, or the object's state doesn't allow this."""


class NotRunningError(ConflictError):
    """The sandbox is suspended, has failed, or ended during the call."""


class ApplyConflictError(ConflictError):
    """Files changed both in the sandbox and in the local directory, so nothing was applied."""

    def __init__(self, directory: str, paths: list[str]) -> None:
        message = (
            f"nothing was applied, because these changed both in the sandbox and in {directory}: {paths}; "
            "pass force=True to take the sandbox's versions"
        )
        super().__init__(409, {"error": message, "code": "conflict"}, "")
        self.args = (directory, paths)  # pickle passes these to __init__
        self.directory, self.paths = directory, paths


class CapacityError(ControllerError):
    """There is no room for more sandboxes or data."""


class BuildError(ControllerError):
    """A step of a build failed."""


class GuestError(ControllerError):
    """The guest failed, or didn't answer in time."""


class CommandError(ForkdError):
    """A command ended with a status other than 0."""

    def __init__(self, result: CommandResult) -> None:
        super().__init__(result)
        self.result = result

    def __str__(self) -> str:
        how = "timed out" if self.result.timed_out else f"exited with {self.result.exit_code}"
        return f"the command {how}\n{(self.result.stderr or self.result.stdout)[-2000:]}".rstrip()


class EvalError(ForkdError):
    """Python in the sandbox raised an exception, or was stopped."""

    def __init__(self, result: EvalResult) -> None:
        super().__init__(result)
        self.result = result

    def __str__(self) -> str:
        return self.result.error or f"the code exited with {self.result.exit_code}"


_KINDS: dict[str, tuple[type[ControllerError], int]] = {
    "invalid_request": (InvalidRequestError, 400),
    "invalid_tag": (InvalidRequestError, 400),
    "bad_image": (InvalidRequestError, 400),
    "bad_kernel": (InvalidRequestError, 400),
    "bad_pack": (InvalidRequestError, 400),
    "unsupported": (InvalidRequestError, 400),
    "too_large": (InvalidRequestError, 413),
    "no_python": (InvalidRequestError, 422),
    "unauthorized": (UnauthorizedError, 401),
    "forbidden": (ForbiddenError, 403),
    "not_found": (NotFoundError, 404),
    "conflict": (ConflictError, 409),
    "corrupt_snapshot": (ConflictError, 409),
    "incompatible_snapshot": (ConflictError, 409),
    "agent_too_old": (ConflictError, 409),
    "sandbox_not_running": (NotRunningError, 409),
    "capacity": (CapacityError, 429),
    "no_space": (CapacityError, 507),
    "build_failed": (BuildError, 422),
    "guest_error": (GuestError, 502),
    "timeout": (GuestError, 504),
}


def failure(body: Any, url: str, status: int | None = None) -> ControllerError:
    """Types a failure by its code. One that ends a stream has no status of its own."""
    code = str(body.get("code")) if isinstance(body, dict) else ""
    kind, usual = _KINDS.get(code, (ControllerError, 500))
    return kind(status or usual, body, url)
