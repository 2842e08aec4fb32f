/** Reads the commands of a recorded run: a mini-swe-agent trajectory (v1 or v2), or a JSON list. */
import { readFile, stat } from 'node:fs/promises';
import { z } from 'zod';
import { InputError, messageOf } from '../../core/errors';
import { decodeText, parseInput, parseJson } from '../../core/parse';
import { messageSchema, textOf, type Message } from '../../core/trajectory';
import type { Recording } from '../policy/replay';
import { actionPattern, toolActions } from './actions';

const MAX_FILE_BYTES = 256 * 2 ** 20;
const DEFAULT_PATTERN = /```(?:bash|mswea_bash_command)\s*\n(.*?)\n```/gs;

const listSchema = z.array(
  z.union(
    [z.string().transform((command) => [command]), z.array(z.string())],
    'must be a command or a list of commands',
  ),
);
const parsedActionsSchema = z.object({
  extra: z.object({ actions: z.array(z.object({ command: z.string() })) }),
});
const formatErrorSchema = z.object({ extra: z.object({ interrupt_type: z.literal('FormatError') }) });
const patternSchema = z.object({
  info: z.object({ config: z.object({ agent: z.object({ action_regex: z.string() }) }) }),
});

/** v1 keeps only the replies, so they are read as it read them: by the run's own pattern, else by its default. */
function patternOf(trajectory: unknown, path: string): RegExp {
  const source = patternSchema.safeParse(trajectory).data?.info.config.agent.action_regex;
  try {
    return source === undefined ? DEFAULT_PATTERN : actionPattern(source);
  } catch (error) {
    throw new InputError(
      `Cannot use the action_regex of ${path} (${messageOf(error)}). Give --replay its commands as a JSON list.`,
    );
  }
}

function commandsOf(message: Message, pattern: RegExp): string[] {
  // v2 keeps what its own parser found.
  const parsed = parsedActionsSchema.safeParse(message);
  if (parsed.success) return parsed.data.extra.actions.map((action) => action.command);
  const called = toolActions(message).flatMap((action) => ('command' in action ? [action.command] : []));
  if (called.length > 0) return called;
  const written = [...textOf(message).matchAll(pattern)].map((match) => (match[1] ?? match[0]).trim());
  return written.length === 1 ? written : [];
}

function turnsOf(value: unknown, path: string): string[][] {
  const fields = z
    .object({ commands: z.unknown().optional(), messages: z.unknown().optional() })
    .safeParse(value).data;
  const items = fields?.messages ?? fields?.commands ?? value;
  if (!Array.isArray(items))
    throw new InputError(`${path} is neither a mini-swe-agent trajectory nor a JSON list of commands.`);
  if (!messageSchema.safeParse(items[0]).success) return parseInput(listSchema, items, path);
  const messages = parseInput(z.array(messageSchema.extend({ role: z.string().default('') })), items, path);
  const pattern = patternOf(value, path);
  return messages.flatMap((message) => {
    // Replies through OpenAI's Responses API have no role.
    if (message.role === 'assistant' || message.object === 'response') return [commandsOf(message, pattern)];
    // v2 drops a malformed reply and keeps only the correction. It was a turn all the same.
    return formatErrorSchema.safeParse(message).success ? [[]] : [];
  });
}

export async function readRecording(path: string): Promise<Recording> {
  let text: string;
  try {
    if ((await stat(path)).size > MAX_FILE_BYTES) throw new Error('it is larger than 256 MiB');
    text = decodeText(await readFile(path));
  } catch (error) {
    throw new InputError(
      `Cannot read the recording ${path} (${messageOf(error)}). Give --replay a JSON file.`,
    );
  }
  const turns = turnsOf(parseJson(text, path), path);
  if (turns.flat().length === 0)
    throw new InputError(`${path} holds no commands. Give --replay a trajectory with at least one.`);
  return { version: 1, turns };
}
