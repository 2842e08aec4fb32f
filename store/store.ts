import type { Readable } from 'node:stream';
import type { z } from 'zod';
import { groupResultSchema, type GroupResult } from '../core/group';
import { trialResultSchema, type TrialResult } from '../core/result';
import { assertKnownVersion, DamagedError, parseIntact, parseStored } from '../core/stored';
import { storedSequencesSchema, storedTokensSchema, type StoredTokens } from '../core/tokens';
import { trajectorySchema, type Trajectory } from '../core/trajectory';

/** What outlives a trial's workflow: a few files under each id. */
export interface Store {
  /** Says where the files are, for messages. */
  readonly location: string;
  /** Throws an InputError if the store cannot be used. */
  check(): Promise<void>;
  /** Replaces the file in one step. */
  put(id: string, file: string, data: string | Uint8Array): Promise<void>;
  get(id: string, file: string): Promise<Buffer | null>;
  has(id: string, file: string): Promise<boolean>;
  /**
   * A conditional write: replaces the file with what `edit` makes of it, and no other `update` comes between the read and the write.
   * `edit` may be called again, and gives null to leave the file alone. Returns whether it was written.
   */
  update(id: string, file: string, edit: (current: Buffer | null) => string | null): Promise<boolean>;
  /** `put` and `get` for what may not fit in memory. `path` is a file on this machine. */
  upload(id: string, file: string, path: string): Promise<void>;
  download(id: string, file: string): Promise<Readable | null>;
  /** The ids that have `file`, with the time it was written, newest first. */
  list(file: string): Promise<{ id: string; writtenAt: number }[]>;
  /** Every id, finished or not. It reads no file. */
  ids(): Promise<string[]>;
  files(id: string): Promise<{ file: string; bytes: number; writtenAt: number }[]>;
  /** One file, or else all. */
  remove(id: string, file?: string): Promise<void>;
}

export const FILE = {
  result: 'result.json',
  group: 'group.json',
  run: 'run.json',
  request: 'request.json',
  inputs: (sha256: string): string => `inputs-${sha256}.json`,
  /** Where an external agent's host takes its commands. */
  door: 'door.json',
  trajectory: 'trajectory.json',
  checkpoints: 'checkpoints.json',
  tokens: 'tokens.json',
  sequences: 'sequences.json',
  routedExperts: 'routed_experts.npy',
  /** Of a sequence other than the main one. */
  routedExpertsOf: (sequence: number): string => `routed_experts-${sequence}.npy`,
  replay: 'replay.json',
  finalPatch: 'final.patch',
  /** The final patch without its changes to tests, if any were dropped. */
  gradedPatch: 'graded.patch',
  restArchive: 'rest.tar',
  restRemoved: 'rest.removed',
  work: 'work.json',
  stepPatch: (taskStep: number): string => `step-${taskStep + 1}.patch`,
  counterfactualPatch: (block: number): string => `counterfactual-${block}.patch`,
  /** Holds the time of a cancel that came before the trial did. */
  cancelled: 'cancelled',
  taskArchive: 'task.tar',
  /** Written at each use of the archive beside it. */
  taskUse: 'task.json',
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
  return bytes && parseStored(schema, bytes.toString(), `${store.location}/${id}/${file}`);
}

// Keys from a later release are kept, so that they reach a client that knows them.
const [storedResult, storedGroup] = [trialResultSchema.loose(), groupResultSchema.loose()];

export const readResult = (store: Store, id: string): Promise<TrialResult | null> =>
  readStored(store, id, FILE.result, storedResult);

export const readTrajectory = (store: Store, id: string): Promise<Trajectory | null> =>
  readStored(store, id, FILE.trajectory, trajectorySchema);

/** In the order they began. None if the trial has no tokens. */
export async function readSequences(store: Store, id: string): Promise<StoredTokens[]> {
  const main = await readStored(store, id, FILE.tokens, storedTokensSchema);
  if (!main?.other_sequences) return main ? [main] : [];
  const all = await readStored(store, id, FILE.sequences, storedSequencesSchema);
  if (!all) throw new DamagedError(`${store.location}/${id}/${FILE.sequences} is missing`);
  return all.sequences;
}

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
export function writeResult(store: Store, result: TrialResult): Promise<boolean> {
  return store.update(result.id, FILE.result, (current) => {
    const first = current && parseIntact(trialResultSchema, current.toString(), FILE.result);
    return first?.submitted_at === result.submitted_at ? null : JSON.stringify(result, null, 2);
  });
}

export const readGroup = (store: Store, id: string): Promise<GroupResult | null> =>
  readStored(store, id, FILE.group, storedGroup);

export const writeGroup = (store: Store, result: GroupResult): Promise<void> =>
  store.put(result.id, FILE.group, JSON.stringify(result, null, 2));

/** The version is a comment, which the first release's `Date.parse` passes over. */
export const cancelEarly = (store: Store, id: string): Promise<void> =>
  store.put(id, FILE.cancelled, `${new Date().toUTCString()} (version 1)`);

/** A group's member can be cancelled from the time of its group's submission, however long it then takes to start. */
export async function wasCancelledEarly(
  store: Store,
  id: string,
  submittedAt = Date.now(),
): Promise<boolean> {
  const marker = (await store.get(id, FILE.cancelled))?.toString() ?? '';
  assertKnownVersion(Number(/version (\d+)/.exec(marker)?.[1]), `${store.location}/${id}/${FILE.cancelled}`);
  return submittedAt - Date.parse(marker) < EARLY_CANCEL_MS;
}
