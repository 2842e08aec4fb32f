/** How the values of flags and variables are checked. */
import { z } from 'zod';
import { variable } from '../../system/variable';
import { MAX_SECONDS } from '../../core/deadlines';
import { InputError } from '../../core/errors';
import { labelsFromTerms } from '../../core/names';

const decimal = (what: string, fits: (value: number) => boolean): z.ZodType<number, string> =>
  z
    .string()
    .trim()
    .regex(/^\d+(\.\d+)?$/, `must be ${what}`)
    .transform(Number)
    .refine(fits, `must be ${what}`);

export const seconds = decimal(
  `a number of seconds above 0 and up to ${MAX_SECONDS}`,
  (value) => value > 0 && value <= MAX_SECONDS,
);
export const count = decimal('a whole number above 0', (value) => Number.isSafeInteger(value) && value > 0);
export const amount = decimal('a number, 0 or more', Number.isFinite);

export const reward = z
  .string()
  .trim()
  .regex(/^-?(\d+\.?\d*|\.\d+)$/, 'must be a number')
  .transform(Number);

export const port = decimal('a port number', (value) => Number.isInteger(value) && value < 65_536);

/** Repeated `key=value` flags. */
export const pairs = z
  .array(z.string().regex(/^[^=]+=/, 'must have the form key=value'))
  .default([])
  .transform(labelsFromTerms);

/** Checks commander's options, and names a bad one as the user typed it. */
export function parseFlags<S extends z.ZodType>(schema: S, flags: unknown, samplesFlag = '-k'): z.output<S> {
  const parsed = schema.safeParse(flags, { reportInput: true });
  if (parsed.success) return parsed.data;
  const [issue] = parsed.error.issues;
  const name = String(issue?.path[0]);
  const flag =
    name === 'samples' ? samplesFlag : `--${name.replace(/[A-Z]/g, (letter) => `-${letter.toLowerCase()}`)}`;
  throw new InputError(`${flag} ${issue?.message}; got ${JSON.stringify(issue?.input)}.`);
}

/** An environment variable, checked. Unset or empty is undefined. */
export function parseVariable(name: string, schema: z.ZodType<number, string>): number | undefined {
  const parsed = schema.optional().safeParse(variable(name));
  if (parsed.success) return parsed.data;
  throw new InputError(
    `${name} ${parsed.error.issues[0]?.message}; got ${JSON.stringify(variable(name))}. Correct it, or unset it.`,
  );
}
