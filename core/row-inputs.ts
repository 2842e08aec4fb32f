/** The inputs that a dataset's row brings. A row may hold the gold patch, or a column of such a name by chance, so each must be asked for. */
import { z } from 'zod';
import { InputError } from './errors';
import { inputsSchema, type Inputs } from './inputs';
import { parseInput, parseJson } from './parse';

const KEYS = ['instruction', 'system_prompt', 'env', 'metadata', 'prompt'] as const;
export const rowKeysSchema = z.array(z.enum(KEYS, `must be one of ${KEYS.join(', ')}`));
export type RowKey = (typeof KEYS)[number];

type Fields = Record<string, unknown>;

const text = z.union([
  z.string(),
  z.array(z.object({ text: z.string() })).transform((parts) => parts.map((part) => part.text).join('')),
]);
const chatSchema = z.array(z.object({ role: z.string(), content: text }));

/** A detour through Parquet or CSV often leaves a nested object as JSON text. */
export function objectIn(value: unknown, what: string): Fields | undefined {
  const isJson = typeof value === 'string' && value.trimStart().startsWith('{');
  return z.record(z.string(), z.unknown()).safeParse(isJson ? parseJson(value, what) : value).data;
}

function promptAsInputs(prompt: unknown, where: string): Fields {
  if (prompt === undefined) return {};
  if (typeof prompt === 'string') return { instruction: prompt };
  const chat = chatSchema.safeParse(prompt).data ?? [];
  if (!['user', 'system user'].includes(chat.map(({ role }) => role).join(' ')))
    throw new InputError(
      `${where}: prompt must be text, or a user's message after at most a system message.`,
    );
  return { instruction: chat.at(-1)?.content, system_prompt: chat.at(-2)?.content };
}

/** From the row's `extra_info`, else its `metadata`, else its top. Null and empty text count as absent. */
export function rowInputs(row: Fields, keys: RowKey[], where: string): Inputs {
  if (keys.length === 0) return {};
  const [verl, miles] = ['extra_info', 'metadata'].map((key) => objectIn(row[key], `${where}: ${key}`));
  const given = (key: RowKey): unknown =>
    keys.includes(key)
      ? [verl, miles, row].map((place) => place?.[key]).find((value) => (value ?? '') !== '')
      : undefined;
  const prompt = promptAsInputs(given('prompt'), where);
  const env = objectIn(given('env'), `${where}: env`);
  const inputs = {
    instruction: given('instruction') ?? prompt.instruction,
    system_prompt: given('system_prompt') ?? prompt.system_prompt,
    // Parquet gives each row the keys that only other rows have.
    env: env ? Object.fromEntries(Object.entries(env).filter(([, value]) => value !== null)) : given('env'),
    metadata: keys.includes('metadata')
      ? (objectIn(given('metadata'), `${where}: metadata`) ?? verl)
      : undefined,
  };
  return parseInput(inputsSchema, inputs, where);
}
