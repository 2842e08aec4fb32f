"""The client of trialflow: hand it a task and a policy endpoint, and get back a reward."""

from ._async_client import AsyncClient
from ._blocking_sandbox import Sandbox
from ._client import Client
from ._errors import (
    AuthenticationError,
    BackstopError,
    ConflictError,
    ContextOverflowError,
    InvalidRequestError,
    NotFoundError,
    TrialEndedError,
    TrialflowError,
    UnavailableError,
)
from ._results import (
    ChangedTests,
    Credit,
    CreditBlock,
    CreditScale,
    Failure,
    GroupMember,
    GroupResult,
    PendingGroup,
    PendingTrial,
    Program,
    Progress,
    TaskStep,
    ToolReward,
    TrialResult,
    Usage,
    WeightVersions,
)
from ._sandbox import AsyncSandbox, CommandResult
from ._tokens import CreditArrays, Tokens, WeightSpan

__all__ = [
    "AsyncClient",
    "AsyncSandbox",
    "AuthenticationError",
    "BackstopError",
    "ChangedTests",
    "Client",
    "CommandResult",
    "ConflictError",
    "ContextOverflowError",
    "Credit",
    "CreditArrays",
    "CreditBlock",
    "CreditScale",
    "Failure",
    "GroupMember",
    "GroupResult",
    "InvalidRequestError",
    "NotFoundError",
    "PendingGroup",
    "PendingTrial",
    "Program",
    "Progress",
    "Sandbox",
    "TaskStep",
    "Tokens",
    "ToolReward",
    "TrialEndedError",
    "TrialResult",
    "TrialflowError",
    "UnavailableError",
    "Usage",
    "WeightSpan",
    "WeightVersions",
]
