import { join } from 'node:path';
import { sh } from '../../../activities/sandbox/shell';
import { logIn } from '../../../core/turns';
import { decode, encode } from '../policy/rig';

export const saying = (text: string) => ({ ids: encode(`${text}<|im_end|>`) });

/** Spaced as no program would write it again. */
export const callOf = (name: string, args: object) =>
  `<tool_call>\n{ "name" : "${name}",  "arguments" : ${JSON.stringify(args, null, 1)} }\n</tool_call>`;

/** How many replies the prompt holds already. */
export const turnOf = ({ prompt }) => decode(prompt).split('<|im_start|>assistant\n').length - 2;

/** The agent that runs `main` with the functions of client.cjs, and prints what it returns. */
export const nodeProgram = (main: (client) => unknown, more: object = {}) => ({
  name: 'program',
  command: sh`exec ${process.execPath} -e ${`require(${JSON.stringify(join(__dirname, 'client.cjs'))}).run(${main})`}`,
  ...more,
});

export const LOOP = ({ loop }) => loop();

export const logOf = ({ entries }) => logIn(entries);
export function returnedBy(trial) {
  if (trial.result.program?.returncode !== 0) throw new Error(`The program failed: ${logOf(trial)}`);
  return JSON.parse(logOf(trial));
}

/** Needs only the base image's Python. It makes no retry, so any error that it sees ends it. */
export const PYTHON_LOOP = {
  name: 'program',
  command: sh`exec python3 -c ${`
import json, os, subprocess, urllib.request as http
messages = [{"role": "user", "content": open(os.environ["TRIALFLOW_INSTRUCTION_FILE"]).read()}]
tools = [{"type": "function", "function": {"name": "bash"}}]
while messages[-1]["role"] != "assistant":
    body = json.dumps({"messages": messages, "tools": tools}).encode()
    key = {"authorization": "Bearer " + os.environ["OPENAI_API_KEY"]}
    answer = http.urlopen(http.Request(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body, key), timeout=30)
    messages.append(json.load(answer)["choices"][0]["message"])
    for call in messages[-1].get("tool_calls", []):
        command = json.loads(call["function"]["arguments"])["command"]
        output = subprocess.run(["bash", "-c", command], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True).stdout
        messages.append({"role": "tool", "tool_call_id": call["id"], "content": output})
`}`,
};
