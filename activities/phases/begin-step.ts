import { blame } from '../../core/blame';
import type { Deadlines } from '../../core/deadlines';
import { TrialError } from '../../core/errors';
import { SandboxBrokenError } from '../sandbox/sandbox';
import type { Canaries } from './canary';
import type { PhaseContext } from './context';
import { chargeToPolicy, examine } from './evidence';
import { prepareStep } from './prepare-step';
import { MAIN, mainSandbox, makeWayFor, taskIn } from './sandboxes';
import { Room } from './verify/room';

/** A step that cannot begin. `broken` if that is the doing of the policy's work in an earlier step. */
export interface Unready {
  why: string;
  broken?: boolean;
  evidence?: string;
}

/** Sets up a step after the first, in the sandbox that the policy has worked in. */
export async function beginLaterStep(
  context: PhaseContext,
  canaries: Canaries,
  limits: Deadlines | undefined,
): Promise<Unready | null> {
  await makeWayFor(context, MAIN);
  const [sandbox, task, since] = [await mainSandbox(context), taskIn(context, MAIN), Date.now()];
  const room = new Room(context);
  try {
    const why = await prepareStep(sandbox, context, task);
    if (why === undefined) return null;
    if (!limits) return { why };
    const { host } = await examine(sandbox, { task, context }, { since });
    const canary = await canaries.run(context, room, { subject: 'set-up', name: 'begin', limits });
    const ruling = blame({ seen: 'failed_set_up', host, canary });
    if (ruling.status === 'scored') return { why, broken: true, evidence: ruling.evidence };
    // The task's own fault: the workflow follows Harbor's rule for those.
    if (ruling.kind === 'task') return { why };
    throw new TrialError(ruling.kind, `${why}. ${ruling.evidence}`);
  } catch (error) {
    if (!(error instanceof SandboxBrokenError)) throw error;
    return {
      why: error.detail,
      broken: true,
      evidence: await chargeToPolicy(sandbox, { task, context }, error),
    };
  } finally {
    room.close();
  }
}
