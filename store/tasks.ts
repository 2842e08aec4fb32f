/** Pinned tasks: an archive for each content, under its digest. */
import type { Readable } from 'node:stream';
import { z } from 'zod';
import { nullIfDamaged } from '../core/stored';
import { FILE, readStored, type Store } from './store';

// No trial's id starts like this.
const PREFIX = '_task-';

const useSchema = z.object({ version: z.literal(1) });

/** Notes that the task is in use, which keeps retention from it. Returns whether the store has its archive. */
export async function useTask(store: Store, sha256: string): Promise<boolean> {
  await store.put(PREFIX + sha256, FILE.taskUse, JSON.stringify({ version: 1 }));
  return store.has(PREFIX + sha256, FILE.taskArchive);
}

export const uploadTask = (store: Store, sha256: string, archive: string): Promise<void> =>
  store.upload(PREFIX + sha256, FILE.taskArchive, archive);

export async function downloadTask(store: Store, sha256: string): Promise<Readable | null> {
  // Refuses the archive of a later format.
  await readStored(store, PREFIX + sha256, FILE.taskUse, useSchema).catch(nullIfDamaged);
  return store.download(PREFIX + sha256, FILE.taskArchive);
}

/** Gives the bytes that it held. */
export async function removeTask(store: Store, sha256: string): Promise<number> {
  const files = await store.files(PREFIX + sha256);
  await store.remove(PREFIX + sha256);
  return files.reduce((sum, { bytes }) => sum + bytes, 0);
}

export async function tasksUnusedSince(store: Store, time: number): Promise<string[]> {
  return (await store.list(FILE.taskUse))
    .filter(({ id, writtenAt }) => id.startsWith(PREFIX) && writtenAt < time)
    .map(({ id }) => id.slice(PREFIX.length));
}
