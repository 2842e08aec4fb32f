/** A worker that starts takes over the phases of its host's dead workers at once, however long their heartbeat timeout is. */
import { ApplicationFailure, type Client } from '@temporalio/client';
import pLimit from 'p-limit';
import type { Host } from '../../activities';
import type { Lease } from '../../activities/state/lease';
import { describe } from '../../client/describe';
import { isDeadWorkerOf } from '../../temporal/workers';

const AT_ONCE = 8;

/** Of temporal.api.enums.v1.PendingActivityState. */
const isStarted = (state: number): boolean => state === 2;

async function endDeadAttempts(hostId: string, client: Client, lease: Lease): Promise<void> {
  const [workflowId, runId] = [lease.id, lease.data.run_id];
  const pending = (await describe(client, workflowId, runId))?.raw.pendingActivities ?? [];
  for (const { activityId, state, lastWorkerIdentity } of pending) {
    if (!activityId || !isStarted(state ?? 0) || !isDeadWorkerOf(hostId, lastWorkerIdentity ?? '')) continue;
    // If a new attempt has begun since, this ends that one, and the next joins its work.
    const failure = ApplicationFailure.create({ message: 'The worker died', category: 'BENIGN' });
    await client.activity.fail({ workflowId, runId, activityId }, failure);
  }
}

/** Never fails: what it misses is retried when its heartbeat times out. */
export async function takeOver(host: Host, client: Client): Promise<void> {
  const limit = pLimit(AT_ONCE);
  await Promise.allSettled(host.leases.all().map((lease) => limit(endDeadAttempts, host.id, client, lease)));
}
