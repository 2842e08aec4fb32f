/** A Harbor trial directory. */
import { join } from 'node:path';
import { pathToFileURL } from 'node:url';
import { sha256 } from '../../core/digest';
import type { ErrorKind } from '../../core/errors';
import type { StopReason, TrialResult } from '../../core/result';
import { entriesByStep } from '../../core/task-steps';
import type { Trajectory } from '../../core/trajectory';
import { FILE, type Store } from '../../store/store';
import { atifOf } from './atif';
import { agentOf, write, writeJson, type AgentInfo } from './common';
import { writeOutputs } from './harbor-outputs';

const FAULTS: Record<ErrorKind, string> = {
  task: 'TaskError',
  sandbox: 'SandboxError',
  policy_server: 'PolicyServerError',
  verifier: 'VerifierError',
  deadline: 'DeadlineError',
  host_lost: 'HostLostError',
};

/** Harbor records these endings as exceptions, and keeps their reward. */
const ENDINGS: Partial<Record<StopReason, string>> = {
  agent_timeout: 'AgentTimeoutError',
  context_overflow: 'ContextLengthExceededError',
};

/** The same name gives the same id, so a second export is recognised. */
export const uuidOf = (name: string): string =>
  sha256(name).replace(/^(.{8})(.{4}).(.{3}).(.{3})(.{12}).*/, '$1-$2-8$3-8$4-$5');

export function exceptionOf({
  status,
  error,
  stop_reason,
}: TrialResult): { type: string; message: string } | null {
  if (status === 'aborted') return { type: 'CancelledError', message: 'The trial was cancelled.' };
  if (error) return { type: FAULTS[error.kind], message: error.message };
  const type = stop_reason && ENDINGS[stop_reason];
  return type ? { type, message: `The agent stopped with ${stop_reason}.` } : null;
}

/** Harbor wants times where a result has durations. The phases run one after another. */
function phasesOf({ submitted_at, timings }: TrialResult): Record<string, object | null> {
  let now = Date.parse(submitted_at);
  const pass = (step: string): { started_at: Date; finished_at: Date } | null => {
    const seconds = timings[step];
    return seconds === undefined
      ? null
      : { started_at: new Date(now), finished_at: new Date((now += 1000 * seconds)) };
  };
  const [, environment_setup = null, agent_execution = null, , verifier = null] = [
    'queue',
    'create',
    'agent',
    'snapshot',
    'verify',
  ].map(pass);
  return { environment_setup, agent_execution, verifier };
}

export const agentConfig = ({ name, model }: AgentInfo): object => ({ name, model_name: model });

/** For the whole trial, or for one of its task's steps. */
async function writeRecord(dir: string, atif: object | null, rewards: TrialResult['rewards']): Promise<void> {
  if (atif) await writeJson(join(dir, 'agent', 'trajectory.json'), atif);
  if (rewards) await writeJson(join(dir, 'verifier', 'reward.json'), rewards);
}

export async function writeTrial(
  store: Store,
  result: TrialResult,
  trajectory: Trajectory | null,
  { jobDir, taskDir }: { jobDir: string; taskDir: string },
): Promise<void> {
  const dir = join(jobDir, result.id);
  const agent = agentOf(trajectory);
  const exception = exceptionOf(result);
  const rewards = result.status === 'scored' ? result.rewards : null;
  const config = {
    task: { path: taskDir },
    trial_name: result.id,
    trials_dir: jobDir,
    agent: agentConfig(agent),
    job_id: uuidOf(jobDir),
  };
  await writeJson(join(dir, 'config.json'), config);
  await writeJson(join(dir, 'result.json'), {
    id: uuidOf(`${result.id} ${result.submitted_at}`),
    task_name: result.task,
    trial_name: result.id,
    trial_uri: pathToFileURL(dir).href,
    task_id: { path: taskDir },
    // The task's files may have changed since, so a sum taken now would claim too much.
    task_checksum: '',
    config,
    agent_info: {
      name: agent.name,
      version: agent.version,
      model_info: agent.model && { name: agent.model },
    },
    agent_result: {
      n_input_tokens: result.usage?.prompt_tokens,
      n_output_tokens: result.usage?.completion_tokens,
      metadata: { trialflow: result },
    },
    verifier_result: rewards && { rewards },
    exception_info: exception && {
      exception_type: exception.type,
      exception_message: exception.message,
      exception_traceback: '',
      occurred_at: result.finished_at,
    },
    started_at: result.submitted_at,
    finished_at: result.finished_at,
    ...(!result.steps && phasesOf(result)),
    step_results: result.steps?.map(({ name, rewards: verdict }) => ({
      step_name: name,
      verifier_result: verdict && { rewards: verdict },
    })),
  });
  if (exception) await write(join(dir, 'exception.txt'), `${exception.type}: ${exception.message}\n`);
  const patch = await store.get(result.id, FILE.finalPatch);
  if (patch) await write(join(dir, 'agent', 'final.patch'), patch);
  await writeOutputs(store, result, dir);
  await writeRecord(dir, atifOf(result, trajectory), rewards);
  const parts = entriesByStep(trajectory?.entries ?? []);
  for (const [index, { name: step, rewards: verdict }] of (result.steps ?? []).entries()) {
    const part = trajectory && { ...trajectory, entries: parts[index] ?? [] };
    await writeRecord(join(dir, 'steps', step), atifOf(result, part), verdict);
  }
}
