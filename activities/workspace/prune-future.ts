import { HOUSEKEEPING_MS } from '../../core/deadlines';
import { clip, TrialError } from '../../core/errors';
import { housekeep, type Caller } from '../sandbox/housekeeping/housekeep';
import type { Sandbox } from '../sandbox/sandbox';
import { bundledScript, sh } from '../sandbox/shell';

/** Removes the commits that come after the task's own, where the fix may be. See prune-future.sh. */
export async function pruneGitFuture(sandbox: Sandbox, caller: Caller): Promise<void> {
  const script = bundledScript('workspace/prune-future.sh') + sh`prune_all ${sandbox.paths.workdir}`;
  const { returncode, timedOut, output } = await housekeep(sandbox, caller, 'prune git', script, {
    limitMs: HOUSEKEEPING_MS.bulk,
  });
  if (returncode === 0) return;
  const why = timedOut ? 'it timed out' : clip(output.trim(), 500);
  throw new TrialError('task', `Cannot remove the future from the task's git history: ${why}`);
}
