import { setTimeout as sleep } from 'node:timers/promises';
import { WorkClock } from '../../../system/work-clock';
import type { Healthcheck } from '../../task/config';
import type { Sandbox } from '../sandbox';
import type { Caller } from './housekeep';

/** Docker's rule: one success ends it, and failures within the start period are free. Gives why it failed, if it did. */
export async function awaitHealth(
  sandbox: Sandbox,
  { commandId, attempt, signal }: Caller,
  check: Healthcheck,
  { label, user }: { label: string; user?: string },
): Promise<string | undefined> {
  const clock = new WorkClock(sandbox.isStalled);
  try {
    for (let tries = 0, failures = 0; ; tries++) {
      const isStarting = clock.elapsedMs < 1000 * check.start_period_sec;
      const { returncode, timedOut, output } = await sandbox.run({
        // A check may be repeated, and an earlier attempt's failures say nothing about now.
        id: commandId(`${label} ${attempt} ${tries}`),
        script: check.command,
        timeoutMs: 1000 * check.timeout_sec,
        maxOutputBytes: 600,
        user,
        signal,
      });
      if (returncode === 0) return undefined;
      if (!isStarting && ++failures >= check.retries) {
        const ending = timedOut ? `timed out after ${check.timeout_sec} s` : `exited with ${returncode}`;
        return `${label} failed ${failures} times in a row. The last time it ${ending}, and printed: ${output.trim() || 'nothing'}`;
      }
      await sleep(1000 * (isStarting ? check.start_interval_sec : check.interval_sec), undefined, { signal });
    }
  } finally {
    clock.stop();
  }
}
