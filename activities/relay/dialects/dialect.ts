import { z } from 'zod';
import type { Hold } from '../protocol';

/** Text, or a list of parts of which only those with text are understood. */
export const contentSchema = z.union([
  z.string(),
  z.array(z.looseObject({ type: z.string(), text: z.string().optional() })),
]);

export interface ToolCall {
  id: string;
  name: string;
  arguments: string;
}

/** A message, or a piece of one, in terms that all dialects share. */
export interface Said {
  role: 'system' | 'developer' | 'user' | 'assistant' | 'tool';
  content?: z.output<typeof contentSchema> | null | undefined;
  reasoning?: string | null | undefined;
  calls?: ToolCall[] | undefined;
  /** The id of the call that a tool's message answers. */
  answers?: string | undefined;
}

export interface Signature {
  name: string;
  description?: string | null | undefined;
  parameters?: unknown;
}

/** A reply, as a program gets it. */
export interface Told {
  /** The call's. */
  id: string;
  model: string;
  text: string;
  reasoning: string;
  calls: ToolCall[];
  isCutOff: boolean;
  usage: { input: number; output: number };
}

export interface Asked {
  said: Said[];
  /** The call that `said` goes on from, where a request does not repeat the conversation. */
  previous?: string | undefined;
  tools: Signature[];
  streamed: boolean;
  /** The whole answer, or its events after the dialect's opening. */
  write(reply: Told): string;
}

/** `overflow` holds the tokens of the prompt, and the most that fit. */
export type Problem = { message: string } | { overflow: [number, number] };

/** One API that programs speak. The model's name and all sampling values in a request are passed over. */
export interface Dialect {
  hold: Hold;
  /** Throws an InputError that says what is wrong. */
  read(body: unknown): Asked;
  /** As a body with status 400, and as the event that ends a stream. */
  refuse(problem: Problem, id: string): { body: object; event: string };
}

export const dataEvent = (data: object): string => `data: ${JSON.stringify(data)}\n\n`;
export const namedEvent = (type: string, data: object = {}): string =>
  `event: ${type}\n${dataEvent({ type, ...data })}`;

/** An error in the words of OpenAI's APIs. */
export function openAiError(problem: Problem): { message: string; type: string; code: string | null } {
  const type = 'invalid_request_error';
  if ('message' in problem) return { ...problem, type, code: null };
  const [tokens, most] = problem.overflow;
  const message = `This model's maximum context length is ${most} tokens. However, your messages resulted in ${tokens} tokens.`;
  return { message, type, code: 'context_length_exceeded' };
}
