/** Gathers from outside a sandbox what `blame` needs to know. */
import { blame, type SandboxTrouble } from '../../core/blame';
import { TrialError } from '../../core/errors';
import type { Sandbox, SandboxBrokenError } from '../sandbox/sandbox';
import { DISK_FULL } from '../sandbox/vitals';
import type { Task } from '../task/task';
import { baselineBytes } from '../workspace/workspace';
import type { PhaseContext } from './context';

/** Whose sandbox it is. */
export interface Examined {
  task: Task;
  context: Pick<PhaseContext, 'readJournal'>;
}

/** Throws a SandboxLostError if a sidecar or a gate was stopped from outside. */
export async function examine(
  sandbox: Sandbox,
  { task, context }: Examined,
  { since, shortSince, ownLimit }: { since?: number; shortSince?: number; ownLimit?: string | undefined },
): Promise<Pick<SandboxTrouble, 'host' | 'ownLimit'>> {
  await sandbox.assertIntact();
  const host = sandbox.hostTroubles(since, shortSince);
  const { storageMb } = task.environment;
  const heldBytes = async (): Promise<number> =>
    ((await sandbox.diskUsage()) ?? 0) - baselineBytes(context.readJournal());
  // It may be this sandbox that filled the disk.
  const isOverStorage = host.includes(DISK_FULL) && !!storageMb && (await heldBytes()) > storageMb * 2 ** 20;
  return { host, ownLimit: ownLimit ?? (isOverStorage ? 'storage' : undefined) };
}

/** The evidence that the policy broke its sandbox. Throws the trial's failure if there is none. */
export async function chargeToPolicy(
  sandbox: Sandbox,
  trial: Examined,
  error: SandboxBrokenError,
  hasActed = true,
): Promise<string | undefined> {
  const ruling = blame({ seen: 'sandbox_trouble', hasActed, ...(await examine(sandbox, trial, error)) });
  if (ruling.status === 'failed') throw new TrialError(ruling.kind, `${error.message}. ${ruling.evidence}`);
  return ruling.evidence;
}
