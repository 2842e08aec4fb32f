"""Renders whole conversations with transformers, for compare.ts: reference.py VOCABULARY OUT TEMPLATE..."""

import json
import re
import sys
from contextlib import suppress
from itertools import takewhile
from operator import eq
from pathlib import Path

from tokenizers import AddedToken, Tokenizer
from transformers import PreTrainedTokenizerFast

CONTROL = re.compile(
    r"<\|[\w]+\|?>|<\w+\|>|<｜[^｜]+｜>|<(?:start|end)_of_\w+>|\[gMASK\]|<sop>|｜DSML｜"  # noqa: RUF001
    r"|</?(?:think|tool_call|tool_response|arg_key|arg_value)>"
)
# Stands in for each model's generation_config.json, which the templates come without.
STOPS = [
    "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|observation|>", "<|return|>", "<|call|>", "<end_of_turn>",
    "<turn|>", "<｜end▁of▁sentence｜>", "<|END_OF_TURN_TOKEN|>", "<end_of_utterance>",  # noqa: RUF001
    "<|end_of_msg|>", "<|tool_response>", "[e~[", "</assistant>", "<|eot|>",
    "<|content_model_end_sampling|>",
]  # fmt: skip
# DeepSeek V3's templates write the first only once in a conversation. trialflow writes it each time.
RESULTS, RESULT = "<｜tool▁outputs▁begin｜>", "<｜tool▁output▁begin｜>"  # noqa: RUF001
TEXTS = [
    '  déjà 漢字 😀 "q" \\ <b> & \'s\r\n\ttab \x1b[0m\n\n',
    "",
    "\ufefftotal 12\n-rw-r--r-- 1 root 4096 a.py\x1f\x85\n",
    "last",
]
PROPERTIES = {
    "command": {"type": "string", "description": "It's <run> & « shown »"},
    "timeout": {"type": "number", "default": 1.5, "minimum": 0},
    "quiet": {"type": "boolean", "default": False},
    "paths": {"type": "array", "items": {"type": "string", "enum": ["a", "it's"]}, "default": []},
    "env": {"type": "object", "properties": {}, "additionalProperties": False},
    "user": {"type": ["string", "null"], "default": None},
}
PARAMETERS = {"type": "object", "properties": PROPERTIES, "required": ["command"]}
TOOLS = [
    {"type": "function", "function": {"name": n, "description": "Runs it.", "parameters": PARAMETERS}}
    for n in ("bash", "sh")
]


def turns(mode, parallel, counts_on):
    for turn, text in enumerate(TEXTS):
        mark = f"MARK{turn}"
        if mode == "text":
            yield (
                mark,
                {"role": "assistant", "content": f"<think>\nhm\n</think>\n\n{mark}"},
                [{"role": "user", "content": text}],
            )
            continue
        ids = [
            f"functions.bash:{10 * turn * counts_on + i}" for i in range(2 if parallel and turn == 1 else 1)
        ]
        arguments = {
            "command": ["true", ' echo "a"\n', "null", "{}"][turn],
            "quiet": True,
            "timeout": 2,
            "paths": [mark],
        }
        calls = [
            {"id": id, "type": "function", "function": {"name": "bash", "arguments": arguments}} for id in ids
        ]
        results = [{"role": "tool", "tool_call_id": id, "content": text} for id in ids]
        results += [{"role": "user", "content": "Go on."}] * (text == TEXTS[-1])
        yield mark, {"role": "assistant", "content": mark, "tool_calls": calls}, results


def with_text_arguments(message):
    calls = [
        call | {"function": call["function"] | {"arguments": json.dumps(call["function"]["arguments"])}}
        for call in message.get("tool_calls", [])
    ]
    return message | {"tool_calls": calls} if calls else message


def conversation(tokenizer, stops, mode, options, system):
    tools = TOOLS if mode == "tools" else None
    opening = [{"role": "system", "content": "Be brief.\n"}] * system + [
        {"role": "user", "content": TEXTS[0]}
    ]

    def render(messages, prompts=True):
        for form in (messages, list(map(with_text_arguments, messages))):
            with suppress(Exception):
                return tokenizer.apply_chat_template(
                    form, tools=tools, add_generation_prompt=prompts, tokenize=False, **options
                )
        return ""

    def ending(text, mark, endings):
        at = text.rfind(mark)
        return min((i for i in (text.find(end, at) for end in endings) if at >= 0 and i >= 0), default=None)

    def sampled(reply, mark):
        """The ids that the model would sample after the prompt for this reply, with its stop token."""
        text = render([*opening, reply, *[{"role": "user", "content": "."}] * ("<|user|>" in stops)], False)
        # DeepSeek V3's template drops the calls of a reply with text, and never ends one with a single call.
        if (
            "tool_calls" in reply
            and RESULTS in tokenizer.chat_template
            and "quiet" not in text[len(prompt) :]
        ):
            text = render([*opening, reply | {"content": None}], False) + stops[0]
        end = ending(text, mark, stops)
        if end is None:
            return None
        whole = encode(text[:end]) + encode(text[end:])[:1]
        shared = len(list(takewhile(bool, map(eq, encode(prompt), whole))))
        unclosed = "<think>" in tokenizer.decode(encode(prompt)[shared:])
        return encode("</think>" * unclosed) + whole[shared:]

    def encode(text):
        return tokenizer(text, add_special_tokens=False).input_ids

    def encoded(text, start):
        """The ids from `start` on, cut from the encoding of the whole text."""
        whole = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
        return {
            "text": text[start:],
            "ids": [
                id
                for id, (_, end) in zip(whole.input_ids, whole.offset_mapping, strict=True)
                if end > start or start == 0
            ],
        }

    prompt, messages, done = render(opening), list(opening), []
    # Harmony takes one call at a time too, and ends a past reply in a token that is never sampled there.
    harmony = "<|call|>" in stops
    parallel = not harmony and "single tool-calls" not in tokenizer.chat_template
    # Kimi K2's first template numbers the calls of each reply from 0, whatever their ids.
    counts_on = "loop.index0|string" not in tokenizer.chat_template
    for mark, reply, observations in turns(mode, parallel, counts_on):
        messages += [reply, *observations]
        text = render(messages)
        # Mistral's templates refuse a user message straight after a result.
        if not text and len({message["role"] for message in observations}) > 1:
            break
        end = ending(text, mark, stops + ["<|end|>"] * harmony)
        if end and RESULTS in text[:end] and RESULTS not in text[end:]:
            text = text[:end] + re.sub(f"\n?{RESULT}", RESULTS + RESULT, text[end:], count=1)
        done.append(
            {
                "reply": reply,
                "observations": observations,
                "sampled": sampled(reply, mark),
                "tail": end and encoded(text, end),
            }
        )
    return {
        "mode": mode,
        "options": options,
        "opening": opening,
        "tools": tools,
        "prompt": encoded(prompt, 0) if prompt else None,
        "turns": done,
    }


def main(vocabulary, out, *templates):
    references = {}
    for path in templates:
        source = path.read_text()
        stops = [stop for stop in STOPS if stop in source]
        controls = sorted({*CONTROL.findall(source), *stops})
        if "<|observation|>" in stops:
            stops.append("<|user|>")
        if path.stem.startswith("phi") and "<|end|>" in source:
            stops.append("<|end|>")
        backend = Tokenizer.from_file(str(vocabulary / "tokenizer.json"))
        backend.add_tokens(
            [
                AddedToken(token, normalized=False, special="|" in token or token in stops)
                for token in controls
            ]
        )
        tokenizer = PreTrainedTokenizerFast(
            tokenizer_object=backend, bos_token="<bos>", eos_token="<eos>", chat_template=source
        )
        tokenizer.save_pretrained(out / path.stem)
        stops.append("<eos>")
        (out / path.stem / "generation_config.json").write_text(
            json.dumps({"eos_token_id": tokenizer.convert_tokens_to_ids(stops)})
        )
        system = "System role not supported" not in source
        variants = [
            ({}, system),
            ({}, False),
            *[({"enable_thinking": on, "thinking": on}, system) for on in (False, True)],
        ]
        references[path.stem] = [
            conversation(tokenizer, stops, mode, *variant)
            for mode in ("text", "tools")
            for variant in variants
        ]
    (out / "reference.json").write_text(json.dumps(references))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
