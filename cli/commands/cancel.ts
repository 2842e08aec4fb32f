import { isFinal } from '../../core/result';
import { withTrials } from '../session';
import { readSettings } from '../options/settings';

const CLEANUP_WAIT_MS = 10_000;

export function main(ids: string[], flags: unknown): Promise<number> {
  return withTrials(readSettings(flags, { waiting: false }), async (trials) => {
    // A mistyped id is refused before any trial is touched.
    const found = await Promise.all(ids.map((id) => trials.get(id)));
    const cancelling = found.map(async (trial) => {
      if (isFinal(trial)) return `${trial.id} had already ended: ${trial.status}`;
      await trials.cancel(trial.id);
      const latest = await trials.wait(trial.id, AbortSignal.timeout(CLEANUP_WAIT_MS));
      return isFinal(latest)
        ? `${trial.id} ${latest.status}`
        : `${trial.id} is cancelled, but no worker has cleaned it up yet. "trialflow worker" will.`;
    });
    for (const line of await Promise.all(cancelling)) console.log(line);
    return 0;
  });
}
