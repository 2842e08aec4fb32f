import { readdirSync, readFileSync } from 'node:fs';
import { dirname, join } from 'node:path';
import { exec } from './rig';

interface HarborResult {
  started_at: string;
  finished_at: string;
  verifier_result: { rewards: { reward: number } } | null;
}

/** The seconds that `count` oracle trials take by Harbor's own clock, which leaves out its start-up as ours does. */
export async function harborSeconds(
  harbor: string,
  taskDir: string,
  count: number,
  atOnce: number,
): Promise<number> {
  const jobs = join(dirname(taskDir), 'jobs');
  const args = [
    ...['run', '-p', taskDir, '-a', 'oracle', '-k', String(count), '-n', String(atOnce)],
    ...['-o', jobs, '--job-name', 'job', '--no-delete', '--quiet', '--yes'],
  ];
  await exec(harbor, args, { env: { ...process.env, HARBOR_TELEMETRY: '0' } });
  const results = readdirSync(join(jobs, 'job'), { withFileTypes: true })
    .filter((entry) => entry.isDirectory())
    .map(
      ({ name }) => JSON.parse(readFileSync(join(jobs, 'job', name, 'result.json'), 'utf8')) as HarborResult,
    );
  if (results.filter((result) => result.verifier_result?.rewards.reward === 1).length !== count)
    throw new Error("Harbor's oracle failed");
  const startedAt = Math.min(...results.map((result) => Date.parse(result.started_at)));
  return (Math.max(...results.map((result) => Date.parse(result.finished_at))) - startedAt) / 1000;
}
