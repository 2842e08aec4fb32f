/**
 * A trial's line of checkpoints is in its own folder. Their content is in another, which outlives the trial for as long as a fork uses it:
 *
 *   STAY.N.json                 a checkpoint
 *   NAME.tar, .removed, .names  its layer
 *   routing/NAME                rows of routed experts, as its entries name them
 *   users/ID                    a trial or group whose line refers to this folder
 */
import { checkpointSchema, lineSchema, type Checkpoint, type Line, type Point } from '../core/checkpoints';
import { sha256 } from '../core/digest';
import { planMove, type Departure, type Resumption } from '../core/moves';
import type { TrialSpec } from '../core/request';
import { DamagedError, nullIfDamaged, parseStored } from '../core/stored';
import { FILE, readStored, type Store } from './store';

// No trial's id starts like this.
const PREFIX = '_checkpoints-';
const USERS = 'users/';

/** An id can be used again once its trial is deleted, so the folder is named after the workflow's run. */
export const folderFor = (runId: string): string => PREFIX + sha256(runId).slice(0, 24);

const foldersOf = ({ folder, points }: Line): string[] => [
  ...new Set([folder, ...points.map((point) => point.folder)]),
];

export const readLine = (store: Store, id: string): Promise<Line | null> =>
  readStored(store, id, FILE.checkpoints, lineSchema);

export async function readCheckpoint(store: Store, { folder, file }: Point): Promise<Checkpoint> {
  const checkpoint = await readStored(store, folder, file, checkpointSchema);
  if (!checkpoint) throw new DamagedError(`${store.location}/${folder}/${file} is missing`);
  return checkpoint;
}

/** A conditional write, like `Store.update`. */
export const editLine = (
  store: Store,
  id: string,
  edit: (line: Line | null) => Line | null,
): Promise<boolean> =>
  store.update(id, FILE.checkpoints, (bytes) => {
    const edited = edit(bytes && parseStored(lineSchema, bytes.toString(), `${id}/${FILE.checkpoints}`));
    return edited && JSON.stringify(edited);
  });

/** Begins the line of trial or group `id`, unless this run of it has. */
export async function beginLine(
  store: Store,
  id: string,
  folder: string,
  { points, ground }: Pick<Line, 'points' | 'ground'> = { points: [] },
): Promise<void> {
  const line: Line = { version: 1, folder, stay: 0, inherited: points.length, ground, points };
  for (const used of foldersOf(line)) await store.put(used, USERS + id, JSON.stringify({ version: 1 }));
  await editLine(store, id, (current) => (current?.folder === folder ? null : line));
}

/** Cuts the line where the trial is to go on, and fences the host that it leaves. Safe to repeat. */
export async function moveLine(
  store: Store,
  id: string,
  departure: Departure,
  terms: Pick<TrialSpec, 'checkpoints' | 'verify'>,
): Promise<Resumption | { refused: string }> {
  let plan: ReturnType<typeof planMove> = { refused: 'its checkpoints are missing from the store' };
  try {
    await editLine(store, id, (line) => {
      if (line) plan = planMove(line, departure, terms);
      if (!line || 'refused' in plan) return null;
      return { ...line, stay: departure.earlier.length + 1, points: line.points.slice(0, plan.kept) };
    });
  } catch (error) {
    if (!(error instanceof DamagedError)) throw error;
    return { refused: error.message };
  }
  return plan;
}

/** Gives the bytes that it freed. `isUser` may overrule a marker. */
async function removeIfUnused(
  store: Store,
  folder: string,
  isUser: (id: string, markedAt: number) => Promise<boolean> = () => Promise.resolve(true),
): Promise<number> {
  const files = await store.files(folder);
  for (const { file, writtenAt } of files)
    if (file.startsWith(USERS) && (await isUser(file.slice(USERS.length), writtenAt))) return 0;
  await store.remove(folder);
  return files.reduce((sum, { bytes }) => sum + bytes, 0);
}

/** Removes all that is stored under `id`, and the checkpoints that nothing else uses. Gives the bytes of those. */
export async function removeWithCheckpoints(store: Store, id: string): Promise<number> {
  const line = await readLine(store, id).catch(nullIfDamaged);
  let freed = 0;
  // First, since a new fork looks for this after it has marked its folders.
  if (line) await store.remove(id, FILE.request);
  for (const folder of line ? foldersOf(line) : []) {
    await store.remove(folder, USERS + id);
    freed += await removeIfUnused(store, folder);
  }
  await store.remove(id);
  return freed;
}

/** Removes what a deletion by hand, or a late upload, has left. A marker that was written since `before` is trusted. */
export async function sweepCheckpoints(store: Store, before: number): Promise<number> {
  let freed = 0;
  for (const folder of (await store.ids()).filter((id) => id.startsWith(PREFIX)))
    freed += await removeIfUnused(store, folder, async (id, markedAt) => {
      const line = await readLine(store, id).catch(nullIfDamaged);
      return markedAt >= before || (line !== null && foldersOf(line).includes(folder));
    });
  return freed;
}
