import { setTimeout as sleep } from 'node:timers/promises';
import { TrialError } from '../../core/errors';
import type { Sandbox } from './sandbox';
import { LOOK_MS, StorageGauge } from './storage';

/** What trialflow keeps in the sandbox, which does not count against its storage. */
export interface Overhead {
  /** Measured before the policy acted. */
  bytes: number;
  /** Removes what has been added since. Measuring that instead would give the policy a place to hide files. */
  shed?: (() => Promise<void>) | undefined;
}

/** Runs until `signal` aborts. Throws if the sandbox is lost or outgrows its storage, so that no model call is left running for it. */
export async function watchSandbox(
  sandbox: Sandbox,
  storageMb: number | undefined,
  overhead: Overhead,
  signal: AbortSignal,
): Promise<void> {
  const name = `the task's storage limit of ${storageMb} MB`;
  const gauge = storageMb ? new StorageGauge(sandbox, { ...overhead, mb: storageMb, name }) : undefined;
  for (let look = 1; await sleep(LOOK_MS, true, { signal }).catch(() => false); look++) {
    try {
      if (look % 2 === 0) await sandbox.assertAlive();
      await gauge?.check();
    } catch (error) {
      // An engine that does not answer says nothing about the sandbox.
      if (error instanceof TrialError) throw error;
    }
  }
}
