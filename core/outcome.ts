import type { TestCounts } from './credit/utility';
import type { Credit, Retry, StopReason, TrialResult, Usage } from './result';
import type { EntryData } from './trajectory';

export type AgentEnd = EntryData['end'];

export interface Verdict {
  rewards: Record<string, number>;
  /** Kept beside the map because JSON converters may reorder its keys. */
  reward: number;
  timed_out: boolean;
  /** Set when the policy's work broke the sandbox, so that the verifier could not report. */
  broken?: string;
  /** The verifier reports on a canary, and gave nothing on this work. */
  verifier_broken?: boolean;
  evidence?: string;
  /** The report's test counts, or why there are none. */
  tests: TestCounts | { missing: string };
}

/** One of a task's [[steps]]. */
export interface StepFindings {
  name: string;
  stop_reason?: StopReason;
  verdict?: Verdict;
  not_run?: string;
}

/** What a host knows of a trial when it frees the slot. */
export interface Summary extends Partial<Pick<TrialResult, 'tool_rewards' | 'weight_versions' | 'program'>> {
  turns: number;
  usage: Usage;
  timings: Record<string, number>;
  retries: Retry[];
  credit_arrays?: Credit['arrays'];
}

export type TrialIdentity = Pick<
  TrialResult,
  'id' | 'task' | 'labels' | 'group' | 'submitted_at' | 'request_sha256'
>;

/** What has become known of a trial so far. */
export interface Findings extends Pick<TrialResult, 'fork_of' | 'checkpoints' | 'moves'> {
  host?: string;
  task_sha256?: string;
  end?: AgentEnd;
  verdict?: Verdict;
  steps?: StepFindings[];
  credit?: Credit;
  test_changes?: TrialResult['test_changes'];
  no_patch?: string;
  patch_omits?: TrialResult['patch_omits'];
  regrade_of?: string;
  summary?: Summary;
  error?: NonNullable<TrialResult['error']>;
  aborted?: boolean;
  abort_reason?: string;
  timings: Record<string, number>;
  retries: Retry[];
}

/** The verdict on work that kept the verifier from reporting. Leaving it out would let the policy dodge a penalty. */
export function zeroVerdict(
  why: string,
  flags: Partial<Pick<Verdict, 'timed_out' | 'broken' | 'verifier_broken' | 'evidence'>>,
): Verdict {
  return { rewards: { reward: 0 }, reward: 0, timed_out: false, tests: { missing: why }, ...flags };
}

type ForkedFrom = NonNullable<TrialResult['fork_of']>;

export const forkedFrom = ({ trial, turn, train_prefix }: ForkedFrom): ForkedFrom => ({
  trial,
  turn,
  ...(train_prefix && { train_prefix }),
});

/** A trial has a reward if it has a verdict, and no phase was ruled a failure. `blame` makes those rulings. */
export function resultOf(identity: TrialIdentity, findings: Findings, now: number): TrialResult {
  const { end, verdict, credit, summary, error } = findings;
  const status = findings.aborted ? 'aborted' : error || !verdict ? 'failed' : 'scored';
  const scored = status === 'scored';
  const evidence = [...new Set([end?.evidence ?? [], verdict?.evidence ?? []].flat())].join(' ');
  return {
    version: 1,
    id: identity.id,
    task: identity.task,
    status,
    stop_reason: verdict?.broken ? 'sandbox_broken' : (end?.stop_reason ?? null),
    stop_detail: end?.broken?.detail ?? verdict?.broken ?? null,
    reward: scored && verdict ? verdict.reward : null,
    rewards: verdict?.rewards ?? null,
    ...(findings.steps && {
      steps: findings.steps.map((step) => ({
        name: step.name,
        stop_reason: step.stop_reason ?? null,
        rewards: step.verdict?.rewards ?? null,
        not_run: step.not_run ?? null,
      })),
    }),
    verifier_timed_out: verdict?.timed_out ?? false,
    ...(verdict?.verifier_broken && { verifier_broken: true }),
    ...(scored && evidence !== '' && { evidence }),
    error: status === 'failed' ? (error ?? null) : null,
    ...(findings.abort_reason !== undefined && { abort_reason: findings.abort_reason }),
    turns: summary?.turns ?? 0,
    usage: summary?.usage ?? null,
    ...(summary?.program && { program: summary.program }),
    tool_rewards: summary?.tool_rewards ?? [],
    weight_versions: summary?.weight_versions ?? null,
    timings: {
      ...findings.timings,
      ...summary?.timings,
      total: (now - Date.parse(identity.submitted_at)) / 1000,
    },
    retries: [...findings.retries, ...(summary?.retries ?? [])],
    credit: scored && credit ? { ...credit, arrays: summary?.credit_arrays } : null,
    test_changes: findings.test_changes ?? null,
    login_shell: end?.login_shell,
    ...(!findings.test_changes && {
      no_patch: findings.no_patch ?? 'the trial ended before its work was exported',
    }),
    ...(findings.patch_omits && { patch_omits: findings.patch_omits }),
    regrade_of: findings.regrade_of ?? null,
    ...(findings.fork_of && { fork_of: forkedFrom(findings.fork_of) }),
    ...(findings.checkpoints && { checkpoints: findings.checkpoints }),
    ...(findings.moves && { moves: findings.moves }),
    labels: identity.labels,
    group: identity.group,
    host: findings.host ?? null,
    submitted_at: identity.submitted_at,
    finished_at: new Date(now).toISOString(),
    request_sha256: identity.request_sha256,
    task_sha256: findings.task_sha256,
  };
}
