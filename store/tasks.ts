/** Pinned tasks: an archive for each content, under its digest. */
import type { Readable } from 'node:stream';
import { z } from 'zod';
import { nullIfDamaged } from '../core/stored';
import { FILE, readStored, type Store } from './store';

// No trial's id starts like this.
const PREFIX = '_task-';

const useSchema = z.object({
  version: z.literal(1),
  /** Under the digest of an uploaded tar: that of the task in it. */
  holds: z.string().optional(),
});

/** Notes that the task is in use, which keeps retention from it. Returns whether the store has its archive. */
export async function useTask(store: Store, sha256: string): Promise<boolean> {
  await store.put(PREFIX + sha256, FILE.taskUse, JSON.stringify({ version: 1 }));
  return store.has(PREFIX + sha256, FILE.taskArchive);
}

export const noteUpload = (store: Store, tarSha256: string, holds: string): Promise<void> =>
  store.put(PREFIX + tarSha256, FILE.taskUse, JSON.stringify({ version: 1, holds }));

/** The digest of a task that the store has, given that or the digest of its upload. It counts as a use. */
export async function findTask(store: Store, digest: string): Promise<string | undefined> {
  const note = await readStored(store, PREFIX + digest, FILE.taskUse, useSchema).catch(nullIfDamaged);
  const sha256 = note?.holds ?? digest;
  const isThere = (await store.has(PREFIX + sha256, FILE.taskArchive)) && (await useTask(store, sha256));
  return isThere ? sha256 : undefined;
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

const HOLDERS = 'hosts/';

/** Notes that a host has had the task's image. It may have lost it since. */
export const noteImageHolder = (store: Store, sha256: string, host: string): Promise<void> =>
  store.put(PREFIX + sha256, HOLDERS + host, JSON.stringify({ version: 1 }));

export async function imageHolders(store: Store, sha256: string): Promise<string[]> {
  const files = await store.files(PREFIX + sha256);
  return files.flatMap(({ file }) => (file.startsWith(HOLDERS) ? file.slice(HOLDERS.length) : []));
}
