import { isDeepStrictEqual } from 'node:util';
import { setTimeout as sleep } from 'node:timers/promises';
import { untilAborted } from '../../system/shared-work';
import { writeFiles } from '../../test/support/tasks';
import { Api } from '../support/api';
import { within } from '../support/program';
import type { Finding } from './check';
import { Injector } from './inject';
import { DEFAULT_MIXES, Load, MIXES, newTrial, type Driver, type Observed } from './load';
import { movingTrials } from './moves/workload';
import { OnHosts } from './moves/on-hosts';
import { OnDocker } from './on-docker';
import { planFaults, sharesOf, type Fault, type On } from './plan';
import type { Image } from './release';
import { reportOf, type Report } from './report';
import { SLOTS, type Site } from './site';
import { HOLDER } from './task';
import { stayingTrials, type Endpoint, type Workload } from './workload';

/** More than the slots, so that faults also find trials in the queue. */
const IN_FLIGHT = SLOTS + 1;
const SET_UP_MS = 180_000;
const PROGRESS_MS = 30_000;

export interface ChaosOptions {
  on: On;
  seed: number;
  faults: number;
  /** Whole kinds, or their starts. */
  kinds?: string[];
  agent?: Driver;
  gapMs: number;
  /** How long each closing check waits for the deployment to settle. */
  patienceSec: number;
  without?: string;
  image?: Image;
  evidence?: string;
}

/** One run: undisturbed trials for reference, then faults under load, then the checks. */
class Run<V extends string> {
  private readonly api: Api;
  private readonly load: Load<V>;
  private readonly injector: Injector;
  private readonly patienceMs: number;
  private readonly policy: Endpoint;

  constructor(
    private readonly options: ChaosOptions,
    private readonly site: Site,
    private readonly workload: Workload<V>,
    private readonly signal: AbortSignal,
  ) {
    this.api = new Api(site, signal);
    this.load = new Load(this.api, site, workload, signal);
    this.policy = workload.policy;
    this.injector = new Injector({ site, policy: this.policy, api: this.api, load: this.load }, signal);
    this.patienceMs = 1000 * options.patienceSec;
  }

  async play(plan: Fault[]): Promise<Report> {
    const { options, site, workload, load, injector } = this;
    const references = await this.bounded(SET_UP_MS, 'The undisturbed trials', this.runReferences());
    const startedAt = Date.now();
    const stuck = await this.disturb(plan);
    const closing = [
      ...(await this.leakedSandboxes()),
      ...(await this.leakedSlots()),
      ...(await this.bounded(SET_UP_MS, 'Reading the results again', this.changedResults())),
    ];
    const judged = workload.judge(load.trials, references, injector);
    const findings: Finding[] = [
      ...closing,
      ...judged.findings,
      ...[...stuck, ...site.processes.crashes].map((detail): Finding => ({
        what: 'process_failures',
        detail,
      })),
    ];
    return reportOf(options, {
      seconds: Math.round((Date.now() - startedAt) / 1000),
      landed: injector.landed.map(({ kind }) => kind),
      trials: load.trials,
      failedStarts: site.processes.failedStarts,
      findings,
      figures: judged.figures,
    });
  }

  saveTimeline(dir: string): void {
    const { landed, takeovers, hits } = this.injector;
    const trials = this.load.trials.map((trial) => ({
      ...trial,
      messages: undefined,
      tokens: undefined,
      calls: this.policy
        .callsOf(trial.id)
        .map((call) => ({ ...call, messages: undefined, prompt: undefined, sampled: undefined })),
    }));
    writeFiles(dir, {
      'timeline.json': JSON.stringify({ faults: landed, takeovers, hits, trials }, null, 2),
    });
  }

  private runReferences(): Promise<Observed<V>[]> {
    const run = async (variant: V): Promise<Observed<V>> => {
      const trial = await this.load.follow(newTrial(`undisturbed-${variant}`, variant));
      if (trial.result?.reward === 1 && (!variant.endsWith('credit') || trial.result.credit?.status === 'ok'))
        return trial;
      throw new Error(`An undisturbed trial went wrong: ${trial.refusal ?? JSON.stringify(trial.result)}`);
    };
    return Promise.all([...new Set(this.workload.mix)].map(run));
  }

  private async disturb(plan: Fault[]): Promise<string[]> {
    const { load, policy, injector, signal } = this;
    const loading = load.keep(IN_FLIGHT, this.options.seed);
    // So that even the first fault finds recorded turns to endanger.
    await within(SET_UP_MS, signal, () => load.trials.some(({ id }) => policy.callsOf(id).length > 2));
    const progress = setInterval(
      () => console.error(`${injector.landed.length} of ${plan.length} faults, ${load.trials.length} trials`),
      PROGRESS_MS,
    );
    const stuck = await injector.run(plan).finally(() => clearInterval(progress));
    load.stop();
    await Promise.race([loading, sleep(this.patienceMs, undefined, { signal })]);
    return stuck;
  }

  /** A sandbox may outlive neither its trial's result nor the run. */
  private async leakedSandboxes(): Promise<Finding[]> {
    const leaked = new Map<string, Finding>();
    for (const { id: trial, leftBehind } of this.load.trials)
      for (const id of leftBehind)
        leaked.set(id, { what: 'sandboxes_leaked', trial, detail: 'listed when the result was final' });
    const isGoing = async (): Promise<boolean> =>
      (await this.site.sandboxes()).some(({ isGoing }) => isGoing);
    await within(this.patienceMs, this.signal, async () => !(await isGoing()), 1000);
    for (const { id, trial } of await this.site.sandboxes())
      leaked.set(id, { what: 'sandboxes_leaked', trial, detail: 'listed at the end' });
    return [...leaked.values()];
  }

  /** Trials that the policy never answers must be able to fill every slot at once. */
  private async leakedSlots(): Promise<Finding[]> {
    const ids = Array.from({ length: SLOTS }, (_, index) => `${HOLDER}-${index}`);
    const waiting = (): string[] => ids.filter((id) => this.policy.callsOf(id).length === 0);
    const request = (id: string): object => this.workload.requestFor(id, 'plain', this.site.policyUrl);
    await this.bounded(
      SET_UP_MS,
      'Submitting',
      Promise.all(ids.map((id) => this.api.submit(id, request(id)))),
    );
    await within(this.patienceMs, this.signal, () => waiting().length === 0);
    return waiting().map((trial) => ({ what: 'slots_leaked', trial, detail: 'it got no slot' }));
  }

  /** Submitting a finished trial again must give the result that it had, and start nothing. */
  private async changedResults(): Promise<Finding[]> {
    const findings: Finding[] = [];
    for (const { id, variant, result } of this.load.trials) {
      if (!result) continue;
      const again = await this.api.submit(id, this.workload.requestFor(id, variant, this.site.policyUrl));
      if (!isDeepStrictEqual(again, result))
        findings.push({ what: 'results_changed', trial: id, detail: JSON.stringify([result, again]) });
    }
    return findings;
  }

  private bounded<T>(limitMs: number, what: string, work: Promise<T>): Promise<T> {
    const limit = new AbortController();
    const timer = setTimeout(() => limit.abort(new Error(`${what} took over ${limitMs / 1000} s`)), limitMs);
    return untilAborted(work, limit.signal).finally(() => clearTimeout(timer));
  }
}

async function siteFor({ on, without, image }: ChaosOptions, policyUrl: string): Promise<Site> {
  if (on === 'docker') return new OnDocker(policyUrl, without);
  const { OnKubernetes } = await import('./on-kubernetes.js');
  return new OnKubernetes(policyUrl, image);
}

async function runOn<V extends string>(
  site: Site,
  workload: Workload<V>,
  plan: Fault[],
  options: ChaosOptions,
  interrupted: AbortSignal,
): Promise<Report> {
  const { evidence } = options;
  const over = new AbortController();
  const run = new Run(options, site, workload, AbortSignal.any([interrupted, over.signal]));
  try {
    workload.writeTask(site.tasksDir);
    return await untilAborted(
      site.start().then(() => run.play(plan)),
      interrupted,
    );
  } finally {
    over.abort();
    try {
      if (evidence !== undefined) run.saveTimeline(evidence);
    } finally {
      await site.close(evidence).finally(() => workload.policy.close());
    }
  }
}

export async function runChaos(options: ChaosOptions, interrupted: AbortSignal): Promise<Report> {
  const { on, seed, faults, kinds, gapMs, agent, without } = options;
  if (without !== undefined && on !== 'docker') throw new Error('--without works only with --on docker.');
  const plan = planFaults(seed, faults, sharesOf(on, kinds), gapMs);
  if (on === 'hosts') {
    if (agent !== undefined && agent !== 'bash') throw new Error('--on hosts runs only the bash agent.');
    const workload = await movingTrials();
    const { url, tokenizersDir } = workload.policy;
    return runOn(new OnHosts(url, tokenizersDir), workload, plan, options, interrupted);
  }
  const workload = await stayingTrials(agent ? MIXES[agent] : DEFAULT_MIXES[on]);
  return runOn(await siteFor(options, workload.policy.url), workload, plan, options, interrupted);
}
