import { join } from 'node:path';
import { z } from 'zod';
import { defaultDataDir, openDataDir } from '../../system/data-dir';
import { listDir } from '../../system/files';
import { readRecording } from '../../activities/agent/recording';
import { quote } from '../../activities/sandbox/shell';
import { parseTrialRequest } from '../../core/request-checks';
import { runBatch } from '../batch/batch';
import type { Job } from '../batch/plan';
import { readSettings } from '../options/settings';
import { checkHost } from '../with-worker';

const EXAMPLES = join(__dirname, '..', '..', '..', 'examples');

async function bundledJobs(): Promise<Job[]> {
  const jobs: Job[] = [];
  for (const task of listDir(join(EXAMPLES, 'recordings')).sort()) {
    for (const file of listDir(join(EXAMPLES, 'recordings', task)).sort()) {
      const recording = await readRecording(join(EXAMPLES, 'recordings', task, file));
      const request = { task, agent: { max_turns: 8 }, credit: { key: task }, labels: { run: 'demo' } };
      jobs.push({
        taskDir: join(EXAMPLES, 'tasks', task),
        spec: parseTrialRequest(request, { replay: true }),
        recording,
      });
    }
  }
  return jobs;
}

export async function main(_args: string[], commandFlags: unknown): Promise<number> {
  const flags = z.record(z.string(), z.unknown()).parse(commandFlags);
  const settings = readSettings({ sandbox: 'local', ...flags }, { waiting: false });
  await checkHost(settings);
  const jobs = await bundledJobs();
  console.log(
    `Running ${jobs.length} trials of the bundled tasks as Temporal workflows, in the ${settings.pool.sandbox} sandbox.`,
  );
  console.log(
    'The policy is a recorded script, not a model. The commands, the tests and the credit are real.\n',
  );

  const { results, exitCode, embedded } = await runBatch(jobs, settings, false);
  const [first] = results;
  if (!first) return exitCode;
  const program = process.env.npm_lifecycle_event === 'start' ? 'npx trialflow' : 'trialflow';
  const where =
    flags.dataDir === undefined || settings.dataDir === openDataDir(defaultDataDir()).path
      ? ''
      : ` --data-dir ${quote(settings.dataDir)}`;
  console.log('\nEdit credit is what the verdict loses when that edit alone is taken out. Next:\n');
  console.log(`  ${program} show ${first.id}${where}\n      its turns, patch, verdict and credit`);
  console.log(`  ${program} report${where}\n      writes a page on all of them`);
  console.log(
    embedded
      ? `  ${program} ui${where}\n      opens these trials in the Temporal UI`
      : "  Your Temporal UI lists these trials under TrialflowLabels = 'run=demo'.",
  );
  return exitCode;
}
