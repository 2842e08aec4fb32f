import { z } from 'zod';
import { assertRunnable } from '../../activities/sandbox/runnable';
import { TaskCache } from '../../activities/task/cache';
import { taskDirIn } from '../../activities/task/find';
import { loadTask } from '../../activities/task/task';
import { digestIn } from '../../core/names';
import { parseTrialRequest } from '../../core/request-checks';
import { parseTrialId } from '../../core/request';
import { number, table } from '../../reports/text';
import { openStore } from '../../store/open';
import { readResult, type Store } from '../../store/store';
import { readWork, type StoredWork } from '../../store/work';
import { runBatch } from '../batch/batch';
import type { Job } from '../batch/plan';
import { count, parseFlags } from '../options/flag-values';
import { gradingFrom, gradingSchema } from '../options/grading';
import { readSettings, type Settings } from '../options/settings';
import { venueOf } from '../options/tasks';
import { checkHost } from '../with-worker';

const regradeSchema = gradingSchema.extend({ samples: count, json: z.boolean().default(false) });

const rewardText = (reward: number | null | undefined): string =>
  typeof reward === 'number' ? number(reward) : 'none';

/** The task as it is today. One that was uploaded never changes. */
async function taskDirOf(work: StoredWork, store: Store, { dataDir, tasksDir }: Settings): Promise<string> {
  const sha256 = digestIn(work.task);
  if (sha256 !== undefined) return new TaskCache(store, dataDir).fetch(sha256);
  return tasksDir === undefined ? work.task_dir : taskDirIn(tasksDir, work.task);
}

export async function main(args: string[], commandFlags: unknown): Promise<number> {
  const flags = parseFlags(regradeSchema, commandFlags);
  const settings = readSettings(commandFlags, { waiting: false });
  const store = await openStore(settings.trialsDir);
  const ids = [...new Set(args.map(parseTrialId))];

  const jobs: Job[] = [];
  for (const id of ids) {
    const work = await readWork(store, id);
    const task = loadTask(await taskDirOf(work, store, settings));
    const spec = parseTrialRequest(
      { task: work.task, agent: { name: 'nop' }, regrade_of: id, ...gradingFrom(flags, work) },
      {},
    );
    assertRunnable(task, spec, venueOf(settings));
    jobs.push(...Array.from({ length: flags.samples }, () => ({ taskDir: task.dir, spec })));
  }
  await checkHost(settings);
  const { results, exitCode } = await runBatch(jobs, settings, flags.json);

  const rows = [['REGRADED', 'REWARD BEFORE', 'REWARD NOW']];
  for (const id of ids) {
    const now = results.filter((result) => result.regrade_of === id).map(({ reward }) => rewardText(reward));
    rows.push([id, rewardText((await readResult(store, id))?.reward), now.join(', ')]);
  }
  (flags.json ? console.error : console.log)(`\n${table(rows)}`);
  return exitCode;
}
