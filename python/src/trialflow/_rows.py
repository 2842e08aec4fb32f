"""The inputs that a dataset's row brings. It may hold the gold patch, so each must be asked for."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from ._results import Json

ROW_KEYS = ("instruction", "system_prompt", "env", "metadata", "prompt")


def row_keys(given: object) -> tuple[str, ...]:
    """Checks the setting `from_row`."""
    keys = [given] if isinstance(given, str) else given or ()
    if not isinstance(keys, Sequence) or any(key not in ROW_KEYS for key in keys):
        raise ValueError(f"from_row must be a list of some of {', '.join(ROW_KEYS)}, not {given!r}.")
    return tuple(keys)


def row_inputs(row: Json, keys: Sequence[str]) -> dict[str, Any]:
    """From the row's `extra_info`, else its `metadata`, else its top. None and empty text count as absent."""
    if not keys:
        return {}
    extra = _mapping(row.get("extra_info"))
    places = [place for place in (extra, _mapping(row.get("metadata")), row) if isinstance(place, Mapping)]

    def given(key: str) -> Any:
        values = (place.get(key) for place in places if key in keys)
        return next(
            (each for each in values if each is not None and not (isinstance(each, str) and not each)), None
        )

    inputs = _prompt(given("prompt")) | {key: given(key) for key in ROW_KEYS[:2] if given(key) is not None}
    if (env := _mapping(given("env"))) is not None:
        # Parquet gives each row the keys that only other rows have.
        inputs["env"] = {k: v for k, v in env.items() if v is not None} if isinstance(env, Mapping) else env
    own = _mapping(given("metadata"))
    if "metadata" in keys and (metadata := extra if own is None else own) is not None:
        inputs["metadata"] = metadata
    return inputs


def _mapping(value: Any) -> Any:
    """A detour through Parquet or CSV often leaves a nested object as JSON text."""
    return json.loads(value) if isinstance(value, str) and value.lstrip().startswith("{") else value


def _prompt(prompt: Any) -> dict[str, Any]:
    if prompt is None:
        return {}
    if isinstance(prompt, str):
        return {"instruction": prompt}
    roles = [message.get("role") if isinstance(message, Mapping) else None for message in prompt]
    if roles not in (["user"], ["system", "user"]):
        raise ValueError("A row's prompt must be text, or a user's message after at most a system message.")
    texts = [_text(message["content"]) for message in prompt]
    return dict(zip(("instruction", "system_prompt"), reversed(texts), strict=False))


def _text(content: Any) -> str:
    if isinstance(content, str):
        return content
    if any(not isinstance(part.get("text"), str) for part in content):
        raise ValueError("A row's prompt may hold only text.")
    return "".join(part["text"] for part in content)
