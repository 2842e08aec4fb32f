import { setTimeout as sleep } from 'node:timers/promises';
import type { Logger } from 'pino';
import { z } from 'zod';
import { InputError } from '../core/errors';
import { amount, parseFlags } from './options/flag-values';

const RETRY_MS = 1000;
const startSchema = z.object({ startTimeout: amount.default(0) });

/** Runs one step of a start, which must leave nothing open if it fails. */
export type Starter = <T>(step: () => Promise<T>) => Promise<T>;

/**
 * Tries each step again until --start-timeout is over. A supervisor would restart the process instead, but Kubernetes
 * waits up to five minutes to do so, and a worker's trials do not wait that long for it.
 */
export function starterFor(flags: unknown, log: Logger, stopped: Promise<unknown>): Starter {
  const giveUpAt = Date.now() + 1000 * parseFlags(startSchema, flags).startTimeout;
  return async (step) => {
    for (let said = ''; ;) {
      try {
        return await step();
      } catch (error) {
        if (!(error instanceof InputError) || Date.now() >= giveUpAt) throw error;
        if (error.message !== said) log.warn(`Waiting to start: ${(said = error.message)}`);
        if (await Promise.race([sleep(RETRY_MS, false), stopped.then(() => true)])) throw error;
      }
    }
  };
}
