/** What the sandboxes that have a root filesystem of their own agree on. */
import { SandboxBrokenError, type SandboxPaths } from './sandbox';

export const STATE_DIR = '/.trialflow';

/** A fork storm holds a sandbox this close to its pid limit. */
const PIDS_EXHAUSTED = 0.9;

export const containerPaths = (workdir: string): SandboxPaths => ({
  workdir: workdir || '/',
  tests: '/tests',
  solution: '/solution',
  logs: '/logs',
  state: STATE_DIR,
});

export const withTag = (image: string): string => (/[:@][^/]*$/.test(image) ? image : `${image}:latest`);

/** `user` is as in a Dockerfile: empty, a name or a number, then perhaps a group. */
export const isRoot = (user: string): boolean => ['', 'root', '0'].includes(user.split(':')[0] ?? '');

export function assertNoForkStorm(pids: number, limit: number): void {
  if (pids >= limit * PIDS_EXHAUSTED)
    throw new SandboxBrokenError(`a fork storm used up its ${limit} processes`, false);
}
