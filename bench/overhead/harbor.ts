import { mkdtempSync, readdirSync, readFileSync } from 'node:fs';
import { dirname, join } from 'node:path';
import { z } from 'zod';
import { exec } from './rig';

const time = z.string().transform(Date.parse);
const solvedTrial = z.object({
  started_at: time,
  finished_at: time,
  exception_info: z.null(),
  verifier: z.object({ finished_at: time }),
  verifier_result: z.object({ rewards: z.object({ reward: z.literal(1) }) }),
});

export interface HarborJob {
  taskDir: string;
  count: number;
  atOnce: number;
  /** The flags that choose the agent. It may be a module of this folder. */
  agent: string[];
  signal?: AbortSignal;
}

/**
 * The seconds from the first trial's start to the last reward, and to the last cleanup. They are by Harbor's own
 * clock, which leaves out its start-up as ours does. Throws unless every trial scores 1.
 */
export async function runHarbor(
  harbor: string,
  { taskDir, count, atOnce, agent, signal }: HarborJob,
): Promise<{ rewardedSec: number; finishedSec: number }> {
  const jobs = mkdtempSync(join(dirname(taskDir), 'jobs-'));
  const args = [
    ...['run', '-p', taskDir, ...agent, '-k', String(count), '-n', String(atOnce)],
    ...['-o', jobs, '--job-name', 'job', '--no-delete', '--quiet', '--yes'],
  ];
  await exec(harbor, args, { env: { ...process.env, HARBOR_TELEMETRY: '0', PYTHONPATH: __dirname }, signal });
  const trials = readdirSync(join(jobs, 'job'), { withFileTypes: true })
    .filter((entry) => entry.isDirectory())
    .map(({ name }) => readFileSync(join(jobs, 'job', name, 'result.json'), 'utf8'))
    .flatMap((text) => solvedTrial.safeParse(JSON.parse(text)).data ?? []);
  if (trials.length !== count) throw new Error(`Harbor solved only ${trials.length} of ${count} trials`);
  const startedAt = Math.min(...trials.map((trial) => trial.started_at));
  const untilLast = (times: number[]): number => (Math.max(...times) - startedAt) / 1000;
  return {
    rewardedSec: untilLast(trials.map((trial) => trial.verifier.finished_at)),
    finishedSec: untilLast(trials.map((trial) => trial.finished_at)),
  };
}

/** The seconds that `count` oracle trials take. */
export async function harborSeconds(
  harbor: string,
  taskDir: string,
  count: number,
  atOnce: number,
): Promise<number> {
  return (await runHarbor(harbor, { taskDir, count, atOnce, agent: ['-a', 'oracle'] })).finishedSec;
}
