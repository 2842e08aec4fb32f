import type { TrialSpec } from '../../core/request';
import type { StopReason } from '../../core/result';
import type { Caller } from '../sandbox/housekeeping/housekeep';
import { installFolder } from '../sandbox/housekeeping/install';
import type { Sandbox } from '../sandbox/sandbox';
import { sh } from '../sandbox/shell';
import { resolveEnv } from '../task/host-env';
import type { Task } from '../task/task';
import type { Session } from './session';

/** Puts the task's solution in the sandbox, and gives the command that runs it. As in Harbor, its exit code does not matter. */
export async function installSolution(
  sandbox: Sandbox,
  caller: Caller,
  task: Task,
  allowEnv: string[],
): Promise<{ script: string; env: Record<string, string> }> {
  const { solution } = sandbox.paths;
  await installFolder(sandbox, caller, { from: [task.solution.dir], to: solution, script: 'solve.sh' });
  const env = { DEBIAN_FRONTEND: 'noninteractive', ...resolveEnv(task.solution.env, allowEnv) };
  return { script: sh`${solution}/solve.sh`, env };
}

/** Runs the task's own solution. */
export async function oracleAgent(
  session: Session,
  task: Task,
  spec: TrialSpec,
  allowEnv: string[],
): Promise<StopReason> {
  const { script, env } = await installSolution(session.sandbox, session.context, task, allowEnv);
  const run = await session.run('oracle', script, { timeoutMs: Infinity, env });
  if (spec.credit) await session.captures.snapshot(session.turn);
  // Its only limit was the agent's time, so this throws.
  if (run.timed_out) session.timeLeftMs();
  return run.timed_out ? 'agent_timeout' : 'submitted';
}
