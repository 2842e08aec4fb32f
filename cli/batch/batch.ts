/** Runs a list of trials, for `run` and `demo`. */
import { setMaxListeners } from 'node:events';
import { join } from 'node:path';
import type { Logger } from 'pino';
import type { Trial, TrialResult } from '../../core/result';
import { printSummary } from '../../reports/summary';
import { plain } from '../../reports/text';
import { openStore } from '../../store/open';
import { drawId } from '../../store/runs';
import type { Store } from '../../store/store';
import { createLogger } from '../../system/log';
import { repeat } from '../../system/repeat';
import { batchPool } from '../../workers/host/batch-pools';
import type { Settings } from '../options/settings';
import { nextSignal, withTrials } from '../session';
import { withWorker } from '../with-worker';
import { EndpointWatch } from './endpoint-watch';
import { GatewayRunner } from './gateway-runner';
import { newRun, planRun, type Job, type RunIdentity, type Sample } from './plan';
import { Progress } from './progress';
import { RunTasks } from './run-tasks';
import { ownRunner, type Runner } from './runner';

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
  private readonly endpoint = new EndpointWatch();
  /** A signal, or the endpoint's failure. */
  private interruption?: NodeJS.Signals | 'endpoint';
  private lastWords?: string;
  private readonly leaving = new AbortController();

  constructor(
    private readonly samples: Sample[],
    private readonly runner: Runner,
    private readonly json: boolean,
  ) {
    const kept = samples.flatMap(({ scored }) => scored ?? []);
    this.progress = new Progress(samples.length - kept.length, kept);
    setMaxListeners(0, this.leaving.signal);
  }

  async run(signalled: Promise<NodeJS.Signals>, log: Logger): Promise<Omit<BatchOutcome, 'embedded'>> {
    void signalled.then((signal) => this.interrupt(signal));
    const watching = this.watch(log);
    const finished = this.samples.map(({ scored }) => scored);
    // All lanes draw from one iterator, so a sample costs nothing until its turn comes.
    const waiting = this.samples.entries();
    const lane = async (): Promise<void> => {
      for (const [at, sample] of waiting) finished[at] ??= await this.runSample(sample);
    };
    try {
      await Promise.all(Array.from({ length: this.runner.window }, lane));
    } finally {
      this.leaving.abort();
      await watching;
      this.progress.clear();
    }
    const results = finished.filter((result) => result !== undefined);
    printSummary(results, this.json ? console.error : console.log);
    if (this.lastWords !== undefined)
      console.error(plain(`Stopped early, because the endpoint has not served one call: ${this.lastWords}`));
    const failed = results.some((result) => result.status !== 'scored');
    const { interruption } = this;
    return {
      results,
      exitCode: interruption === 'SIGTERM' ? 143 : interruption?.startsWith('SIG') ? 130 : failed ? 1 : 0,
    };
  }

  private async runSample(sample: Sample): Promise<TrialResult | undefined> {
    for (let draw = sample.draws; !this.isInterrupted(); draw++) {
      const { result, isOurs } = await this.runTrial(drawId(sample.id, draw), sample);
      // What an earlier command left unfinished may have been cancelled, or have lost its sandbox since.
      if (result && !isOurs && result.status !== 'scored' && !this.isInterrupted()) {
        this.progress.forget(result.id);
        continue;
      }
      if (!result) break;
      const notice = !isOurs && (await this.runner.noticeOf?.(sample, result));
      if (notice) this.progress.say(notice);
      if (this.json) this.progress.aside(() => console.log(JSON.stringify(result)));
      this.see([result]);
      return result;
    }
    return undefined;
  }

  private async runTrial(id: string, sample: Sample): Promise<{ result?: TrialResult; isOurs: boolean }> {
    let isOurs = true;
    try {
      isOurs = await this.runner.submit(id, sample, this.leaving.signal);
      this.open.add(id);
      if (this.isInterrupted() && this.interruption !== 'SIGTERM') await this.runner.cancel(id);
      return { result: await this.runner.result(id, sample, this.leaving.signal), isOurs };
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

  private see(trials: Trial[]): void {
    for (const trial of trials) this.progress.update(trial);
    const words = this.endpoint.see(trials);
    if (words === undefined || this.isInterrupted() || this.open.size === 0) return;
    this.lastWords = words;
    void this.interrupt('endpoint');
  }

  private async interrupt(cause: NonNullable<Batch['interruption']>): Promise<void> {
    this.interruption = cause;
    if (cause === 'SIGTERM') {
      this.progress.say(`Stopping. ${this.runner.heir} the ${this.open.size} unfinished trials.`);
      return this.leaving.abort();
    }
    this.progress.say('Cancelling and cleaning up…');
    const cancels = await Promise.allSettled([...this.open].map((id) => this.runner.cancel(id)));
    const missed = cancels.filter(({ status }) => status === 'rejected').length;
    if (missed === 0) return;
    this.progress.say(`Some could not be cancelled. ${this.runner.heir} those ${missed} trials.`);
    this.leaving.abort();
  }

  private watch(log: Logger): Promise<void> {
    let [said, count]: [string | undefined, number] = [undefined, 0];
    const look = async (): Promise<void> => {
      const { running, notice } = await this.runner.look(this.open);
      if (notice !== undefined && notice !== said) this.progress.say(notice);
      [said, count] = [notice, running.length];
      this.see(running);
    };
    return repeat('progress', () => PROGRESS_MS + 20 * count, look, this.leaving.signal, log);
  }
}

async function plan(
  store: Store,
  jobs: Job[],
  run: RunIdentity,
  sandbox: string,
  json: boolean,
): Promise<Sample[]> {
  const samples = await planRun(store, jobs, run, sandbox);
  const kept = samples.flatMap(({ scored }) => scored ?? []);
  if (kept.length > 0)
    console.error(
      `Going on with the run ${run.name}: ${kept.length} of ${samples.length} trials are scored. Another --name starts afresh.`,
    );
  if (json) for (const result of kept) console.log(JSON.stringify(result));
  return samples;
}

/** With `gateway`, the trials run on the deployment at that URL. */
export async function runBatch(
  jobs: Job[],
  given: Settings,
  json: boolean,
  run: RunIdentity = newRun(),
  gateway?: string,
): Promise<BatchOutcome> {
  const settings = { ...given, pool: batchPool(given) };
  const log = createLogger(
    settings.logLevel,
    settings.logLevel === 'debug' ? undefined : join(settings.dataDir, 'run.log'),
  );
  if (gateway !== undefined) {
    const store = await openStore(settings.trialsDir);
    const runner = new GatewayRunner(gateway, run.name, store);
    await runner.check();
    const samples = await plan(store, jobs, { ...run, isRemote: true }, "deployment's", json);
    return { ...(await new Batch(samples, runner, json).run(nextSignal(), log)), embedded: false };
  }
  const signalled = nextSignal();
  return withTrials(settings, async (trials, temporal) => {
    const samples = await plan(trials.store, jobs, run, settings.pool.sandbox, json);
    const tasks = new RunTasks(trials.store, settings.dataDir);
    for (const { job, scored } of samples) {
      const notice = scored && (await tasks.noticeOfEdit(job, scored));
      if (notice) console.error(plain(notice));
    }
    return withWorker(settings, temporal, trials.store, log, async (worker) => {
      const own = new Set(samples.map(({ id, draws }) => drawId(id, draws)));
      const runner = ownRunner(run.name, settings, trials, tasks, worker, own);
      return {
        ...(await new Batch(samples, runner, json).run(signalled, log)),
        embedded: temporal.uiUrl !== undefined,
      };
    });
  });
}
