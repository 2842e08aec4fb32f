import { randomUUID } from 'node:crypto';
import { HOUSEKEEPING_TIMEOUT_MS } from '../core/deadlines';
import { SandboxBrokenError, type CommandResult, type Sandbox } from './sandbox/sandbox';
import { sh } from './sandbox/shell';
import type { StepContext } from './steps';

/** Runs one of trialflow's own commands, once for each `label` in a sandbox. */
export function housekeep(
  sandbox: Sandbox,
  context: StepContext,
  label: string,
  script: string,
  { user }: { user: string | undefined } = { user: sandbox.admin },
): Promise<CommandResult> {
  return sandbox.run({
    id: context.lease.commandId(label),
    script,
    cwd: '/',
    user,
    env: { BASH_ENV: '' },
    timeoutMs: HOUSEKEEPING_TIMEOUT_MS,
    signal: context.signal,
  });
}

/** One of trialflow's own commands that must succeed. If it does not, and the host is well, the sandbox is broken. */
export async function insist(
  sandbox: Sandbox,
  context: StepContext,
  what: string,
  script: string,
): Promise<void> {
  const { returncode, output } = await housekeep(sandbox, context, what, script);
  if (returncode === 0) return;
  const detail = `cannot ${what}: ${output.trim()}`;
  throw returncode === -1 || (await isDiskFull(sandbox, context))
    ? new Error(detail)
    : new SandboxBrokenError(detail, false);
}

/** Asked of the disk itself, since an error's text can hold names that the policy chose. */
export async function isDiskFull(sandbox: Sandbox, context: StepContext): Promise<boolean> {
  const probe = `${sandbox.paths.state}/${randomUUID()}`;
  const { output } = await housekeep(
    sandbox,
    context,
    probe,
    sh`LC_ALL=C head -c 8388608 /dev/zero >${probe}; rm -f -- ${probe}`,
  );
  return output.includes('No space left');
}
