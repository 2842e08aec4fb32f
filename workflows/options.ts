import { ActivityCancellationType, type ActivityOptions } from '@temporalio/workflow';
import type { Slot } from '../activities/phases/admit';
import {
  ATTEMPT_TIMEOUT_MS,
  HEARTBEAT_TIMEOUT_MS,
  heartbeatTimeoutWithin,
  phaseTimeoutMs,
  type Budget,
  type Deadlines,
} from '../core/deadlines';

// Temporal retries at once and without limit, so that crashes use nothing up. Phases count their own faults.
const COMMON: ActivityOptions = {
  heartbeatTimeout: HEARTBEAT_TIMEOUT_MS,
  retry: { initialInterval: 100, maximumInterval: 1000 },
};

export function onAnyWorker(summary: string): ActivityOptions {
  return { ...COMMON, summary, startToCloseTimeout: ATTEMPT_TIMEOUT_MS };
}

/** One try, for a question that another host may answer as well. */
export function askingOneHost(taskQueue: string, summary: string): ActivityOptions {
  return {
    ...onAnyWorker(summary),
    taskQueue,
    scheduleToStartTimeout: HEARTBEAT_TIMEOUT_MS,
    retry: { maximumAttempts: 1 },
  };
}

/** Eager execution would hand the task to this worker whether or not it has a slot. */
export function inSlotQueue(taskQueue: string, limits: Deadlines): ActivityOptions {
  const timeoutMs = phaseTimeoutMs(limits, 'queue', Date.now());
  return {
    ...onAnyWorker('Wait for a host with a free slot'),
    taskQueue,
    allowEagerDispatch: false,
    ...(timeoutMs < Infinity && { scheduleToCloseTimeout: Math.max(timeoutMs, 1) }),
    // A cancel that crosses with admission must learn the host, to release its slot.
    cancellationType: ActivityCancellationType.WAIT_CANCELLATION_COMPLETED,
  };
}

/** A cancel does not wait for the phase's next heartbeat: destroying the sandboxes stops it sooner. */
export function onHost(slot: Slot, limits: Deadlines, budget: Budget, summary: string): ActivityOptions {
  const timeoutMs = Math.max(phaseTimeoutMs(limits, budget, Date.now()), 1);
  return {
    ...COMMON,
    summary,
    taskQueue: slot.queue,
    heartbeatTimeout: heartbeatTimeoutWithin(timeoutMs, slot.heartbeat_timeout_ms),
    scheduleToStartTimeout: limits.host_grace_ms,
    scheduleToCloseTimeout: timeoutMs,
    cancellationType: ActivityCancellationType.TRY_CANCEL,
  };
}
