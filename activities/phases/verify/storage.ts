/** The work's code runs under the verifier, and may leave processes that go on writing. Neither may fill the host. */
import { untilAborted } from '../../../system/shared-work';
import { TrialError } from '../../../core/errors';
import type { Sandbox } from '../../sandbox/sandbox';
import { withinStorage } from '../../sandbox/storage';
import type { Task } from '../../task/task';
import type { PhaseContext } from '../context';
import { MAIN, placeOf, taskIn } from '../sandboxes';

/** Tasks size their storage for the agent's work, and their tests install packages besides. */
const SPARE_MB = 512;

export const withinVerifiersStorage = <T>(
  sandbox: Sandbox,
  { environment: { storageMb } }: Task,
  signal: AbortSignal,
  work: (signal: AbortSignal) => Promise<T>,
): Promise<T> =>
  withinStorage(sandbox, { storageMb, spareMb: SPARE_MB, during: 'during the verification' }, signal, work);

/** Waits for a canary, unless a sandbox of the work outgrows its storage meanwhile. */
export async function watchingWork<T>(context: PhaseContext, canary: Promise<T>): Promise<T> {
  const { provider, trialId, signal } = context;
  // It may fail before anything below waits for it.
  canary.catch(() => undefined);
  const refs = (await provider.list(trialId)).filter(({ role }) => placeOf(role) === placeOf(MAIN));
  await Promise.all(
    refs.map(async (ref) => {
      // One that has ended writes nothing.
      const sandbox = await provider.open(ref).catch((error: unknown) => {
        if (!(error instanceof TrialError)) throw error;
      });
      if (sandbox)
        await withinVerifiersStorage(sandbox, taskIn(context, ref.role), signal, (over) =>
          untilAborted(canary, over),
        );
    }),
  );
  return canary;
}
