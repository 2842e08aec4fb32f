/** What the owner of an external agent asks of its sandbox, and is told. */
import { z } from 'zod';
import { MAX_SECONDS } from './deadlines';
import { digestOf } from './digest';
import { InputError } from './errors';
import { envSchema, withoutNul } from './inputs';
import { entriesOf, type Entry } from './trajectory';

export const MAX_FILE_MIB = 1024;
/** For a command with its standard input, as JSON. */
export const MAX_ORDER_MIB = 32;

const path = withoutNul.min(1).max(4096);
const user = z
  .union([
    z.string().regex(/^\w[\w.-]{0,63}$/, "must be a user's name or number"),
    z.int().min(0).transform(String),
  ])
  .optional()
  .describe("The default is the task's agent.");

export const commandNumberSchema = z.coerce.number().int().min(0).max(99_999);

export const orderSchema = z
  .strictObject({
    command: z.string().describe('Bash source.'),
    timeout_sec: z
      .number()
      .positive()
      .max(MAX_SECONDS)
      .optional()
      .describe('The default is agent.command_timeout_sec.'),
    cwd: path.optional().describe('A relative one starts at the working directory.'),
    env: envSchema.optional().describe('It is not recorded.'),
    user,
    stdin: z.string().optional(),
    stdin_base64: z.base64().optional(),
    separate_stderr: z.boolean().optional().describe('Leaves standard error out of "output".'),
  })
  .refine(
    (order) => order.stdin === undefined || order.stdin_base64 === undefined,
    'give stdin or stdin_base64',
  );
export type Order = z.output<typeof orderSchema>;

export const outcomeSchema = z.object({
  output: z.string().describe('Past 512 KiB it loses its middle, and says so there.'),
  stderr: z.string().optional(),
  returncode: z.int().describe('-1 after a timeout.'),
  timed_out: z.boolean(),
});
export type Outcome = z.output<typeof outcomeSchema>;

export const fileSchema = z.object({
  path: path.describe('A relative one starts at the working directory.'),
  user,
});
export type FileRef = z.output<typeof fileSchema>;

export const briefingSchema = z.object({
  instruction: z.string(),
  system_prompt: z.string().nullable(),
  workdir: z.string(),
  step: z.int().describe("Which of the task's steps this is, from 0."),
  steps: z.int(),
  next_command: z.int().describe('The first number past those in use.'),
  idle_timeout_sec: z.number(),
});
export type Briefing = z.output<typeof briefingSchema>;

export const REFUSALS = {
  invalid: 400,
  not_a_file: 400,
  permission_denied: 400,
  no_such_file: 404,
  conflict: 409,
  ended: 409,
  too_large: 413,
};

/** The trial goes on, unless `code` is "ended". */
export class SandboxError extends InputError {
  override name = 'SandboxError';

  constructor(
    readonly code: keyof typeof REFUSALS,
    message: string,
  ) {
    super(message);
  }
}

/** With the trial's id, so that one table of guesses cannot find a secret in `env` for all trials. */
export const orderDigest = (trialId: string, order: Order): string => digestOf([trialId, order]).slice(0, 32);

export function assertSameOrder(n: number, earlier: string | undefined, digest: string): void {
  if (earlier !== undefined && earlier !== digest)
    throw new SandboxError('conflict', `Command ${n} was a different request. Use a new number.`);
}

/** Throws if the number belongs to another request. */
export function recordedOutcome(entries: Entry[], n: number, digest: string): Outcome | undefined {
  const found = entriesOf(entries, 'command').find(({ data }) => data.order?.n === n);
  assertSameOrder(n, found?.data.order?.digest, digest);
  return found && outcomeSchema.parse(found.data);
}
