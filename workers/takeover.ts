/** A worker that starts takes over the steps of its host's dead workers at once, however long their heartbeat timeout is. */
import { ApplicationFailure, type Client } from '@temporalio/client';
import pLimit from 'p-limit';
import type { Host } from '../activities/host';
import { isAlive, stampOf } from '../activities/processes';
import type { Lease } from '../activities/slots/lease';
import { describe } from '../client/describe';

const AT_ONCE = 8;

/** This process, as Temporal shows it. A restarted container often gets the same pid, so the start time is part of it. */
export function workerIdentity(hostId: string): string {
  const { pid, started } = stampOf(process.pid);
  return `${pid}@${hostId}@${started}`;
}

function isDeadWorkerOf(hostId: string, identity: string): boolean {
  const [pid, host, started = ''] = identity.split('@');
  return host === hostId && !isAlive({ pid: Number(pid), started });
}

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
