import { clip, TrialError } from '../../core/errors';
import { housekeep } from '../housekeeping';
import type { Sandbox } from '../sandbox/sandbox';
import { bundledScript, sh } from '../sandbox/shell';
import type { StepContext } from '../steps';

/** Removes the commits that come after the task's own, where the fix may be. See prune-future.sh. */
export async function pruneGitFuture(sandbox: Sandbox, context: StepContext): Promise<void> {
  const script = bundledScript('snapshot/prune-future.sh') + sh`prune_all ${sandbox.paths.workdir}`;
  const { returncode, timedOut, output } = await housekeep(sandbox, context, 'prune git', script);
  if (returncode === 0) return;
  const why = timedOut ? 'it timed out' : clip(output.trim(), 500);
  throw new TrialError('task', `Cannot remove the future from the task's git history: ${why}`);
}
