/** What comes before the agent in each of a task's [[steps]]. */
import { randomUUID } from 'node:crypto';
import { existsSync } from 'node:fs';
import { join } from 'node:path';
import { HOUSEKEEPING_MS } from '../../core/deadlines';
import { awaitHealth } from '../sandbox/housekeeping/healthcheck';
import { insist, type Caller } from '../sandbox/housekeeping/housekeep';
import { mendScripts } from '../sandbox/housekeeping/install';
import { enterNetwork } from '../sandbox/housekeeping/network';
import type { Sandbox } from '../sandbox/sandbox';
import { sh } from '../sandbox/shell';
import type { Task } from '../task/task';
import type { PhaseContext } from './context';

/** The next agent must not read the last verifier's tests or output, which the runner's records hold too. Nor may the last export fill its storage. */
function clearLastStep(sandbox: Sandbox, context: Caller): Promise<void> {
  const { tests, logs, state } = sandbox.paths;
  const what = 'clear the last step away';
  const script =
    sh`shopt -s dotglob
    for record in ${state}/*.out.*; do [[ $record == ${state}/${context.commandId(what)}.* ]] || records+=("$record"); done
    rm -rf -- ${tests} ${logs}/verifier/* ${logs}/artifacts/* ${logs}/agent/* ${state}/*.result* ` +
    '"${records[@]}"';
  return insist(sandbox, context, what, script);
}

/** The files are staged and then moved by a command that runs once, so a retry cannot undo what setup.sh did to them. */
async function copyWorkdir(sandbox: Sandbox, context: Caller, from: string): Promise<void> {
  const { state, workdir } = sandbox.paths;
  const staged = `${state}/${randomUUID()}`;
  await sandbox.upload(from, staged);
  const copy = sh`shopt -s dotglob nullglob && mkdir -p -- ${workdir} && for file in ${staged}/*; do cp -RPpf -- "$file" ${workdir}/ || exit; done && rm -rf -- ${staged}`;
  await insist(sandbox, context, "copy the step's workdir", `${mendScripts(staged, 'setup.sh')} && ${copy}`, {
    limitMs: HOUSEKEEPING_MS.bulk,
  });
}

/** Gives why the step cannot begin, if it cannot. */
export async function prepareStep(
  sandbox: Sandbox,
  context: Caller & Pick<PhaseContext, 'taskStep' | 'timeouts'>,
  task: Task,
): Promise<string | undefined> {
  const { step, agent, environment } = task;
  if (!step) return undefined;
  const { signal } = context;
  const { workdir } = sandbox.paths;
  if (context.taskStep > 0) {
    await enterNetwork(sandbox, context, environment);
    await clearLastStep(sandbox, context);
  }
  if (existsSync(step.workdir)) await copyWorkdir(sandbox, context, step.workdir);
  if (existsSync(join(step.workdir, 'setup.sh'))) {
    const { build_sec } = context.timeouts;
    const { returncode, timedOut, output } = await sandbox.run({
      id: context.commandId('setup.sh'),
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
