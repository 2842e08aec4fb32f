/** Where the machine's CPU time goes, from Linux's own counts. */
import { readFileSync } from 'node:fs';
import { cpus } from 'node:os';
import type { Deployment } from '../support/deployment';

const TICK_MS = 10;

/** Milliseconds, by who used them. */
export type CpuTimes = Record<string, number>;

export function processMs(pid: number | undefined): number {
  const stat = readFileSync(`/proc/${pid}/stat`, 'utf8');
  const [user, system] = stat
    .slice(stat.lastIndexOf(')') + 2)
    .split(' ')
    .slice(11, 13);
  return TICK_MS * (Number(user) + Number(system));
}

function cpuTimes({ worker, gateway, server }: Deployment): CpuTimes {
  const ours = {
    Worker: processMs(worker.pid),
    Temporal: processMs(server?.process.pid),
    Gateway: processMs(gateway.pid),
    'Policy and client': processMs(process.pid),
  };
  const busy = cpus().reduce((sum, { times }) => sum + times.user + times.nice + times.sys + times.irq, 0);
  return {
    ...ours,
    'Docker, sandboxes and the rest': Object.values(ours).reduce((rest, ms) => rest - ms, busy),
  };
}

/** Starts counting. The function that it returns gives the time used since, divided by `units`. */
export function countCpu(deployment: Deployment): (units: number) => CpuTimes {
  const before = cpuTimes(deployment);
  return (units) =>
    Object.fromEntries(
      Object.entries(cpuTimes(deployment)).map(([who, ms]) => [who, (ms - (before[who] ?? 0)) / units]),
    );
}
