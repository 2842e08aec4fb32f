import { messageOf } from '../../core/errors';
import type { TrialResult } from '../../core/result';
import type { Message } from '../../core/trajectory';
import type { Api } from '../support/api';
import { roll, type Kind, type On } from './plan';
import type { Site } from './site';
import { requestFor, type Variant } from './task';

/** The variants in their shares, by who drives the trial. */
export const MIXES = {
  bash: ['plain', 'plain', 'plain', 'plain', 'fresh', 'credit'],
  program: ['program', 'program', 'program-credit'],
} satisfies Record<string, Variant[]>;

/** On Kubernetes a program is uploaded to each of its pods, so more of them would fill the slots with uploads. */
export const BOTH: Record<On, Variant[]> = {
  docker: [...MIXES.bash, ...MIXES.program],
  kubernetes: [...MIXES.bash, ...MIXES.bash, ...MIXES.bash, ...MIXES.program],
};

/** What a trainer saw of one trial, and what the harness did to it. */
export interface Observed {
  id: string;
  variant: Variant;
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
  /** An answer from the gateway that a trainer should never get. */
  refusal?: string;
}

/** Keeps trials in flight over HTTP, as a trainer does. */
export class Load {
  readonly trials: Observed[] = [];
  private stopped = false;

  constructor(
    private readonly api: Api,
    private readonly site: Site,
    private readonly signal: AbortSignal,
  ) {}

  get inFlight(): Observed[] {
    return this.trials.filter((trial) => !trial.result && trial.refusal === undefined);
  }

  /** Resolves after `stop`, when the last trial has ended. */
  async keep(count: number, mix: Variant[], seed: number): Promise<void> {
    const lane = async (): Promise<void> => {
      while (!this.stopped && !this.signal.aborted) {
        const index = this.trials.length;
        const variant = mix[Math.floor(mix.length * roll(seed, 'variant', index))] ?? 'plain';
        const trial: Observed = { id: `trial-${index}`, variant, accepted: false, leftBehind: [] };
        this.trials.push(trial);
        await this.follow(trial);
      }
    };
    await Promise.all(Array.from({ length: count }, lane));
  }

  stop(): void {
    this.stopped = true;
  }

  async follow(trial: Observed): Promise<Observed> {
    const { id, variant } = trial;
    try {
      await this.api.submit(id, requestFor(id, variant, this.site.policyUrl));
      trial.accepted = true;
      trial.result = await this.api.result(id);
      trial.resultAt = Date.now();
      trial.leftBehind = (await this.site.sandboxes(id))
        .filter(({ isGoing }) => !isGoing)
        .map((sandbox) => sandbox.id);
      if (trial.result.status === 'scored') trial.messages = await this.api.messages(id);
    } catch (error) {
      if (!this.signal.aborted) trial.refusal = messageOf(error);
    }
    return trial;
  }
}
