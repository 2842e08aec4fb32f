import { checkTrial, type Finding } from './check';
import type { Injector } from './inject';
import type { Observed } from './load';
import type { Fault } from './plan';
import { Policy, type Call } from './policy';
import { requestFor, writeTask, type Variant } from './task';

/** A scripted policy, and its request log. */
export interface Endpoint {
  readonly url: string;
  callsOf(trial: string): Call[];
  /** Resolves once a call has met the fault. */
  inject(fault: Fault): Promise<void>;
  close(): void;
}

/** The trials of a run, and what must hold for them. */
export interface Workload<V extends string> {
  readonly policy: Endpoint;
  /** The variants in their shares. */
  readonly mix: V[];
  readonly hasTokens: boolean;
  writeTask(tasksDir: string): void;
  requestFor(id: string, variant: V | 'plain', policyUrl: string): object;
  /** `references` has a trial of each variant that ran before the first fault. */
  judge(
    trials: Observed<V>[],
    references: Observed<V>[],
    faults: Pick<Injector, 'takeovers' | 'hits'>,
  ): { findings: Finding[]; figures: Record<string, number> };
}

/** Trials without checkpoints, which end where they began. */
export async function stayingTrials(mix: Variant[]): Promise<Workload<Variant>> {
  const policy = await Policy.start();
  return {
    policy,
    mix,
    hasTokens: false,
    writeTask,
    requestFor,
    judge: (trials, references, { takeovers }) => ({
      findings: references.flatMap((reference) =>
        trials
          .filter(({ variant }) => variant === reference.variant)
          .flatMap((trial) => checkTrial(trial, reference, policy.callsOf(trial.id), takeovers)),
      ),
      figures: {},
    }),
  };
}
