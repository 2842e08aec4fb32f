import { setTimeout as sleep } from 'node:timers/promises';
import type { Logger } from 'pino';
import { messageOf } from '../core/errors';

/** Runs a chore now and then after each pause, until `signal` aborts. A failure is logged once, not at every round. */
export async function repeat(
  name: string,
  pauseMs: () => number,
  chore: () => Promise<void>,
  signal: AbortSignal,
  log: Logger,
): Promise<void> {
  let lastFailure: string | undefined;
  do {
    try {
      await chore();
      lastFailure = undefined;
    } catch (error) {
      if (messageOf(error) !== lastFailure && !signal.aborted) log.warn({ chore: name }, messageOf(error));
      lastFailure = messageOf(error);
    }
  } while (await sleep(pauseMs(), true, { signal }).catch(() => false));
}
