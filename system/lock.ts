import { setTimeout as sleep } from 'node:timers/promises';
import { lock } from 'proper-lockfile';
import { codeOf } from '../core/errors';

/** Runs `work` while no other process on this machine holds `path`. The lock of a dead or frozen holder lapses in seconds. */
export async function withLock<T>(path: string, work: () => Promise<T>, signal?: AbortSignal): Promise<T> {
  let release: (() => Promise<void>) | undefined;
  while (!release) {
    try {
      release = await lock(path, {
        realpath: false,
        stale: 5000,
        update: 1000,
        onCompromised: () => undefined,
      });
    } catch (error) {
      if (codeOf(error) !== 'ELOCKED') throw error;
      await sleep(50, undefined, { signal });
    }
  }
  try {
    return await work();
  } finally {
    // Releasing a lock that has lapsed fails, and there is nothing left to release.
    await release().catch(() => undefined);
  }
}
