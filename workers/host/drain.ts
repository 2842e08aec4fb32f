import { setTimeout as sleep } from 'node:timers/promises';
import type { Logger } from 'pino';
import type { Host } from '../../activities';
import { FILE } from '../../store/store';

const LOOK_MS = 1000;
/** A trial's result is written after its slot is freed, and there may be no other worker left to write it. */
const RESULTS_MS = 15_000;

/** Resolves once a host that admits no more trials has ended its own, or `isWanted` says no. */
export async function finishTrials(
  { leases, store }: Host,
  isWanted: () => Promise<boolean>,
  log: Logger,
): Promise<void> {
  const open = leases.trialIds();
  let busyAt = Date.now();
  if (!(await isWanted())) return;
  log.info({ trials: leases.used }, 'finishing its trials before it stops');
  do {
    // The first pause lets in a trial that was being admitted at this very moment.
    await sleep(LOOK_MS);
    const held = leases.trialIds();
    for (const id of held) open.add(id);
    if (held.size > 0) busyAt = Date.now();
    else for (const id of open) if (await store.has(id, FILE.result).catch(() => false)) open.delete(id);
  } while (open.size > 0 && Date.now() < busyAt + RESULTS_MS && (await isWanted()));
}
