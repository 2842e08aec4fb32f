/** The Agent Trajectory Interchange Format, v1.7. Later versions add nothing that a trial has. */
import { z } from 'zod';
import { callsIn } from '../../activities/agent/actions';
import { firstOwnTurn } from '../../core/checkpoints';
import type { TrialResult } from '../../core/result';
import { summarize } from '../../core/summary';
import { reasoningOf, textOf, type EntryOf, type Reply, type Trajectory } from '../../core/trajectory';
import { logIn, turnsIn, type Turn } from '../../core/turns';
import { agentOf } from './common';

interface Call {
  tool_call_id: string;
  function_name: string;
  arguments: Record<string, unknown>;
}

const argumentsSchema = z.record(z.string(), z.unknown());

/** Commands that came as text, or from no policy at all, become calls too, so that viewers list them. */
function callsOf({ turn, reply, runs }: Turn): Call[] {
  const made = reply ? callsIn(reply.data.message) : [];
  const idAt = (index: number): string => `call_${turn}_${index}`;
  if (made.length > 0)
    return made.map(({ callId, name, args }, index) => ({
      tool_call_id: callId || idAt(index),
      function_name: name,
      arguments: argumentsSchema.safeParse(args?.value).data ?? {},
    }));
  return runs.flatMap(({ data }, index) =>
    'command' in data
      ? { tool_call_id: idAt(index), function_name: 'bash', arguments: { command: data.command } }
      : [],
  );
}

/** What the policy was told. Where the loop ended first, the output itself. */
function resultsOf({ answers, runs }: Turn, calls: Call[]): object[] {
  // Every call gets one answer, in order.
  if (answers.length > 0)
    return answers.map((answer, index) => ({
      source_call_id: calls[index]?.tool_call_id,
      content: textOf(answer),
    }));
  const unanswered = [...calls];
  const isCallOf = ({ data }: EntryOf<'command' | 'tool'>, call: Call): boolean =>
    'command' in data ? call.arguments.command === data.command : call.function_name === data.name;
  return runs.map((run) => {
    const index = unanswered.findIndex((call) => isCallOf(run, call));
    return { source_call_id: unanswered.splice(0, index + 1).at(-1)?.tool_call_id, content: run.data.output };
  });
}

function metricsOf({ usage, tokens }: Reply): object | undefined {
  if (!usage && !tokens) return undefined;
  const logprobs = tokens?.pieces.flatMap((piece) => piece.logprobs);
  return {
    ...usage,
    completion_token_ids: tokens?.pieces.flatMap((piece) => piece.ids),
    // The format has no way to mark a gap.
    logprobs: logprobs?.includes(null) ? undefined : logprobs,
  };
}

function stepsOf(turn: Turn): object[] {
  const told = turn.prompt.map((message) => ({
    source: message.role === 'user' ? 'user' : 'system',
    message: textOf(message),
  }));
  const reply = turn.reply?.data;
  if (!reply && turn.runs.length === 0) return told;
  const calls = callsOf(turn);
  const results = resultsOf(turn, calls);
  const acted = {
    source: 'agent',
    message: reply ? textOf(reply.message) : '',
    reasoning_content: reply && reasoningOf(reply.message),
    tool_calls: calls.length > 0 ? calls : undefined,
    observation: results.length > 0 ? { results } : undefined,
    metrics: reply && metricsOf(reply),
    llm_call_count: reply ? 1 : 0,
    extra: {
      turn: turn.turn,
      sequence: turn.sequence,
      ...(turn.changed.length > 0 && { changed: turn.changed }),
    },
  };
  return [...told, acted];
}

/** Null for a trial in which nothing was said or run: the format needs a step. */
export function atifOf(result: TrialResult, trajectory: Trajectory | null): object | null {
  // The format's mark for what another trajectory did, and is not to be trained on.
  const steps = turnsIn(trajectory?.entries ?? []).flatMap((turn) =>
    stepsOf(turn).map((step) =>
      turn.turn < firstOwnTurn(result) ? { ...step, is_copied_context: true } : step,
    ),
  );
  if (!trajectory || steps.length === 0) return null;
  const { id, task, status, stop_reason, reward, credit, fork_of } = result;
  const { usage } = summarize(trajectory);
  const { name, version, model } = agentOf(trajectory);
  return {
    schema_version: 'ATIF-v1.7',
    session_id: id,
    agent: { name, version, model_name: model },
    steps: steps.map((step, index) => ({ step_id: index + 1, ...step })),
    final_metrics: {
      total_prompt_tokens: usage.prompt_tokens ?? undefined,
      total_completion_tokens: usage.completion_tokens ?? undefined,
      total_steps: steps.length,
    },
    extra: {
      task,
      status,
      stop_reason,
      reward,
      credit,
      fork_of,
      ...(result.program && { program: { ...result.program, log: logIn(trajectory.entries) } }),
    },
  };
}
