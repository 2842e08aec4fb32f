/** Finds the commands in a reply. A mistake is the policy's, so it becomes text that says what was wrong. */
import { z } from 'zod';
import { clip } from '../../core/errors';
import { textOf, type Message } from '../../core/trajectory';
import { parseJson } from '../policy/tokens/tool-arguments';
import { fencedBlocks, withBlocksBlanked } from './fences';

export const SUBMIT_MARKER = 'COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT';
/** Parsers close what the model left open, so even a last action that looks whole may be half of what was meant. */
export const CUT_OFF =
  'Your reply was cut off at the token limit, so this was not run: it may be incomplete. Do it again in a shorter reply, in several parts if need be.';

/** `callId` is set when the answer must be a tool message. */
export type Action = { callId?: string } & ({ command: string } | { mistake: string });

const callSchema = z.object({
  id: z.string().catch(''),
  function: z.object({ name: z.string().catch(''), arguments: z.unknown().optional() }).catch({ name: '' }),
});
const callsSchema = z.array(callSchema.catch({ id: '', function: { name: '' } })).catch([]);
const argumentsSchema = z.object({ command: z.string() });
const EXAMPLE = 'Call bash with arguments such as {"command": "ls"}.';

export interface ToolCall {
  callId: string;
  /** Empty if the call has none. */
  name: string;
  /** Null if they are not JSON. */
  args: { value: unknown } | null;
}

function decode(raw: unknown): ToolCall['args'] {
  if (typeof raw !== 'string') return { value: raw };
  const value = parseJson(raw);
  return value === undefined ? null : { value };
}

export function callsIn(message: Message): ToolCall[] {
  return callsSchema
    .parse(message.tool_calls)
    .map(({ id, function: call }) => ({ callId: id, name: call.name, args: decode(call.arguments) }));
}

export function toolActions(message: Message): Action[] {
  const calls = callsIn(message);
  if (calls.length === 0)
    return [
      {
        mistake: `Your reply had no tool call, so nothing ran. ${EXAMPLE} To finish, run: echo ${SUBMIT_MARKER}`,
      },
    ];
  return calls.map(({ callId, name, args }): Action => {
    if (name !== 'bash')
      return {
        callId,
        mistake: `There is no tool ${JSON.stringify(clip(name, 100))}. The only tool is bash. ${EXAMPLE}`,
      };
    if (!args) return { callId, mistake: `The arguments are not valid JSON, so nothing ran. ${EXAMPLE}` };
    const parsed = argumentsSchema.safeParse(args.value);
    return parsed.success
      ? { callId, command: parsed.data.command }
      : { callId, mistake: `The arguments need a string "command", so nothing ran. ${EXAMPLE}` };
  });
}

/** What the model drafts while thinking is not its action. A chat template may have opened the thought for it. */
export function withoutThought(text: string): string {
  const opened = text.trimStart().startsWith('<think>');
  const outsideBlocks = opened ? text : withBlocksBlanked(text);
  const end = outsideBlocks.indexOf('</think>');
  if (end >= 0) return text.slice(end);
  return opened ? '' : text;
}

/** A regular expression as Python's `re.findall` takes it with DOTALL. Throws if it cannot find commands. */
export function actionPattern(python: string): RegExp {
  const [inline = '', flags = ''] = /^\(\?([ims]+)\)/.exec(python) ?? [];
  const anchors: Record<string, string> = { '\\A': '(?<![^])', '\\Z': '(?![^])', '(?P<': '(?<' };
  const source = python.slice(inline.length).replace(/\\.|\(\?P</gs, (part) => anchors[part] ?? part);
  const pattern = new RegExp(source, [...new Set(`gs${flags}`)].join(''));
  if ((new RegExp(`${source}|`).exec('')?.length ?? 0) > 2) throw new Error('it has more than one group');
  return pattern;
}

/** Those in fenced blocks, or those that `pattern` finds. */
export function commandsIn(message: Message, pattern?: RegExp): string[] {
  const text = withoutThought(textOf(message));
  if (!pattern) return fencedBlocks(text).map(({ body }) => body);
  return [...text.matchAll(pattern)].map((match) => (match[1] ?? match[0]).trim());
}

export function textActions(message: Message, pattern?: RegExp): Action[] {
  const commands = commandsIn(message, pattern);
  if (commands.length === 1) return commands.map((command) => ({ command }));
  const format = pattern
    ? 'Reply with exactly one, in the form that the instructions give.'
    : 'Reply with exactly one fenced block tagged bash, like this:\n```bash\nls\n```';
  return [
    {
      mistake: `Your reply had ${commands.length} command blocks, so nothing ran. ${format}\nTo finish, run: echo ${SUBMIT_MARKER}`,
    },
  ];
}
