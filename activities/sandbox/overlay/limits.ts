/** CPU, memory and process limits, through whichever cgroups this process may make. */
import { constants, existsSync, mkdirSync, writeFileSync } from 'node:fs';
import { cpus, release } from 'node:os';
import { dirname, join, resolve } from 'node:path';
import { CGROUP_FS, cgroupOf, isUnified } from '../../../system/cgroups';
import { readText } from '../../../system/files';
import { mayAccess } from '../../../system/programs';
import { isRootless } from './launcher';

const CONTROLLERS = ['cpu', 'memory', 'pids'] as const;
const CPU_PERIOD_US = 100_000;

type Controller = (typeof CONTROLLERS)[number];
export type Cgroups = Partial<Record<Controller, string>>;

export interface Limits {
  cpus?: number | undefined;
  memoryMb?: number | undefined;
  pids: number;
}

/**
 * Where each controller's cgroups can be made. In version 1 that is below this process's own. Version 2 allows
 * none below a cgroup that has processes, so there it is beside it.
 */
export function cgroupParents(): Cgroups {
  const parentFor = (controller: Controller): string | undefined => {
    const own = cgroupOf('self', controller);
    if (own === undefined || !isUnified()) return own;
    const parent = resolve(own) === CGROUP_FS ? CGROUP_FS : dirname(own);
    const offered = readText(join(parent, 'cgroup.subtree_control'))?.split(/\s/);
    return offered?.includes(controller) ? parent : undefined;
  };
  const parents: Cgroups = {};
  for (const controller of CONTROLLERS) {
    const parent = parentFor(controller);
    if (parent && [parent, join(parent, 'cgroup.procs')].every(mayAccess(constants.W_OK)))
      parents[controller] = parent;
  }
  return parents;
}

/** From Linux 5.14, `ulimit -u` counts the processes of one user namespace. It never binds the machine's root. */
export function ulimitCountsPids(): boolean {
  const [major = 0, minor = 0] = release().split('.').map(Number);
  return isRootless() && (major > 5 || (major === 5 && minor >= 14));
}

/** The cgroups that a sandbox of this name needs and can have. */
export function planCgroups(name: string, limits: Limits): Cgroups {
  const [parents, planned]: [Cgroups, Cgroups] = [cgroupParents(), {}];
  const wanted = { cpu: limits.cpus, memory: limits.memoryMb, pids: limits.pids };
  for (const controller of CONTROLLERS) {
    const parent = parents[controller];
    if (parent !== undefined && wanted[controller]) planned[controller] = join(parent, name);
  }
  return planned;
}

export function createCgroups({ cpu, memory, pids }: Cgroups, limits: Limits): void {
  const quota = Math.max(1000, Math.round(CPU_PERIOD_US * Math.min(limits.cpus ?? 0, cpus().length)));
  const bytes = Math.round((limits.memoryMb ?? 0) * 2 ** 20);
  // Each version has only its own files, and a kernel without swap accounting lacks those for swap.
  const settings: [string | undefined, string, string | number][] = [
    [pids, 'pids.max', limits.pids],
    [cpu, 'cpu.max', `${quota} ${CPU_PERIOD_US}`],
    [cpu, 'cpu.cfs_quota_us', quota],
    [memory, 'memory.max', bytes],
    [memory, 'memory.swap.max', 0],
    [memory, 'memory.limit_in_bytes', bytes],
    [memory, 'memory.memsw.limit_in_bytes', bytes],
  ];
  for (const [cgroup, file, value] of settings) {
    if (cgroup === undefined) continue;
    mkdirSync(cgroup, { recursive: true });
    if (existsSync(join(cgroup, file))) writeFileSync(join(cgroup, file), String(value));
  }
}

/** Shows the sandbox its own memory cgroup, where the runner and language runtimes look for it. */
export function cgroupBinds({ memory }: Cgroups): [string, string][] {
  return memory === undefined ? [] : [[memory, isUnified() ? CGROUP_FS : join(CGROUP_FS, 'memory')]];
}
