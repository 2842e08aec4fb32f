class TrialflowError(Exception):
    """A call went wrong. A trial that goes wrong raises nothing: its result has the status "failed"."""


class InvalidRequestError(TrialflowError):
    """400 or 413. The message names what is wrong."""


class ContextOverflowError(InvalidRequestError):
    """The conversation does not fit the model. Shorten it, or submit."""


class AuthenticationError(TrialflowError):
    """401 or 403: the token is missing or wrong."""


class NotFoundError(TrialflowError):
    """404: there is no such task, trial, group or file."""


class ConflictError(TrialflowError):
    """409: the id belongs to a different request."""


class TrialEndedError(ConflictError):
    """A sandbox takes no more calls, because its agent has ended. Its `submit` gives the result."""


class UnavailableError(TrialflowError):
    """The gateway could not be reached, or kept saying to try later, until the client gave up."""


class BackstopError(TrialflowError, TimeoutError):
    """No result came within the backstop, so the client cancelled the trial or group."""


ERROR_BY_STATUS: dict[int, type[TrialflowError]] = {
    400: InvalidRequestError,
    401: AuthenticationError,
    403: AuthenticationError,
    404: NotFoundError,
    409: ConflictError,
    413: InvalidRequestError,
}
ERROR_BY_CODE: dict[str, type[Exception]] = {
    "context_length_exceeded": ContextOverflowError,
    "ended": TrialEndedError,
    "no_such_file": FileNotFoundError,
    "not_a_file": IsADirectoryError,
    "permission_denied": PermissionError,
}
