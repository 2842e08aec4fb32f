/** The rules of a task with [[steps]], which are Harbor's. */
import { meanOf } from './advantages';
import type { Verdict } from './outcome';
import type { Entry } from './trajectory';

export interface StepPlan {
  strategy: 'mean' | 'final';
  steps: { name: string; min_reward: Record<string, number> }[];
}

/** Each of a task's steps closes with an `end`. */
export function entriesByStep(entries: Entry[]): Entry[][] {
  const steps: Entry[][] = [[]];
  for (const entry of entries) {
    steps.at(-1)?.push(entry);
    if (entry.type === 'end') steps.push([]);
  }
  return steps;
}

/** A key that the verdict lacks misses any threshold. */
export function meets({ rewards }: Verdict, minReward: Record<string, number>): boolean {
  return Object.entries(minReward).every(([key, least]) => (rewards[key] ?? -Infinity) >= least);
}

/** The verdict on a trial whose steps gave `earlier`, then `last`. In a mean, a key that a step lacks counts as 0. */
export function combined(strategy: StepPlan['strategy'], earlier: Verdict[], last: Verdict): Verdict {
  if (strategy === 'final' || earlier.length === 0) return last;
  const all = [...earlier, last];
  const mean = (of: (verdict: Verdict) => number): number => meanOf(all.map(of));
  // The 0 that stands for a missing verdict must not bring in a key that the task never reports.
  const reported = all.filter(
    (verdict) => !verdict.timed_out && !verdict.verifier_broken && verdict.broken === undefined,
  );
  const keys = new Set((reported.length > 0 ? reported : all).flatMap(({ rewards }) => Object.keys(rewards)));
  const rewards = Object.fromEntries(
    [...keys].map((key) => [key, mean((verdict) => verdict.rewards[key] ?? 0)]),
  );
  return {
    ...last,
    rewards,
    reward: rewards.reward ?? mean((verdict) => verdict.reward),
    timed_out: all.some((verdict) => verdict.timed_out),
    ...(all.some((verdict) => verdict.verifier_broken) && { verifier_broken: true }),
    evidence: all.findLast((verdict) => verdict.evidence)?.evidence,
  };
}
