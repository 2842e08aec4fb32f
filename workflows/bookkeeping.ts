import {
  ActivityFailure,
  ApplicationFailure,
  proxyActivities,
  proxyLocalActivities,
} from '@temporalio/workflow';
import type { SharedActivities } from '../activities';
import { HEARTBEAT_TIMEOUT_MS } from '../core/deadlines';
import { onAnyWorker } from './options';

/**
 * Runs a short step that is safe to repeat. It is tried once as a local activity, which saves Temporal two tasks.
 * Retries are an ordinary activity's: local ones would hold workflow tasks, and so stall other trials' cleanup, while the store is down.
 */
export async function bookkeeping<T>(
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
    return call(proxyActivities<SharedActivities>(onAnyWorker(summary)));
  }
}
