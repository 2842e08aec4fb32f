import { resolve } from 'node:path';
import { InputError } from '../core/errors';
import { DirectoryStore } from './directory';
import type { Store } from './store';

/** A folder, or `s3://bucket/prefix`. Throws an InputError if it cannot be used. */
export async function openStore(location: string): Promise<Store> {
  if (/^(?!s3:)\w+:\/\//.test(location))
    throw new InputError(
      `Cannot use the store ${location}. Give --trials-dir a folder or s3://bucket/prefix.`,
    );
  // The AWS SDK takes a while to load.
  const store = location.startsWith('s3://')
    ? new (await import('./s3.js')).S3Store(location)
    : new DirectoryStore(resolve(location));
  await store.check();
  return store;
}
