"""Two turns and an overflow through the makers' own client, which checks what the relay sends."""

import json
import subprocess
import sys

import anthropic
import openai

SCHEMA = {"type": "object", "properties": {"command": {"type": "string"}}}


def chat(history, streamed):
    api = openai.OpenAI(max_retries=0).chat.completions
    tool = {"type": "function", "function": {"name": "bash", "parameters": SCHEMA, "strict": True}}
    asked = {"model": "theirs", "messages": history, "tools": [tool], "temperature": 0.1, "max_tokens": 1}
    if streamed:
        with api.stream(**asked, stream_options={"include_usage": True}) as stream:
            whole = stream.get_final_completion()
    else:
        whole = api.create(**asked)
    message = whole.choices[0].message
    history.append(message.model_dump())
    for call in message.tool_calls or []:
        history.append(
            {"role": "tool", "tool_call_id": call.id, "content": run(json.loads(call.function.arguments))}
        )
    return message.content, message.reasoning_content, whole.usage.completion_tokens


def responses(history, streamed):
    api = openai.OpenAI(max_retries=0).responses
    tool = {"type": "function", "name": "bash", "parameters": SCHEMA}
    asked = {"model": "theirs", "input": history, "tools": [tool], "temperature": 0.1, "max_output_tokens": 1}
    if streamed:
        with api.stream(**asked) as stream:
            whole = stream.get_final_response()
    else:
        whole = api.create(**asked)
    history += [item.model_dump() for item in whole.output]
    for call in whole.output:
        if call.type == "function_call":
            output = run(json.loads(call.arguments))
            history.append({"type": "function_call_output", "call_id": call.call_id, "output": output})
    return whole.output_text, whole.output[0].content[0].text, whole.usage.output_tokens


def messages(history, streamed):
    api = anthropic.Anthropic(max_retries=0).messages
    tool = {"name": "bash", "input_schema": SCHEMA}
    asked = {"model": "theirs", "messages": history, "tools": [tool], "max_tokens": 1}
    if streamed:
        with api.stream(**asked) as stream:
            whole = stream.get_final_message()
    else:
        whole = api.create(**asked)
    history.append({"role": "assistant", "content": whole.content})
    for call in whole.content:
        if call.type == "tool_use":
            result = {"type": "tool_result", "tool_use_id": call.id, "content": run(call.input)}
            history.append({"role": "user", "content": [result]})
    return whole.content[1].text, whole.content[0].thinking, whole.usage.output_tokens


def run(arguments):
    return subprocess.check_output(["bash", "-c", arguments["command"]], text=True)


seen = {}
for turn in (chat, responses, messages):
    for streamed in (False, True):
        name = f"{turn.__name__} {streamed}"
        history = [{"role": "user", "content": f"Work, {sys.argv[1]} {name}."}]
        seen[name] = [turn(history, streamed), turn(history, streamed)]
        try:
            turn([*history, {"role": "user", "content": "x" * 9000}], streamed)
        except (openai.BadRequestError, anthropic.BadRequestError) as error:
            seen[name].append(json.dumps(error.body))
print(json.dumps(seen))
