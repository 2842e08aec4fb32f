/** Turns a result into a `/run` answer, in the words of Harbor's agent server. */
import { TaskNotFoundError } from '../../../activities/task/find';
import type { StopReason, TrialResult } from '../../../core/result';

export interface RunResponse {
  reward: number;
  exit_status: string;
  eval_report: Record<string, unknown>;
  agent_metrics: Record<string, number>;
}

const EXIT_STATUS: Partial<Record<StopReason, string>> = {
  submitted: 'Submitted',
  max_turns: 'Submitted',
  format_errors: 'Submitted',
  agent_timeout: 'TimeLimitExceeded',
  response_length: 'SequenceLengthLimitExceeded',
  context_overflow: 'SequenceLengthLimitExceeded',
  sandbox_broken: 'AgentError',
};

function exitStatusOf({ status, error, stop_reason, verifier_timed_out }: TrialResult): string {
  if (status === 'aborted') return 'Flushed';
  if (error?.kind === 'host_lost') return 'Error: HostLost';
  if (error?.kind === 'task' && error.message.startsWith(TaskNotFoundError.opening)) return 'TaskNotFound';
  if (error) return error.kind === 'deadline' ? 'TimeLimitExceeded' : 'AgentError';
  return verifier_timed_out ? 'TimeLimitExceeded' : (EXIT_STATUS[stop_reason ?? 'submitted'] ?? 'Submitted');
}

/** miles averages each key over the samples that have it, so what was not measured is left out rather than 0. */
function metricsOf({ timings, turns, usage, program }: TrialResult): Record<string, number> {
  const { model, commands, verify, agent, create, queue = 0, total = 0 } = timings;
  const ratio = (part: number | undefined, whole: number | undefined): number | undefined =>
    part !== undefined && whole ? part / whole : undefined;
  const totalTime = total - queue;
  const metrics = {
    turns,
    tool_calls: program ? undefined : usage?.commands,
    untrained_token_share: program && 1 - program.main_share,
    rewritten_replies: program?.rewritten_replies,
    model_query_time_sum: model,
    model_query_time_avg: ratio(model, turns),
    env_execution_time_sum: commands,
    env_execution_time_avg: ratio(commands, usage?.commands),
    eval_time: verify,
    agent_run_time: agent,
    time_per_turn: ratio(agent, turns),
    model_time_ratio: ratio(model, totalTime),
    env_time_ratio: ratio(commands, totalTime),
    eval_time_ratio: ratio(verify, totalTime),
    total_time: totalTime,
    total_tool_time: commands,
    env_setup_time: create,
    n_input_tokens: usage?.prompt_tokens,
    n_output_tokens: usage?.completion_tokens,
  };
  return Object.fromEntries(
    Object.entries(metrics).filter((entry): entry is [string, number] => typeof entry[1] === 'number'),
  );
}

/** The protocol has no null: a trial without a verdict answers 0, and `eval_report.status` tells it from a real one. */
export function runResponse(result: TrialResult): RunResponse {
  const { id, status, stop_reason, error, credit, test_changes, reward, rewards } = result;
  const { verifier_broken, evidence, task_sha256 } = result;
  const verdict = status === 'aborted' ? undefined : (rewards?.reward ?? Object.values(rewards ?? {})[0]);
  return {
    reward: reward ?? verdict ?? 0,
    exit_status: exitStatusOf(result),
    eval_report: {
      ...rewards,
      trial_id: id,
      status,
      stop_reason,
      error,
      credit,
      test_changes,
      verifier_broken,
      evidence,
      task_sha256,
    },
    agent_metrics: metricsOf(result),
  };
}

/** For a call that has no result. */
export function emptyResponse(
  exitStatus: string,
  report: { status: 'failed' | 'aborted'; trial_id?: string; error: TrialResult['error'] },
): RunResponse {
  return { reward: 0, exit_status: exitStatus, eval_report: { ...report, credit: null }, agent_metrics: {} };
}
