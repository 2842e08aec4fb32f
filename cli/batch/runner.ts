/** Where a run's trials go: a worker in this process, or a deployment behind a gateway. */
import type { Trials } from '../../client/trials';
import type { PendingTrial, TrialResult } from '../../core/result';
import { FILE } from '../../store/store';
import type { HostWorker } from '../../workers/host/worker';
import type { Settings } from '../options/settings';
import type { Sample } from './plan';
import type { RunTasks } from './run-tasks';

export interface Runner {
  /** How many trials to have submitted at once. */
  readonly window: number;
  /** Who goes on with the trials that a stopped command leaves. */
  readonly heir: string;
  /** Returns whether this call started it. */
  submit(id: string, sample: Sample, signal: AbortSignal): Promise<boolean>;
  /** Once it resolves, the result is in this command's store. */
  result(id: string, sample: Sample, signal: AbortSignal): Promise<TrialResult>;
  cancel(id: string): Promise<unknown>;
  /** Those of the `open` trials that are running, and what keeps the others waiting. */
  look(open: Set<string>): Promise<{ running: PendingTrial[]; notice?: string | undefined }>;
  /** What to say of a trial that an earlier command started. */
  noticeOf?(sample: Sample, result: TrialResult): Promise<string | undefined>;
}

export function ownRunner(
  run: string,
  settings: Settings,
  trials: Trials,
  tasks: RunTasks,
  worker: HostWorker,
  own: Set<string>,
): Runner {
  const { leases } = worker.host;
  const held = [...leases.trialIds()].filter((id) => !own.has(id)).length;
  const crowded =
    held > 0
      ? `Other trials hold ${held} of this host's ${settings.maxConcurrent} slots. "trialflow ls" lists them.`
      : undefined;
  return {
    // Only a few more than can run, so that Ctrl-C is quick and a killed command leaves little behind.
    window: Math.max(64, 2 * settings.maxConcurrent),
    heir: '"trialflow worker" on this data directory resumes',
    async submit(id, { group, job }) {
      const { spec, taskDir, recording } = job;
      if (recording) await trials.store.put(id, FILE.replay, JSON.stringify(recording));
      const pinned = job.pinned ?? (await tasks.pin(taskDir));
      return trials.submit(id, spec, {
        timeouts: settings.timeouts,
        task_dir: taskDir,
        pinned,
        replay: recording !== undefined,
        group,
        run,
      });
    },
    result: (id, _sample, signal) => trials.result(id, signal),
    cancel: (id) => trials.cancel(id),
    async look(open) {
      const running = [];
      for (const id of leases.trialIds()) {
        const trial = open.has(id) ? await trials.get(id) : undefined;
        if (trial?.status === 'running') running.push(trial);
      }
      return {
        running,
        notice: worker.closedBecause === undefined ? crowded : `Waiting, because ${worker.closedBecause}`,
      };
    },
    noticeOf: ({ job }, result) => tasks.noticeOfEdit(job, result),
  };
}
