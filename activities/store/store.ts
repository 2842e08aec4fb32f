import type { z } from 'zod';
import { InputError } from '../../core/errors';
import { groupResultSchema, type GroupResult } from '../../core/group';
import { parseInput, parseJson } from '../../core/parse';
import { trialResultSchema, type TrialResult } from '../../core/result';
import { trajectorySchema, type Trajectory } from '../../core/trajectory';

/** What outlives a trial's workflow: a few files under each id. */
export interface Store {
  /** Says where the files are, for messages. */
  readonly location: string;
  /** Throws an InputError if the store cannot be used. */
  check(): Promise<void>;
  /** Replaces the file in one step. */
  put(id: string, file: string, data: string | Uint8Array): Promise<void>;
  get(id: string, file: string): Promise<Buffer | null>;
  /** The ids that have `file`, with the time it was written, newest first. */
  list(file: string): Promise<{ id: string; writtenAt: number }[]>;
  remove(id: string): Promise<void>;
}

export const FILE = {
  result: 'result.json',
  group: 'group.json',
  run: 'run.json',
  trajectory: 'trajectory.json',
  tokens: 'tokens.json',
  routedExperts: 'routed_experts.npy',
  replay: 'replay.json',
  finalPatch: 'final.patch',
  /** The final patch without its changes to tests, if any were dropped. */
  gradedPatch: 'graded.patch',
  work: 'work.json',
  counterfactualPatch: (block: number): string => `counterfactual-${block}.patch`,
  /** Holds the time of a cancel that came before the trial did. */
  cancelled: 'cancelled',
};

/** How long a cancel waits for its trial to be submitted. */
export const EARLY_CANCEL_MS = 600_000;

export async function readStored<S extends z.ZodType>(
  store: Store,
  id: string,
  file: string,
  schema: S,
): Promise<z.output<S> | null> {
  const bytes = await store.get(id, file);
  if (bytes === null) return null;
  const what = `${store.location}/${id}/${file}`;
  const value = parseJson(bytes.toString(), what);
  const version = (value as { version?: unknown } | null)?.version;
  if (typeof version === 'number' && version > 1)
    throw new InputError(`${what} has format version ${version}. Upgrade trialflow to read it.`);
  return parseInput(schema, value, what);
}

export const readResult = (store: Store, id: string): Promise<TrialResult | null> =>
  readStored(store, id, FILE.result, trialResultSchema);

export const readTrajectory = (store: Store, id: string): Promise<Trajectory | null> =>
  readStored(store, id, FILE.trajectory, trajectorySchema);

/** What the trial's verifiers printed, under the names of the task's steps if it has any. */
export async function readVerifierOutput(store: Store, { id, steps }: TrialResult): Promise<string> {
  const outputs = (steps?.map(({ name }) => name) ?? [undefined]).map(async (step) => {
    const folder = step === undefined ? 'verifier' : `steps/${step}/verifier`;
    const output = (await store.get(id, `${folder}/test-stdout.txt`))?.toString() ?? '';
    return step === undefined ? output : `Step ${step}:\n${output}`;
  });
  return (await Promise.all(outputs)).join('\n');
}

/**
 * A trial's first result stands: the workflow, a reaper and a reader may each come to record a terminated one.
 * Returns whether this call wrote it.
 */
export async function writeResult(store: Store, result: TrialResult): Promise<boolean> {
  if ((await readResult(store, result.id))?.submitted_at === result.submitted_at) return false;
  await store.put(result.id, FILE.result, JSON.stringify(result, null, 2));
  return true;
}

export const readGroup = (store: Store, id: string): Promise<GroupResult | null> =>
  readStored(store, id, FILE.group, groupResultSchema);

export const writeGroup = (store: Store, result: GroupResult): Promise<void> =>
  store.put(result.id, FILE.group, JSON.stringify(result, null, 2));

export async function wasCancelledEarly(store: Store, id: string): Promise<boolean> {
  const cancelledAt = await store.get(id, FILE.cancelled);
  return cancelledAt !== null && Date.now() - Date.parse(cancelledAt.toString()) < EARLY_CANCEL_MS;
}
