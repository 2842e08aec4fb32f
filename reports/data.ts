/** What the command puts in the page, and the page's script reads. */
import type { Comparison } from '../core/compare';
import type { Checkpoints, PendingTrial, Trial } from '../core/result';
import type { TrialRow } from '../core/rows';

export type { TrialRow };

export interface Overview {
  name: string;
  /** The agents, models and sandboxes that took part. */
  setup: string[];
  unfinished: number;
  trials: TrialRow[];
  /** Set for several runs, which are never pooled. Each after the first is compared with the first. */
  runs?: { name: string; comparison?: Comparison }[];
}

export interface Action {
  /** A shell command, or a tool's name and arguments. */
  input: string;
  is_command: boolean;
  output: string;
  /** Such as "exit 2". Empty when all went well. */
  problem: string;
  seconds: number;
}

export interface TurnDetail {
  turn: number;
  prompt: { role: string; text: string }[];
  reasoning: string;
  reply: string;
  model_seconds: number | null;
  actions: Action[];
  /** What a turn that ran nothing was told. */
  correction: string;
  /** Set outside a program's main sequence. */
  sequence?: string | undefined;
  changed: string[];
}

export interface FileDiff {
  path: string;
  added: number;
  removed: number;
  hunks: string;
}

export interface Relative {
  id: string;
  status: Trial['status'] | 'deleted';
  reward: number | null;
  /** Whether the page can open it. */
  is_shown: boolean;
  branches: Branch[];
}

/** A fork, or a group of them. */
export interface Branch {
  turn: number;
  /** It has no `value` until it has finished. */
  group?: { id: string; value?: number | null | undefined } | undefined;
  forks: Relative[];
}

export interface Family {
  root: Relative;
  is_partial: boolean;
}

/** Each is packed by itself, and unpacked only when its trial is opened. */
export interface TrialDetail {
  result: Trial;
  /** Such as the agent, the model and its sampling. */
  setup?: string[];
  turns: TurnDetail[];
  /** These two are known while it runs, too. */
  fork_of?: TrialRow['fork_of'];
  checkpoints?: Checkpoints | undefined;
  family?: Family | undefined;
  /** Null if no patch could be taken. */
  diff: FileDiff[] | null;
  verifier_output: string;
  /** What a program printed. */
  log?: string;
  /** What is missing here, and why. */
  notes: string[];
}

/** The dashboard's first page. */
export interface Live {
  /** The gateway's time, since the browser's may be off. */
  now: number;
  health: string;
  queued: number;
  hosts: {
    host: string;
    name: string;
    slots: number;
    used: number;
    closed?: string | undefined;
    silent: boolean;
  }[];
  trials: (Pick<Required<PendingTrial>, 'id' | 'task' | 'submitted_at' | 'progress'> & { host: string })[];
  failures: TrialRow[];
  pauses: Record<string, string>[];
}

export const OVERVIEW_ID = 'overview';
export const detailId = (trialId: string): string => `trial:${trialId}`;
