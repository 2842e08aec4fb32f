import type { Deadlines } from '../../../core/deadlines';
import { TrialError } from '../../../core/errors';
import { SandboxBrokenError } from '../../sandbox/sandbox';
import { applyWork } from '../../workspace/patches';
import { Scripts, SnapshotError } from '../../workspace/scripts';
import { Workspace } from '../../workspace/workspace';
import type { PhaseContext } from '../context';
import { prepareStep } from '../prepare-step';
import { provision } from '../provision';
import { atStep, makeWayFor, taskIn } from '../sandboxes';
import type { PatchRef } from '../snapshot';
import type { RunFindings } from './findings';
import { retriedInNewSandbox, trySuffix } from './retry';
import { belongsTo, runOnce, witnessed, type Work } from './run';

export interface Upcoming {
  /** Names the phase, its sandbox and its folder in the store. */
  name: string;
  patch: PatchRef;
}

export interface Judging extends Upcoming {
  /** The work of the task's steps before the one to verify. Their verifiers are not run. */
  earlier?: PatchRef[];
  limits: Deadlines;
  /** What credit will ask for after this one. */
  upcoming?: Upcoming[] | undefined;
}

/** Runs the verifier on stored patches, one for each of the task's steps so far, in a new sandbox that takes the place of the others in its `place`. */
export async function runOnPatch(
  context: PhaseContext,
  patches: PatchRef[],
  work: Omit<Work, 'role'>,
  place = '',
): Promise<RunFindings> {
  const { taskStep: last } = context;
  const role =
    place + work.name.replaceAll('-', '') + (last > 0 ? `at${last}` : '') + trySuffix(context, work.round);
  const at = (taskStep: number): PhaseContext =>
    taskStep === last ? context : atStep(context, role, taskStep);
  try {
    await makeWayFor(context, role, (other) => belongsTo(role, other));
    const sandbox = await provision(at(0), role, work.limits);
    const task = taskIn(context, role);
    const start = await new Workspace(new Scripts(sandbox, context)).baseline();
    const { file = '' } = patches.at(-1) ?? {};
    if ('unavailable' in start) throw new TrialError('sandbox', `Cannot apply ${file}: ${start.unavailable}`);
    try {
      for (const [taskStep, patch] of patches.entries()) {
        const [step, own] = [at(taskStep), taskIn(at(taskStep), role)];
        const why = taskStep > 0 ? await prepareStep(sandbox, step, own) : undefined;
        if (why !== undefined) throw new TrialError('task', why);
        const scripts = new Scripts(sandbox, step);
        await applyWork(scripts, context, patch, {
          start: start.tree,
          owner: await scripts.ownerFor(own.agent.user),
        });
      }
    } catch (error) {
      const broken =
        error instanceof SnapshotError
          ? new SandboxBrokenError(`cannot apply ${file}: ${error.message}`, true)
          : error;
      // Credit's patches are of our making, and a 0 for one would pass for a delta.
      if (!(broken instanceof SandboxBrokenError) || work.name !== 'verifier') throw broken;
      const watching = { since: work.since, signal: context.signal, startedAt: work.since };
      return await witnessed(sandbox, { task, context }, watching, () => Promise.reject(broken));
    }
    return await runOnce(context, { ...work, role });
  } catch (error) {
    return retriedInNewSandbox(context)(error);
  }
}
