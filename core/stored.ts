/** How every stored file is read. */
import { z } from 'zod';
import { InputError, messageOf } from './errors';
import { parseInput, parseJson } from './parse';

/** A record without a version is version 1. */
export const versionSchema = z.literal(1).default(1);

/** A stored file that no version of trialflow could read, such as one that a power cut left empty. */
export class DamagedError extends InputError {}

export function assertKnownVersion(version: unknown, what: string): void {
  if (typeof version === 'number' && version > 1)
    throw new InputError(`${what} has format version ${version}. Upgrade trialflow to read it.`);
}

function asDamage<T>(read: () => T): T {
  try {
    return read();
  } catch (error) {
    throw new DamagedError(`A stored file is damaged: ${messageOf(error)}`);
  }
}

/** Throws a DamagedError, or a plain InputError if a later version wrote it. */
export function parseStored<S extends z.ZodType>(schema: S, text: string, what: string): z.output<S> {
  const value = asDamage(() => parseJson(text, what));
  for (const record of [value].flat())
    assertKnownVersion((record as { version?: unknown } | null)?.version, what);
  return asDamage(() => parseInput(schema, value, what));
}

/** For `.catch`: a damaged file is as good as none. */
export function nullIfDamaged(error: unknown): null {
  if (error instanceof DamagedError) return null;
  throw error;
}

/** For a record that can be made again, or done without. */
export function parseIntact<S extends z.ZodType>(schema: S, text: string, what: string): z.output<S> | null {
  try {
    return parseStored(schema, text, what);
  } catch (error) {
    return nullIfDamaged(error);
  }
}

/** One of `names`, or a name that a later release has added. The type lists those that this release writes. */
export const openEnum = <const T extends readonly [string, ...string[]]>(names: T): z.ZodType<T[number]> =>
  z.union([z.enum(names), z.string()]);

/** For `.catch`, where one record that cannot be read must not cost the others. */
export const passOver =
  (warn: (message: string) => void) =>
  (error: unknown): null => {
    if (!(error instanceof InputError)) throw error;
    warn(error.message);
    return null;
  };
