/** What Linux knows of another process's control groups, in version 1 or 2. */
import { existsSync, readFileSync } from 'node:fs';
import { join } from 'node:path';

export const CGROUP_FS = '/sys/fs/cgroup';

export const isUnified = (): boolean => existsSync(join(CGROUP_FS, 'cgroup.controllers'));

/** A process or a cgroup may go at any moment. */
function read(...path: string[]): string {
  try {
    return readFileSync(join(...path), 'utf8');
  } catch {
    return '';
  }
}

/** The folder of the cgroup that `controller` has the process in. */
export function cgroupOf(pid: number | 'self', controller: string): string | undefined {
  const hierarchy = isUnified() ? '' : controller;
  const lines = read(`/proc/${pid}/cgroup`)
    .split('\n')
    .map((line) => /^\d+:(.*?):(.*)/.exec(line));
  const path = lines.find((match) => match?.[1]?.split(',').includes(hierarchy))?.[2];
  return path === undefined ? undefined : join(CGROUP_FS, hierarchy, path);
}

/** Stopped by a signal, or frozen with its cgroup. */
export function isFrozen(pid: number): boolean {
  if (/\) T [^)]*$/.test(read(`/proc/${pid}/stat`))) return true;
  const dir = cgroupOf(pid, 'freezer');
  return (
    dir !== undefined && /^(FR|frozen 1)/m.test(read(dir, isUnified() ? 'cgroup.events' : 'freezer.state'))
  );
}

/** Whether the kernel has killed a process of this cgroup for memory, and at whose limit: its `own`, or the `host`'s. */
export function memoryKill(dir: string | undefined): 'own' | 'host' | undefined {
  if (dir === undefined) return undefined;
  const events = read(dir, isUnified() ? 'memory.events' : 'memory.oom_control');
  if (!/^oom_kill [1-9]/m.test(events)) return undefined;
  const bytes = (file: string): number => Number(read(dir, `memory.${file}_in_bytes`));
  const hitLimit = isUnified() ? /^oom [1-9]/m.test(events) : bytes('max_usage') >= 0.9 * bytes('limit');
  return hitLimit ? 'own' : 'host';
}
