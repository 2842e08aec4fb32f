"""What the miles, verl and SkyRL adapters read: their `trialflow` settings, and a dataset's row."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ._async_client import AsyncClient
from ._credit import CreditMode, credit_mode
from ._results import Json
from ._rows import row_keys

SETTINGS = ("url", "request", "credit_mode", "bridge_host", "from_row")


@dataclass(frozen=True)
class Settings:
    url: str | None
    request: Json
    credit_mode: CreditMode
    bridge_host: str | None
    from_row: tuple[str, ...] = ()

    @property
    def client(self) -> AsyncClient:
        return _client(self.url)


@functools.cache
def _client(url: str | None) -> AsyncClient:
    # Shared, because a client waits out an outage only at an address that it has seen answer.
    return AsyncClient(url)


def read_settings(given: object, known: Sequence[str] = SETTINGS) -> Settings:
    values = _mapping("trialflow", given)
    if unknown := [key for key in values if key not in known]:
        raise ValueError(f"There is no setting trialflow.{unknown[0]}. The settings are: {', '.join(known)}.")
    for name in ("url", "bridge_host"):
        if not isinstance(values.get(name), str | None):
            raise ValueError(f"trialflow.{name} must be text.")
    request = _mapping("trialflow.request", values.get("request"))
    for name in ("agent", "policy", "limits"):
        if name in request and not isinstance(request[name], Mapping):
            raise ValueError(f"trialflow.request.{name} must be a mapping, not {request[name]!r}.")
    if "credit" in request and not isinstance(request["credit"], Mapping):
        # In YAML a bare `credit:` is null, which would train without credit and say nothing.
        raise ValueError("trialflow.request.credit must be a mapping. Write {} for the defaults.")
    mode = credit_mode(values.get("credit_mode", "localized"))
    if "credit_mode" in values and "credit" not in request:
        raise ValueError("trialflow.credit_mode has no effect unless trialflow.request.credit is set.")
    return Settings(
        values.get("url"), request, mode, values.get("bridge_host"), row_keys(values.get("from_row"))
    )


def _mapping(name: str, value: object) -> Json:
    if value is None:
        return {}
    if not isinstance(value, Mapping):
        raise ValueError(f"{name} must be a mapping, not a {type(value).__name__}.")
    return value


def row_fields(row: Json, task_keys: Sequence[str] = ("task", "instance_id")) -> dict[str, Any]:
    """The request's `task` and `tool_selection`. No more is sent on: a row can hold the gold patch."""
    places = [place for place in (row.get("extra_info"), row) if isinstance(place, Mapping)]

    def first(*keys: str) -> Any:
        # Parquet gives a row None for the columns that only other rows have.
        return next((place[key] for key in keys for place in places if place.get(key) is not None), None)

    task, tools = first(*task_keys), first("tool_selection")
    if not isinstance(task, str):
        raise ValueError(
            f"A row must name its task's folder in {' or '.join(task_keys)}, at its top or in extra_info. "
            f"This one has: {', '.join(str(key) for place in places for key in place) or 'nothing'}."
        )
    if isinstance(tools, str):
        raise ValueError(f'The tool_selection of "{task}" must be a list of names, not the text {tools!r}.')
    return (
        {"task": task} if tools is None or len(tools) == 0 else {"task": task, "tool_selection": list(tools)}
    )


def stand_in_reward(rewards: Sequence[float]) -> float:
    """For a masked row that must have a number: the one that leaves its group's mean where it is."""
    # Rounding could otherwise make a group of equal rewards look varied.
    return min(max(sum(rewards) / len(rewards), min(rewards)), max(rewards))
