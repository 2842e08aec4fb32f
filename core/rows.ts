/** The little of a result that lists and charts need. */
import { selectedBlock } from './credit/arrays';
import type { TrialResult } from './result';
import type { Scored } from './scoreboard';

export interface TrialRow
  extends Scored, Pick<TrialResult, 'id' | 'turns' | 'labels' | 'submitted_at' | 'finished_at' | 'fork_of'> {
  prompt_tokens: number | null;
  completion_tokens: number | null;
  /** What the credited block was worth. */
  delta: number | null;
  changed_tests: boolean;
  /** In a report of several runs. */
  run?: string | undefined;
}

/** Enough of a message to tell causes apart. */
const MESSAGE_LENGTH = 2000;

export function rowOf(result: TrialResult): TrialRow {
  const { id, task, group, status, stop_reason, verifier_timed_out, reward, error, timings } = result;
  const { turns, labels, submitted_at, finished_at, usage, credit, test_changes } = result;
  return {
    ...{ id, task, group, status, stop_reason, verifier_timed_out, reward, timings },
    ...{ turns, labels, submitted_at, finished_at },
    error: error && { ...error, message: error.message.slice(0, MESSAGE_LENGTH) },
    fork_of: result.fork_of,
    verifier_broken: result.verifier_broken,
    prompt_tokens: usage?.prompt_tokens ?? null,
    completion_tokens: usage?.completion_tokens ?? null,
    delta: selectedBlock(credit)?.delta ?? null,
    changed_tests: (test_changes?.paths.length ?? 0) > 0,
  };
}

/** The trials of one training step, or of one version of the weights. Means are over those that were scored. */
export interface StepRow {
  step: string;
  trials: number;
  reward: number | null;
  solved: number | null;
  turns: number | null;
  tokens: number | null;
  /** The share of the groups of two or more scored trials whose rewards are all equal. */
  flat: number | null;
  failed: number;
}

export interface TaskTally {
  task: string;
  scored: number;
  solved: number;
}
