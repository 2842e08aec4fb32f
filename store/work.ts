/** A finished trial's work, kept so that it can be verified again. */
import { z } from 'zod';
import { InputError } from '../core/errors';
import { trialRequestSchema } from '../core/request';
import { FILE, readStored, type Store } from './store';

const { task, verify, test_paths, guards } = trialRequestSchema.shape;

/** The first release kept no digests. */
const storedFile = z.object({ file: z.string(), sha256: z.string().optional() });
export type StoredFile = z.output<typeof storedFile>;

const changes = z.object({
  /** The patch turns the tree `base` into `tree`. */
  base: z.string(),
  tree: z.string(),
  /** The files that it changes, as they were, for a sandbox that starts with others. */
  before: storedFile.optional(),
  /** What a patch cannot hold: a list of paths to remove before it, and an archive to unpack after it. */
  rest: z.object({ removed: storedFile.optional(), archive: storedFile.optional() }).optional(),
});

/** A patch in the store. */
export type PatchRef = StoredFile & z.output<typeof changes>;

const workSchema = changes.extend({
  version: z.literal(1),
  ...{ task, verify, test_paths, guards },
  /** Where the task was read. */
  task_dir: z.string(),
});
export type StoredWork = z.output<typeof workSchema>;

export const writeWork = (store: Store, id: string, work: StoredWork): Promise<void> =>
  store.put(id, FILE.work, JSON.stringify(work));

export async function readWork(store: Store, id: string): Promise<StoredWork & PatchRef> {
  const work = await readStored(store, id, FILE.work, workSchema);
  if (!work || !(await store.has(id, FILE.finalPatch)))
    throw new InputError(
      `${store.location} has no patch of the trial "${id}". If it has a result, no_patch there says why.`,
    );
  return { ...work, file: FILE.finalPatch };
}
