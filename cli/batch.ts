/** Runs a list of trials on a worker in this process, for `run` and `demo`. */
import { setMaxListeners } from 'node:events';
import { join } from 'node:path';
import pLimit from 'p-limit';
import { drawId } from '../activities/store/runs';
import { FILE } from '../activities/store/store';
import type { Trials } from '../client/trials';
import type { TrialResult } from '../core/result';
import { batchPool } from '../workers/batch-pools';
import type { HostWorker } from '../workers/host';
import { createLogger } from '../workers/log';
import { repeat } from '../workers/repeat';
import { newRun, planRun, type Job, type RunIdentity, type Sample } from './plan';
import { Progress } from './progress';
import { nextSignal, withTrials } from './session';
import type { Settings } from './settings';
import { printSummary } from './summary';
import { withWorker } from './with-worker';

const PROGRESS_MS = 400;

export interface BatchOutcome {
  results: TrialResult[];
  exitCode: number;
  /** Whether Temporal is the embedded server. */
  embedded: boolean;
}

class Batch {
  private readonly open = new Set<string>();
  private readonly progress: Progress;
  private interruption?: NodeJS.Signals;
  private readonly leaving = new AbortController();

  constructor(
    private readonly samples: Sample[],
    private readonly settings: Settings,
    private readonly trials: Trials,
    private readonly json: boolean,
  ) {
    this.progress = new Progress(samples.filter(({ scored }) => !scored).length);
    setMaxListeners(0, this.leaving.signal);
  }

  async run(worker: HostWorker, signalled: Promise<NodeJS.Signals>): Promise<Omit<BatchOutcome, 'embedded'>> {
    void signalled.then((signal) => this.interrupt(signal));
    const own = new Set(this.samples.map(({ id, draws }) => drawId(id, draws)));
    const held = [...worker.host.leases.trialIds()].filter((id) => !own.has(id)).length;
    if (held > 0)
      this.progress.say(
        `Other trials hold ${held} of this host's ${this.settings.maxConcurrent} slots. "trialflow ls" lists them.`,
      );
    const watching = this.watch(worker);
    // Only a few more than can run are submitted, so that Ctrl-C is quick and a killed command leaves little behind.
    const window = pLimit(Math.max(64, 2 * this.settings.maxConcurrent));
    try {
      const finished = await Promise.all(
        this.samples.map(async (sample) => sample.scored ?? window(() => this.runSample(sample))),
      );
      const results = finished.filter((result) => result !== undefined);
      const failed = results.some((result) => result.status !== 'scored');
      return {
        results,
        exitCode: this.interruption === 'SIGTERM' ? 143 : this.interruption ? 130 : failed ? 1 : 0,
      };
    } finally {
      this.leaving.abort();
      await watching;
      this.progress.clear();
    }
  }

  private async runSample(sample: Sample): Promise<TrialResult | undefined> {
    for (let draw = sample.draws; !this.isInterrupted(); draw++) {
      const { result, isOurs } = await this.runTrial(drawId(sample.id, draw), sample);
      // What an earlier command left unfinished may have been cancelled, or have lost its sandbox since.
      if (result && !isOurs && result.status !== 'scored' && !this.isInterrupted()) {
        this.progress.forget(result.id);
        continue;
      }
      if (result && this.json) this.progress.aside(() => console.log(JSON.stringify(result)));
      if (result) this.progress.update(result);
      return result;
    }
    return undefined;
  }

  private async runTrial(
    id: string,
    { group, job }: Sample,
  ): Promise<{ result?: TrialResult; isOurs: boolean }> {
    const { spec, taskDir, recording } = job;
    if (recording) await this.trials.store.put(id, FILE.replay, JSON.stringify(recording));
    const isOurs = await this.trials.submit(id, spec, {
      timeouts: this.settings.timeouts,
      task_dir: taskDir,
      replay: recording !== undefined,
      group,
    });
    this.open.add(id);
    if (this.isInterrupted() && this.interruption !== 'SIGTERM') await this.trials.cancel(id);
    try {
      return { result: await this.trials.result(id, this.leaving.signal), isOurs };
    } catch (error) {
      if (this.leaving.signal.aborted) return { isOurs };
      throw error;
    } finally {
      this.open.delete(id);
    }
  }

  private isInterrupted(): boolean {
    return this.interruption !== undefined;
  }

  private async interrupt(signal: NodeJS.Signals): Promise<void> {
    this.interruption = signal;
    if (signal === 'SIGTERM') {
      this.progress.say(
        `Stopping. "trialflow worker" on this data directory resumes the ${this.open.size} unfinished trials.`,
      );
      return this.leaving.abort();
    }
    this.progress.say('Cancelling and cleaning up…');
    await Promise.allSettled([...this.open].map((id) => this.trials.cancel(id)));
  }

  private watch(worker: HostWorker): Promise<void> {
    let closedBecause: string | undefined;
    const look = async (): Promise<void> => {
      if (worker.closedBecause !== undefined && worker.closedBecause !== closedBecause)
        this.progress.say(`Waiting, because ${worker.closedBecause}`);
      closedBecause = worker.closedBecause;
      for (const id of worker.host.leases.trialIds()) {
        const trial = this.open.has(id) ? await this.trials.get(id) : undefined;
        if (trial?.status === 'running') this.progress.update(trial);
      }
    };
    return repeat(
      'progress',
      () => PROGRESS_MS + 20 * worker.host.leases.used,
      look,
      this.leaving.signal,
      worker.host.log,
    );
  }
}

export async function runBatch(
  jobs: Job[],
  given: Settings,
  json: boolean,
  run: RunIdentity = newRun(),
): Promise<BatchOutcome> {
  const settings = { ...given, pool: batchPool(given) };
  const log = createLogger(
    settings.logLevel,
    settings.logLevel === 'debug' ? undefined : join(settings.dataDir, 'run.log'),
  );
  const signalled = nextSignal();
  return withTrials(settings, async (trials, temporal) => {
    const samples = await planRun(trials.store, jobs, run, settings.pool.sandbox);
    const kept = samples.flatMap(({ scored }) => scored ?? []);
    if (kept.length > 0)
      console.error(
        `Going on with the run ${run.name}: ${kept.length} of ${samples.length} trials are scored. Another --name starts afresh.`,
      );
    if (json) for (const result of kept) console.log(JSON.stringify(result));
    return withWorker(settings, temporal, trials.store, log, async (worker) => {
      const outcome = await new Batch(samples, settings, trials, json).run(worker, signalled);
      printSummary(outcome.results, json ? console.error : console.log);
      return { ...outcome, embedded: temporal.uiUrl !== undefined };
    });
  });
}
