/** What a request brings to its task, beside the task's own files. */
import { z } from 'zod';

const MAX_TEXT_LENGTH = 2 ** 20;
const MAX_DEPTH = 256;
/** Linux allows 128 KiB for one variable. */
export const MAX_ENV_BYTES = 100_000;
/** A history repeats its request several times, so larger inputs travel through the store. */
const INLINE_BYTES = 2048;

const isWithin = (depth: number, value: unknown): boolean =>
  typeof value !== 'object' ||
  value === null ||
  (depth > 0 && Object.values(value).every((item) => isWithin(depth - 1, item)));

export const jsonObject = (maxKib: number): z.ZodRecord<z.ZodString, z.ZodUnknown> =>
  z
    .record(z.string(), z.unknown())
    .refine((values) => isWithin(MAX_DEPTH, values), {
      error: `must be nested at most ${MAX_DEPTH} deep`,
      abort: true,
    })
    .refine((values) => JSON.stringify(values).length <= 1024 * maxKib, `must be under ${maxKib} KiB`);

export const withoutNul = z.string().refine((text) => !text.includes('\0'), 'must hold no NUL character');

export const VARIABLE_NAME = /^[A-Za-z_]\w*$/;
export const variableName = z.string().regex(VARIABLE_NAME, "must be a variable's name");

export const envSchema = z
  .record(variableName, withoutNul)
  .refine(
    (env) => Buffer.byteLength(Object.entries(env).flat().join('=')) <= MAX_ENV_BYTES,
    `must take at most ${MAX_ENV_BYTES} bytes together`,
  );

const prompt = withoutNul.max(MAX_TEXT_LENGTH).regex(/\S/, 'must not be blank');

export const inputsSchema = z.object({
  instruction: prompt.optional().describe("In place of the task's instruction.md."),
  system_prompt: prompt.optional().describe("In place of the agent's own."),
  env: envSchema
    .optional()
    .describe('For the agent\'s commands. The value "${NAME}" is a variable that the host allows.'),
  metadata: jsonObject(1024)
    .optional()
    .describe('For module tools and for you. It never enters the sandbox.'),
});
export type Inputs = z.output<typeof inputsSchema>;

export const inputsRefSchema = z.object({ id: z.string(), sha256: z.string() });
/** Inputs in the store, under the trial or group that brought them. */
export type InputsRef = z.output<typeof inputsRefSchema>;

/** A request as it goes into a history, and the inputs that were too large for that. */
export function splitInputs<Spec extends Inputs>(spec: Spec): [Spec, Inputs | undefined] {
  const { instruction, system_prompt, env, metadata, ...rest } = spec;
  const inputs = { instruction, system_prompt, env, metadata };
  if (Buffer.byteLength(JSON.stringify(inputs)) <= INLINE_BYTES) return [spec, undefined];
  // An earlier release must refuse the request, rather than run it without them.
  return [{ ...rest, metadata: {} } as Spec, inputs];
}
