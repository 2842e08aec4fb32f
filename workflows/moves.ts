import type { Findings } from '../core/outcome';
import { bookkeeping } from './bookkeeping';
import type { TrialRun } from './trial-run';

/** Takes a trial with checkpoints off the host or sandbox that it has lost. False if it has lost none, or cannot move. */
async function move(run: TrialRun): Promise<boolean> {
  const { id, spec, findings } = run;
  const [departure, { error, host = '' }] = [run.takeDeparture(), findings];
  if (!departure || !error || !spec.checkpoints || findings.aborted) return false;
  const { checkpoints, verify } = spec;
  const plan = await bookkeeping('Choose the checkpoint to go on from', (worker) =>
    worker.planMove(id, departure, { checkpoints, verify }),
  );
  if ('refused' in plan) {
    error.message = `${error.message.replace(/\.?$/, '.')} The trial cannot move: ${plan.refused}.`;
    return false;
  }
  const { turn, dropped_turns } = plan;
  const moves: Findings['moves'] = (findings.moves ??= []);
  moves.push({ cause: departure.cause, from_host: host, detail: error.message, turn, dropped_turns });
  await run.vacate(plan);
  return true;
}

/** Cleans up on the trial's host. True if the trial then goes on in another slot. */
export async function leaveHost(run: TrialRun): Promise<boolean> {
  await run.destroySandboxes();
  if (await move(run)) return true;
  await run.releaseSlot();
  // The trajectory is stored by a host, so losing one even now takes another.
  return move(run);
}
