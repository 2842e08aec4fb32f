"""Reads requests and answers with an engine's own classes. Usage: engine_classes.py ENGINE <JSON >JSON"""

import contextlib
import dataclasses
import json
import sys
from pathlib import Path
from typing import Any

from pydantic import BaseModel, TypeAdapter

Json = dict[str, Any]


def extras(value: Any) -> list[str]:
    """The fields that the classes let through without knowing them."""
    if isinstance(value, list):
        return [name for item in value for name in extras(item)]
    if not isinstance(value, BaseModel):
        return []
    return [*(value.model_extra or {}), *extras(list(vars(value).values()))]


class Vllm:
    def __init__(self) -> None:
        from vllm.entrypoints.openai.completion import protocol
        from vllm.entrypoints.serve.engine.protocol import ModelList

        self.protocol, self.model_list = protocol, ModelList

    def request(self, body: Json) -> Json:
        request = self.protocol.CompletionRequest.model_validate(body)
        # As a model's generation config may have them.
        defaults = {"temperature": 0.6, "top_p": 0.9, "top_k": 20, "min_p": 0.1, "repetition_penalty": 1.1}
        defaults |= {"presence_penalty": 1.5, "frequency_penalty": 0.5}
        params = request.to_sampling_params(request.max_tokens, defaults)
        names = [*defaults, "seed", "max_tokens", "min_tokens"]
        return {"unknown": extras(request), **{name: getattr(params, name) for name in names}}

    def unknown(self, reply: Json, pages: Json) -> list[str]:
        response = self.protocol.CompletionResponse.model_validate(reply)
        return extras([response, self.model_list.model_validate(pages["/v1/models"])])


class Sglang:
    def __init__(self) -> None:
        from sglang.srt.managers import io_struct

        self.io = io_struct

    def request(self, body: Json) -> Json:
        request = TypeAdapter(self.io.GenerateReqInput).validate_python(body)
        request.normalize_batch_and_arguments()
        params = self.io.SamplingParams(**request.sampling_params)
        params.verify(vocab_size=1000)
        known = {field.name for field in dataclasses.fields(request)}
        names = {"seed": "sampling_seed", "max_tokens": "max_new_tokens", "min_tokens": "min_new_tokens"}
        return {
            "unknown": [name for name in body if name not in known],
            "lora_path": request.lora_path,
            **{ours: getattr(params, theirs) for ours, theirs in names.items()},
        }

    def unknown(self, reply: Json, pages: Json) -> list[str]:
        """Its answers are plain dictionaries, so their keys are looked for in the code that fills them."""
        managers = Path(self.io.__file__).parent
        files = [*managers.glob("*.py"), *managers.parent.glob("arg_groups/**/*.py")]
        files += [managers.parent / "server_args.py", managers.parent / "entrypoints/openai/protocol.py"]
        source = "".join(file.read_text() for file in files)
        meta = reply["meta_info"]
        keys = [
            *reply,
            *meta,
            *meta["finish_reason"],
            *pages["/server_info"],
            *pages["/v1/models"]["data"][0],
        ]
        return [key for key in keys if f'"{key}"' not in source and f"    {key}: " not in source]


def read(engine: Vllm | Sglang, body: Json) -> Json:
    try:
        return engine.request(body)
    except Exception as error:
        return {"refused": f"{type(error).__name__}: {error}"}


given = json.load(sys.stdin)
# The engines log to standard output.
with contextlib.redirect_stdout(sys.stderr):
    engine = {"vllm": Vllm, "sglang": Sglang}[sys.argv[1]]()
    requests = [read(engine, body) for body in given["requests"]]
    unknown = [name for reply in given["replies"] for name in engine.unknown(reply, given["pages"])]
json.dump({"requests": requests, "unknown": unknown}, sys.stdout)
