"""The engine behind miles's session server, which plays the scripts of a `Player`."""

import json

from player import Refusal, packed, routing
from scripted import END
from support import Server


def message_of(ids):
    text = bytes(id for id in ids if id != END).decode()
    if not text.startswith("<tool_call>"):
        return {"role": "assistant", "content": text}
    call = json.loads(text.split("\n")[1])
    function = {"name": call["name"], "arguments": json.dumps(call["arguments"])}
    return {
        "role": "assistant",
        "content": "",
        "tool_calls": [{"id": "call_0", "type": "function", "function": function}],
    }


class Router(Server):
    """SGLang's router, with the fields that miles's fork adds to a chat completion."""

    def __init__(self, player):
        self.asked = []
        self.miscount = 0
        self._player = player
        super().__init__(self._answer)

    def _answer(self, _method, path, headers, body):
        if path != "/v1/chat/completions":
            return 200, {"workers": [], "urls": []}
        asked = json.loads(body)
        self.asked.append(asked)
        prompt = asked["input_ids"]
        try:
            ids, finish_reason = self._player.reply(headers["x-session-id"], prompt, asked["max_tokens"])
        except Refusal:
            return 401, {"error": {"message": "scripted"}}
        rows = routing(len(prompt) + len(ids) - 1)[asked.get("routed_experts_start_len", 0) :]
        choice = {
            "message": message_of(ids),
            "finish_reason": finish_reason,
            "meta_info": {
                "output_token_logprobs": [[-0.5, id, None] for id in ids],
                "completion_tokens": len(ids),
                "routed_experts": packed(rows),
            },
        }
        return 200, {
            "choices": [choice],
            "usage": {"prompt_tokens": len(prompt) + self.miscount, "completion_tokens": len(ids)},
        }
