/** What comes before the agent in each of a task's [[steps]]. */
import { randomUUID } from 'node:crypto';
import { existsSync } from 'node:fs';
import { join } from 'node:path';
import { insist } from '../housekeeping';
import { mendScripts } from '../install';
import { SandboxBrokenError, type Sandbox } from '../sandbox/sandbox';
import { sh } from '../sandbox/shell';
import type { StepContext } from '../steps';
import type { Task } from '../task/task';
import { awaitHealth } from './healthcheck';
import { enterNetwork } from './network';

/** A step that cannot begin. `broken` if the work of an earlier step broke the sandbox. */
export interface Unready {
  why: string;
  broken?: boolean;
}

/** The next agent must not read the last verifier's tests or output, which the runner's records hold too. */
function clearLastStep(sandbox: Sandbox, context: StepContext): Promise<void> {
  const { tests, logs, state } = sandbox.paths;
  const what = 'clear the last step away';
  const script =
    sh`shopt -s dotglob
    for record in ${state}/*.out.*; do [[ $record == ${state}/${context.lease.commandId(what)}.* ]] || records+=("$record"); done
    rm -rf -- ${tests} ${logs}/verifier/* ${logs}/artifacts/* ${logs}/agent/* ` + '"${records[@]}"';
  return insist(sandbox, context, what, script);
}

/** The files are staged and then moved by a command that runs once, so a retry cannot undo what setup.sh did to them. */
async function copyWorkdir(sandbox: Sandbox, context: StepContext, from: string): Promise<void> {
  const { state, workdir } = sandbox.paths;
  const staged = `${state}/${randomUUID()}`;
  await sandbox.upload(from, staged);
  const copy = sh`shopt -s dotglob nullglob && mkdir -p -- ${workdir} && for file in ${staged}/*; do cp -RPpf -- "$file" ${workdir}/ || exit; done && rm -rf -- ${staged}`;
  await insist(sandbox, context, "copy the step's workdir", `${mendScripts(staged, 'setup.sh')} && ${copy}`);
}

/** Gives why the step cannot begin, if it cannot. */
export async function prepareStep(
  sandbox: Sandbox,
  context: StepContext,
  task: Task,
): Promise<string | undefined> {
  const { step, agent, environment } = task;
  if (!step) return undefined;
  const { lease, signal } = context;
  const { workdir } = sandbox.paths;
  if (lease.taskStep > 0) {
    await enterNetwork(sandbox, context, environment);
    await clearLastStep(sandbox, context);
  }
  if (existsSync(step.workdir)) await copyWorkdir(sandbox, context, step.workdir);
  if (existsSync(join(step.workdir, 'setup.sh'))) {
    const { build_sec } = lease.data.timeouts;
    const { returncode, timedOut, output } = await sandbox.run({
      id: lease.commandId('setup.sh'),
      script: sh`bash ${workdir}/setup.sh`,
      timeoutMs: 1000 * build_sec,
      maxOutputBytes: 600,
      user: agent.user,
      signal,
    });
    const ending = timedOut ? `timed out after ${build_sec} s` : `exited with ${returncode}`;
    if (returncode !== 0)
      return `steps/${step.name}/workdir/setup.sh ${ending}, and printed: ${output.trim() || 'nothing'}`;
  }
  const label = `The healthcheck of the step "${step.name}"`;
  return step.healthcheck && awaitHealth(sandbox, context, step.healthcheck, { label, user: agent.user });
}

/** For a step after the first, whose sandbox the policy has worked in. */
export async function beginLaterStep(
  sandbox: Sandbox,
  context: StepContext,
  task: Task,
): Promise<Unready | null> {
  try {
    const why = await prepareStep(sandbox, context, task);
    return why === undefined ? null : { why };
  } catch (error) {
    if (!(error instanceof SandboxBrokenError)) throw error;
    return { why: error.detail, broken: true };
  }
}
