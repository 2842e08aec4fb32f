import type { Deadlines } from '../../../core/deadlines';
import { TrialError } from '../../../core/errors';
import { SandboxBrokenError } from '../../sandbox/sandbox';
import { applyWork } from '../../workspace/patches';
import { Scripts, SnapshotError } from '../../workspace/scripts';
import { Workspace } from '../../workspace/workspace';
import type { PhaseContext } from '../context';
import { provision } from '../provision';
import { makeWayFor, taskIn } from '../sandboxes';
import type { PatchRef } from '../snapshot';
import type { RunFindings } from './findings';
import { retriedInNewSandbox, trySuffix } from './retry';
import { belongsTo, runOnce, witnessed, type Work } from './run';

export interface Judging {
  /** Names the phase, its sandbox and its folder in the store. */
  name: string;
  patch: PatchRef;
  limits: Deadlines;
}

/** Runs the verifier on a stored patch in a new sandbox, which takes the place of the trial's others in its slot. */
export async function runOnPatch(
  context: PhaseContext,
  patch: PatchRef,
  work: Omit<Work, 'role'>,
): Promise<RunFindings> {
  const role = work.name.replaceAll('-', '') + trySuffix(context, work.round);
  try {
    await makeWayFor(context, role, (other) => belongsTo(role, other));
    const sandbox = await provision(context, role, work.limits);
    const task = taskIn(context, role);
    const scripts = new Scripts(sandbox, context);
    const start = await new Workspace(scripts).baseline();
    if ('unavailable' in start)
      throw new TrialError('sandbox', `Cannot apply ${patch.file}: ${start.unavailable}`);
    const owner = await scripts.ownerFor(task.agent.user);
    try {
      await applyWork(scripts, context, patch, { start: start.tree, owner });
    } catch (error) {
      const broken =
        error instanceof SnapshotError
          ? new SandboxBrokenError(`cannot apply ${patch.file}: ${error.message}`, true)
          : error;
      // Credit's patches are of our making, and a 0 for one would pass for a delta.
      if (!(broken instanceof SandboxBrokenError) || work.name !== 'verifier') throw broken;
      const watching = { since: work.since, signal: context.signal, startedAt: work.since };
      return await witnessed(sandbox, task, watching, () => Promise.reject(broken));
    }
    return await runOnce(context, { ...work, role });
  } catch (error) {
    return retriedInNewSandbox(context)(error);
  }
}
