/** What a set of trials comes to. `run` prints it, and the report's page works it out again for each filter. */
import type { TrialResult } from './result';

export type Scored = Pick<
  TrialResult,
  | 'task'
  | 'group'
  | 'status'
  | 'stop_reason'
  | 'verifier_timed_out'
  | 'verifier_broken'
  | 'reward'
  | 'error'
  | 'timings'
>;

export interface Outcome {
  status: TrialResult['status'];
  cause: string;
  trials: number;
  mean_reward: number | null;
}

export interface Scoreboard {
  trials: number;
  scored: number;
  /** Over the scored trials: a trial without a reward is never a 0. */
  mean_reward: number | null;
  groups: number;
  /** Groups whose rewards differ. The others give GRPO no gradient. */
  groups_with_variance: number;
  /** `groups` is how many have at least k scored trials, and so count. */
  pass_at_k: { k: number; value: number; groups: number }[];
  outcomes: Outcome[];
}

const STATUS_ORDER = ['scored', 'failed', 'aborted'];

export const sum = (values: number[]): number => values.reduce((total, value) => total + value, 0);
export const mean = (values: number[]): number | null =>
  values.length > 0 ? sum(values) / values.length : null;
export const rewardsOf = (trials: Scored[]): number[] => trials.flatMap((trial) => trial.reward ?? []);
export const passes = (reward: number): boolean => reward >= 1;

/** Trials outside any group are compared with the others of their task. */
export const groupOf = ({ group, task }: Pick<Scored, 'group' | 'task'>): string => group ?? task;

export function groupBy<T>(items: T[], keyOf: (item: T) => string): Map<string, T[]> {
  const groups = new Map<string, T[]>();
  for (const item of items) {
    const key = keyOf(item);
    const known = groups.get(key);
    if (known) known.push(item);
    else groups.set(key, [item]);
  }
  return groups;
}

export function causeOf({ status, error, verifier_timed_out, verifier_broken, stop_reason }: Scored): string {
  if (status === 'aborted') return 'cancelled';
  if (!error && verifier_broken) return 'verifier_broken';
  return error?.kind ?? (verifier_timed_out ? 'verifier_timeout' : (stop_reason ?? 'unknown'));
}

/** The chance that k of these samples, drawn without replacement, hold a pass. It estimates pass@k without bias. */
export function passAtK(rewards: number[], k: number): number {
  const misses = rewards.filter((reward) => !passes(reward)).length;
  let allMiss = 1;
  for (let drawn = 0; drawn < k; drawn++) allMiss *= Math.max(misses - drawn, 0) / (rewards.length - drawn);
  return 1 - allMiss;
}

/** Powers of two, and the size of the largest group. */
function sizesUpTo(largest: number): number[] {
  const sizes = [];
  for (let k = 1; k < largest; k *= 2) sizes.push(k);
  return largest > 0 ? [...sizes, largest] : [];
}

function outcomesOf(trials: Scored[]): Outcome[] {
  const alike = groupBy(trials, (trial) => `${trial.status} ${causeOf(trial)}`).values();
  return [...alike]
    .flatMap((members) =>
      members.slice(0, 1).map((first) => ({
        status: first.status,
        cause: causeOf(first),
        trials: members.length,
        mean_reward: mean(rewardsOf(members)),
      })),
    )
    .sort((a, b) => STATUS_ORDER.indexOf(a.status) - STATUS_ORDER.indexOf(b.status) || b.trials - a.trials);
}

export function scoreboard(trials: Scored[]): Scoreboard {
  const rewards = rewardsOf(trials);
  const groups = [...groupBy(trials, groupOf).values()].map(rewardsOf);
  const largest = groups.reduce((most, group) => Math.max(most, group.length), 0);
  return {
    trials: trials.length,
    scored: rewards.length,
    mean_reward: mean(rewards),
    groups: groups.length,
    groups_with_variance: groups.filter((group) => new Set(group).size > 1).length,
    pass_at_k: sizesUpTo(largest).map((k) => {
      const chances = groups.filter((group) => group.length >= k).map((group) => passAtK(group, k));
      return { k, value: mean(chances) ?? 0, groups: chances.length };
    }),
    outcomes: outcomesOf(trials),
  };
}
