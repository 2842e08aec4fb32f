import { z } from 'zod';
import { InputError, messageOf } from '../../core/errors';
import type { Selection } from '../../reports/selection';
import { plural } from '../../reports/text';
import { pairs } from './flag-values';

export const selectionSchema = z.object({
  label: pairs,
  all: z.boolean().default(false),
  out: z.string().min(1, 'must be a path').optional(),
});

export function noteUnfinished({ unfinished }: Selection): void {
  if (unfinished > 0) console.error(`Left out ${plural(unfinished, 'unfinished trial')}.`);
}

/** Turns the file system's refusals into a message. */
export async function writingTo<T>(out: string, work: () => Promise<T>): Promise<T> {
  try {
    return await work();
  } catch (error) {
    if (!(error instanceof Object && 'syscall' in error)) throw error;
    throw new InputError(`Cannot write ${out} (${messageOf(error)}). Give another --out.`);
  }
}
