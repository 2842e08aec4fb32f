import { messageOf } from '../../core/errors';
import type { TrialResult } from '../../core/result';
import type { Tokens } from '../../core/tokens';
import type { Message } from '../../core/trajectory';
import type { Api } from '../support/api';
import { OwnLoop } from './own-loop';
import { roll, type Kind } from './plan';
import type { Site } from './site';
import type { Variant } from './task';
import type { Workload } from './workload';

/** The variants in their shares, by who drives the trial. */
export const MIXES = {
  bash: ['plain', 'plain', 'plain', 'plain', 'fresh', 'credit'],
  program: ['program', 'program', 'program-credit'],
  external: ['external', 'external', 'external-credit'],
} satisfies Record<string, Variant[]>;
export type Driver = keyof typeof MIXES;

const driverOf = (variant: string): Driver =>
  (['program', 'external'] as const).find((driver) => variant.startsWith(driver)) ?? 'bash';

/** On Kubernetes a program is uploaded to each of its pods, so more of them would fill the slots with uploads. */
export const DEFAULT_MIXES: Record<'docker' | 'kubernetes', Variant[]> = {
  docker: Object.values(MIXES).flat(),
  kubernetes: [...MIXES.bash, ...MIXES.bash, ...MIXES.bash, ...MIXES.program],
};

/** What a trainer saw of one trial, and what the harness did to it. */
export interface Observed<V extends string = string> {
  id: string;
  variant: V;
  driver: Driver;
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

export const newTrial = <V extends string>(id: string, variant: V): Observed<V> => ({
  id,
  variant,
  driver: driverOf(variant),
  accepted: false,
  leftBehind: [],
});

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
        const trial = newTrial(`trial-${index}`, variant);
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
    const { id, variant, driver } = trial;
    try {
      await this.api.submit(id, this.workload.requestFor(id, variant, this.site.policyUrl));
      trial.accepted = true;
      // Side by side, so that a leak is looked for at once, and a loop that is left waiting counts as a lost trial.
      const [ending] = await Promise.all([
        this.endingOf(id),
        driver === 'external' && new OwnLoop(this.api, id).drive(),
      ]);
      Object.assign(trial, ending);
      if (ending.result.status !== 'scored') return trial;
      trial.messages = await this.api.messages(id);
      if (this.workload.hasTokens) trial.tokens = await this.api.tokens(id);
    } catch (error) {
      if (!this.signal.aborted) trial.refusal = messageOf(error);
    }
    return trial;
  }

  private async endingOf(
    id: string,
  ): Promise<Required<Pick<Observed, 'result' | 'resultAt' | 'leftBehind'>>> {
    const result = await this.api.result(id);
    const resultAt = Date.now();
    const left = (await this.site.sandboxes(id)).filter(({ isGoing }) => !isGoing);
    return { result, resultAt, leftBehind: left.map((sandbox) => sandbox.id) };
  }
}
