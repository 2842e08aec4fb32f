/** Workers, as Temporal knows them: by an identity. */
import type { Client } from '@temporalio/client';
import { isAlive, stampOf } from '../system/processes';

const HAS_TASKS = 'tasks';
/** Of temporal.api.enums.v1.TaskQueueType: workflows and activities. */
const QUEUE_TYPES = [1, 2];

/** This process, as Temporal shows it. A restarted container often gets the same pid, so the start time is part of it. */
export function workerIdentity(hostId: string, hasTasks: boolean): string {
  const { pid, started } = stampOf(process.pid);
  return [pid, hostId, started, ...(hasTasks ? [HAS_TASKS] : [])].join('@');
}

export function isDeadWorkerOf(hostId: string, identity: string): boolean {
  const [pid, host, started = ''] = identity.split('@');
  return host === hostId && !isAlive({ pid: Number(pid), started });
}

/** The hosts with a tasks directory that have polled this queue in the last few minutes, always in the same order. */
export async function hostsWithTasks(client: Client, name: string): Promise<string[]> {
  const { namespace } = client.options;
  const queues = await Promise.all(
    QUEUE_TYPES.map((taskQueueType) =>
      // eslint-disable-next-line @typescript-eslint/no-unsafe-enum-assignment -- The client does not export this enum.
      client.workflowService.describeTaskQueue({ namespace, taskQueue: { name }, taskQueueType }),
    ),
  );
  const identities = queues.flatMap(({ pollers }) =>
    pollers.map(({ identity }) => (identity ?? '').split('@')),
  );
  return [...new Set(identities.flatMap(([, host = '', , has]) => (has === HAS_TASKS ? host : [])))].sort();
}
