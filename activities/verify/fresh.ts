import type { Deadlines } from '../../core/deadlines';
import { TrialError } from '../../core/errors';
import type { Verdict } from '../../core/outcome';
import type { Host } from '../host';
import { destroyAllBut, provision, taskIn } from '../provision';
import type { PatchRef } from '../snapshot/export';
import { SnapshotError, Workspace } from '../snapshot/workspace';
import type { StepContext } from '../steps';
import { belongsTo, judge } from './judge';
import { retriedInNewSandbox } from './retry';

export interface Judging {
  /** Names the step, its sandbox and its folder in the store. */
  name: string;
  patch: PatchRef;
  limits: Deadlines;
}

/** Verifies a stored patch in a new sandbox, which takes the place of the trial's others in its slot. */
export async function verifyFresh(
  host: Host,
  context: StepContext,
  { name, patch, limits }: Judging,
): Promise<Verdict> {
  const { lease, faults } = context;
  // A retry after a crash finds the same sandbox again. A retry after a fault gets a new one.
  const role = `${name.replaceAll('-', '')}try${faults}`;
  try {
    await destroyAllBut(host, context, (other) => belongsTo(role, other));
    const bytes = await host.store.get(lease.id, patch.file);
    if (!bytes) throw new SnapshotError(`${patch.file} is missing from the store`);
    const sandbox = await provision(host, context, role, limits);
    await new Workspace(sandbox, context).apply(bytes, patch, taskIn(lease, role).agent.user);
    return await judge(host, context, { role, name, limits });
  } catch (error) {
    if (error instanceof SnapshotError)
      throw new TrialError('verifier', `Cannot apply ${patch.file}: ${error.message}`);
    return retriedInNewSandbox(context)(error);
  }
}
