import { HOUSEKEEPING_MS, housekeepingTimeoutMs } from '../../../core/deadlines';
import { clip } from '../../../core/errors';
import { hasOwnRoot } from '../container';
import { SandboxBrokenError, type CommandResult, type Sandbox } from '../sandbox';
import { SYSTEM_PATH } from '../shell';

/** On whose behalf commands run: one attempt at a phase of a trial. */
export interface Caller {
  /** Counts from 1. */
  attempt: number;
  /** Aborts when the trial is cancelled or the worker stops. */
  signal: AbortSignal;
  /** The trial's deadline. */
  deadlineAt: number;
  /** The same in every attempt. The policy cannot guess it, so it cannot plant an outcome. */
  commandId: (label: string) => string;
  /** Throws once a later attempt or cleanup has taken over. */
  assertCurrent: () => void;
}

interface Options {
  /** Default: the sandbox's admin. */
  user?: string | undefined;
  limitMs?: number;
  /** Whether it needs the PATH that the agent's commands have. */
  ownPath?: boolean;
}

/** An image's PATH may begin in the workspace, where the work itself can be a `git` or an `mv`. runner.sh does the same. */
const SYSTEM_FIRST = `PATH=${SYSTEM_PATH}:$PATH; `;

export const withSystemPath = (sandbox: Sandbox, script: string): string =>
  hasOwnRoot(sandbox) ? SYSTEM_FIRST + script : script;

/** Runs one of trialflow's own commands, once for each `label` in a sandbox. */
export function housekeep(
  sandbox: Sandbox,
  caller: Caller,
  label: string,
  script: string,
  options: Options = {},
): Promise<CommandResult> {
  return sandbox.run({
    id: caller.commandId(label),
    script: options.ownPath ? script : withSystemPath(sandbox, script),
    cwd: '/',
    user: 'user' in options ? options.user : sandbox.admin,
    env: { BASH_ENV: '' },
    timeoutMs: housekeepingTimeoutMs(
      options.limitMs ?? HOUSEKEEPING_MS.brief,
      caller.deadlineAt - Date.now(),
    ),
    signal: caller.signal,
  });
}

/** One of trialflow's own commands that must succeed. */
export async function insist(
  sandbox: Sandbox,
  caller: Caller,
  what: string,
  script: string,
  options?: Options,
): Promise<void> {
  const { returncode, timedOut, output } = await housekeep(sandbox, caller, what, script, options);
  if (returncode !== 0)
    throw new SandboxBrokenError(`cannot ${what}: ${timedOut ? 'it hung' : clip(output.trim(), 500)}`, false);
}
