import {
  ActivityFailure,
  ApplicationFailure,
  proxyActivities,
  proxyLocalActivities,
  workflowInfo,
} from '@temporalio/workflow';
import type { SharedActivities } from '../activities';
import { HEARTBEAT_TIMEOUT_MS } from '../core/deadlines';
import { GROUP_MUST_WAIT, groupQueue } from '../core/names';
import { onAnyWorker } from './options';

/** Runs a short phase on any worker, until it succeeds. */
export function bookkeeping<T>(
  summary: string,
  call: (worker: SharedActivities) => Promise<T>,
  taskQueue?: string,
): Promise<T> {
  return call(proxyActivities<SharedActivities>({ ...onAnyWorker(summary), taskQueue }));
}

/**
 * The same, after one try as a local activity, which saves Temporal two tasks. Retrying locally would hold workflow tasks,
 * and so stall other trials' cleanup, while the store is down.
 *
 * A local activity runs before its workflow task commits, and the task may be redone with a cancel in view.
 * So it may write only what earlier tasks have settled.
 */
export async function quickBookkeeping<T>(
  summary: string,
  call: (worker: SharedActivities) => Promise<T>,
): Promise<T> {
  try {
    return await call(
      proxyLocalActivities<SharedActivities>({
        summary,
        startToCloseTimeout: HEARTBEAT_TIMEOUT_MS / 2,
        retry: { maximumAttempts: 1 },
      }),
    );
  } catch (error) {
    const cause = error instanceof ActivityFailure ? error.cause : error;
    if (cause instanceof ApplicationFailure && cause.nonRetryable) throw error;
    const mustWait = cause instanceof ApplicationFailure && cause.type === GROUP_MUST_WAIT;
    return bookkeeping(summary, call, mustWait ? groupQueue(workflowInfo().taskQueue) : undefined);
  }
}
