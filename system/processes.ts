import { spawnSync } from 'node:child_process';
import { readdirSync, readFileSync } from 'node:fs';
import { setTimeout as sleep } from 'node:timers/promises';
import { z } from 'zod';
import { codeOf } from '../core/errors';
import { readText } from './files';

/** A process id with its start time, so that a reused id is never taken for the same process. */
export const processStampSchema = z.object({ pid: z.int(), started: z.string() });
export type ProcessStamp = z.output<typeof processStampSchema>;

function startTime(pid: number): string {
  if (process.platform !== 'linux')
    return spawnSync('ps', ['-o', 'lstart=', '-p', String(pid)], { encoding: 'utf8' }).stdout.trim();
  try {
    const stat = readFileSync(`/proc/${pid}/stat`, 'utf8');
    const fields = stat.slice(stat.lastIndexOf(')') + 2).split(' ');
    return fields[0] === 'Z' ? '' : (fields[19] ?? '');
  } catch {
    return '';
  }
}

export const stampOf = (pid: number): ProcessStamp => ({ pid, started: startTime(pid) });

/** A stamp as a file of its own. */
export const stampRecord = (pid: number): string => JSON.stringify({ version: 1, ...stampOf(pid) });

export const isAlive = ({ pid, started }: ProcessStamp): boolean =>
  started !== '' && startTime(pid) === started;

function childrenOf(pid: number): number[] {
  try {
    const lists = readdirSync(`/proc/${pid}/task`).map((task) =>
      readFileSync(`/proc/${pid}/task/${task}/children`, 'utf8'),
    );
    return lists.join(' ').split(' ').filter(Boolean).map(Number);
  } catch {
    return [];
  }
}

/** On Linux, the processes below one that is still alive, down to `depth` generations. */
export function descendantsOf(ancestor: ProcessStamp | undefined, depth = Infinity): ProcessStamp[] {
  const found: number[] = [];
  let generation = ancestor && isAlive(ancestor) ? [ancestor.pid] : [];
  for (let level = 0; level < depth && generation.length > 0; level++) {
    generation = generation.flatMap(childrenOf);
    found.push(...generation);
  }
  return found.map(stampOf);
}

/** Whether it is process 1 of a pid namespace below ours. */
export const isFirstOfNamespace = (stamp: ProcessStamp): boolean =>
  isAlive(stamp) && /^NSpid:.*\d\t1$/m.test(readText(`/proc/${stamp.pid}/status`) ?? '');

/** A negative id names a group. Succeeds if it is gone already. */
export function kill(pid: number, signal: NodeJS.Signals = 'SIGKILL'): void {
  try {
    process.kill(pid, signal);
  } catch (error) {
    if (codeOf(error) !== 'ESRCH') throw error;
  }
}

/** Resolves once they are all gone. */
export async function killAll(processes: ProcessStamp[]): Promise<void> {
  const giveUpAt = Date.now() + 30_000;
  for (let alive = processes.filter(isAlive); alive.length > 0; alive = alive.filter(isAlive)) {
    if (Date.now() > giveUpAt) throw new Error(`Process ${alive[0]?.pid} does not end when it is killed`);
    for (const { pid } of alive) kill(pid);
    await sleep(5);
  }
}
