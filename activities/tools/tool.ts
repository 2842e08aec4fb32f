import { z } from 'zod';
import { clip, InputError } from '../../core/errors';
import { MAX_ENV_BYTES } from '../../core/inputs';
import { parseInput } from '../../core/parse';
import type { CommandRun, Message } from '../../core/trajectory';

/** What the policy is told of a tool. `parameters` is a JSON Schema. */
export const signatureSchema = z.object({
  description: z.string(),
  parameters: z.record(z.string(), z.unknown()),
});
export type Signature = z.output<typeof signatureSchema>;

export type Arguments = Record<string, unknown>;

export interface ToolReply {
  text: string;
  reward?: number | null;
}

/** What a tool of the user's may know of its trial. */
export interface Situation {
  /** Up to the reply that made the call. */
  messages: Message[];
  task: { name: string; instruction: string };
  labels: Record<string, string>;
  metadata: Record<string, unknown>;
}

/** One call of a tool in one trial. */
export interface Call {
  trialId: string;
  situation: () => Situation;
  /** Aborts when the call's time is over, the trial is cancelled or the worker stops. */
  signal: AbortSignal;
  /** Whether it was the call's time that aborted `signal`. */
  isOverdue: () => boolean;
  /** Runs bash source in the sandbox as the agent's user, within the call's time. A resumed call gets the first outcome. */
  exec: (script: string, env?: Record<string, string>) => Promise<CommandRun>;
  /** Comes before an effect that must not happen twice. Throws if an earlier attempt got this far. */
  commit(): void;
}

export interface Tool {
  signature: Signature;
  /** What goes wrong through the policy's doing is a reply, or BadArguments. Any other error is our fault. */
  call(args: Arguments, call: Call): Promise<ToolReply>;
}

/** The tool did not run. */
export class BadArguments extends Error {}

export const TIMED_OUT: ToolReply = { text: 'The call timed out. Some of its work may have been done.' };

export function parseArguments<S extends z.ZodType>(schema: S, args: Arguments): z.output<S> {
  try {
    return parseInput(schema, args, 'The arguments are not valid, so nothing ran');
  } catch (error) {
    throw error instanceof InputError ? new BadArguments(clip(error.message, 1000)) : error;
  }
}

export function jsonSchemaOf(schema: z.ZodType): Signature['parameters'] {
  return withoutDialect(z.toJSONSchema(schema, { io: 'input' }));
}

/** `$schema` would cost tokens in every prompt, and tells a model nothing. */
export function withoutDialect(schema: object): Signature['parameters'] {
  return Object.fromEntries(Object.entries(schema).filter(([key]) => key !== '$schema'));
}

/** A variable ends at a NUL. */
export function checkVariables(env: Record<string, string>): void {
  const values = Object.values(env).join('');
  if (values.includes('\0')) throw new BadArguments('An argument holds a NUL character, so nothing ran');
  if (Buffer.byteLength(values) > MAX_ENV_BYTES)
    throw new BadArguments(`The arguments are longer than ${MAX_ENV_BYTES} bytes, so nothing ran`);
}
