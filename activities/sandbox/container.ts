/** What the sandboxes that have a root filesystem of their own agree on. */
import { SandboxBrokenError, type SandboxPaths } from './sandbox';

export const STATE_DIR = '/.trialflow';

export const hasOwnRoot = ({ paths }: { paths: SandboxPaths }): boolean => paths.state === STATE_DIR;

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
    throw new SandboxBrokenError(`a fork storm used up its ${limit} processes`, false, 'processes');
}

export const outOfMemory = (): SandboxBrokenError =>
  new SandboxBrokenError('it ran out of memory', false, 'memory');

/** SIGHUP, SIGINT, SIGKILL and SIGTERM, none of which process 1 takes from inside its sandbox. */
const KILLED_FROM_OUTSIDE = [129, 130, 137, 143];

/** Undefined if the exit code of a sandbox's process 1 shows that it was ended from outside. */
export function endedFromInside(code: number, isExposed = false): SandboxBrokenError | undefined {
  if (Number.isNaN(code) || (KILLED_FROM_OUTSIDE.includes(code) && !isExposed)) return undefined;
  return new SandboxBrokenError(`its first process exited with ${code}`, false);
}
