import { messageOf } from '../../core/errors';
import type { TrialResult } from '../../core/result';
import type { Tokens } from '../../core/tokens';
import type { Message } from '../../core/trajectory';
import type { Api } from '../support/api';
import { roll, type Kind } from './plan';
import type { Site } from './site';
import type { Variant } from './task';
import type { Workload } from './workload';

/** The variants in their shares, by who drives the trial. */
export const MIXES = {
  bash: ['plain', 'plain', 'plain', 'plain', 'fresh', 'credit'],
  program: ['program', 'program', 'program-credit'],
} satisfies Record<string, Variant[]>;

/** On Kubernetes a program is uploaded to each of its pods, so more of them would fill the slots with uploads. */
export const BOTH: Record<'docker' | 'kubernetes', Variant[]> = {
  docker: [...MIXES.bash, ...MIXES.program],
  kubernetes: [...MIXES.bash, ...MIXES.bash, ...MIXES.bash, ...MIXES.program],
};

/** What a trainer saw of one trial, and what the harness did to it. */
export interface Observed<V extends string = string> {
  id: string;
  variant: V;
  accepted: boolean;
  /** The fault that was aimed at this trial. There is at most one. */
  hit?: Kind;
  /** It had a sandbox on a node when that was killed. */
  onKilledNode?: boolean;
  /** Its cancel was acknowledged before the agent had finished. */
  mustAbort?: boolean;
  result?: TrialResult;
  resultAt?: number;
  /** The sandboxes that nobody had removed when the result was final. */
  leftBehind: string[];
  messages?: Message[];
  tokens?: Tokens;
  /** An answer from the gateway that a trainer should never get. */
  refusal?: string;
}

/** Keeps trials in flight over HTTP, as a trainer does. */
export class Load<V extends string = string> {
  readonly trials: Observed<V>[] = [];
  private stopped = false;

  constructor(
    private readonly api: Api,
    private readonly site: Site,
    private readonly workload: Workload<V>,
    private readonly signal: AbortSignal,
  ) {}

  get inFlight(): Observed[] {
    return this.trials.filter((trial) => !trial.result && trial.refusal === undefined);
  }

  /** Resolves after `stop`, when the last trial has ended. */
  async keep(count: number, seed: number): Promise<void> {
    const { mix } = this.workload;
    const lane = async (): Promise<void> => {
      while (!this.stopped && !this.signal.aborted) {
        const index = this.trials.length;
        const variant = mix[Math.floor(mix.length * roll(seed, 'variant', index))] as V;
        const trial: Observed<V> = { id: `trial-${index}`, variant, accepted: false, leftBehind: [] };
        this.trials.push(trial);
        await this.follow(trial);
      }
    };
    await Promise.all(Array.from({ length: count }, lane));
  }

  stop(): void {
    this.stopped = true;
  }

  async follow(trial: Observed<V>): Promise<Observed<V>> {
    const { id, variant } = trial;
    try {
      await this.api.submit(id, this.workload.requestFor(id, variant, this.site.policyUrl));
      trial.accepted = true;
      trial.result = await this.api.result(id);
      trial.resultAt = Date.now();
      trial.leftBehind = (await this.site.sandboxes(id))
        .filter(({ isGoing }) => !isGoing)
        .map((sandbox) => sandbox.id);
      if (trial.result.status !== 'scored') return trial;
      trial.messages = await this.api.messages(id);
      if (this.workload.hasTokens) trial.tokens = await this.api.tokens(id);
    } catch (error) {
      if (!this.signal.aborted) trial.refusal = messageOf(error);
    }
    return trial;
  }
}
