import { Worker, type NativeConnection, type WorkerOptions } from '@temporalio/worker';
import { hostActivities, sharedActivities, slotActivities, type Host } from '../../activities';
import { HEARTBEAT_TIMEOUT_MS, HEARTBEATS_PER_TIMEOUT } from '../../core/deadlines';
import { groupQueue, hostQueue, slotQueue } from '../../core/names';
import type { Pool } from '../../core/pool';
import { workerIdentity } from '../../temporal/workers';
import type { Admission } from './admission';
import { workflowBundle } from './runtime';

/** A frozen worker swallows a task for each poll that it has open, and each costs a heartbeat timeout. */
const POLLS = 2;

/**
 * The SDK stops workflow code that has run for 5 s by the wall clock, and Node may then abort the whole process.
 * Being frozen or swapped out for that long is enough. The option is missing from the SDK's public type.
 */
export const OUTLASTS_A_FREEZE = { isolateExecutionTimeout: '1 day' };

const fixed = (numSlots: number): { type: 'fixed-size'; numSlots: number } => ({
  type: 'fixed-size',
  numSlots,
});

/** The Temporal workers that serve one pool on one host: workflows, the groups' queue, the slot queue, and the host's own queue. */
export function createWorkers(
  host: Host,
  pool: Pool,
  admission: Admission,
  connection: NativeConnection,
  namespace: string,
): Promise<Worker[]> {
  const common = {
    connection,
    namespace,
    identity: workerIdentity(host.id, host.tasksDir !== undefined),
    maxHeartbeatThrottleInterval: HEARTBEAT_TIMEOUT_MS / HEARTBEATS_PER_TIMEOUT,
    maxConcurrentActivityTaskPolls: POLLS,
  } satisfies Partial<WorkerOptions>;
  const admitting = slotActivities(host, pool, () => admission.closedBecause);

  return Promise.all([
    Worker.create({
      ...common,
      taskQueue: pool.task_queue,
      workflowBundle: workflowBundle(),
      ...OUTLASTS_A_FREEZE,
      activities: sharedActivities(host),
      // A dead worker's cached workflows move on after this long.
      stickyQueueScheduleToStartTimeout: 1000,
      maxCachedWorkflows: Math.max(200, 2 * host.leases.capacity),
      maxConcurrentWorkflowTaskPolls: 2 * POLLS,
    }),
    Worker.create({
      ...common,
      taskQueue: groupQueue(pool.task_queue),
      activities: sharedActivities(host),
      maxConcurrentActivityTaskPolls: 1,
      // One has its turn and one is next. The rest wait in Temporal, in order of priority.
      maxConcurrentActivityTaskExecutions: 2,
    }),
    Worker.create({
      ...common,
      taskQueue: slotQueue(pool.task_queue),
      activities: admitting,
      maxConcurrentActivityTaskPolls: 1,
      tuner: {
        activityTaskSlotSupplier: admission,
        workflowTaskSlotSupplier: fixed(2),
        localActivityTaskSlotSupplier: fixed(1),
        nexusTaskSlotSupplier: fixed(1),
      },
    }),
    Worker.create({
      ...common,
      taskQueue: hostQueue(pool.task_queue, host.id),
      activities: { ...hostActivities(host), ...admitting },
      // Leases bound the work. This only has to be so high that cleanup never waits behind agent loops.
      maxConcurrentActivityTaskExecutions: 8 * Math.max(host.leases.capacity, host.leases.used) + 32,
    }),
  ]);
}
