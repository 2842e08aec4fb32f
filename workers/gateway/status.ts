/** What the gateway knows of the deployment as a whole. */
import { WorkflowExecutionAlreadyStartedError, WorkflowNotFoundError } from '@temporalio/client';
import { Gauge } from 'prom-client';
import { sizeOf } from '../../client/describe';
import { openQuery } from '../../temporal/visibility';
import { GROUP_WORKFLOW, PING, PROBE_WORKFLOW, TRIAL_WORKFLOW } from '../../core/names';
import type { Gateway } from './gateway';
import { HttpError } from '../http';

const CACHE_MS = 1000;
const TEMPORAL_PATIENCE_MS = 3000;

export type Health = 'ok' | 'no_worker' | 'no_temporal';

/** However many ask, Temporal is asked once at a time, and at most once a second. */
function cached<T>(read: () => Promise<T>): () => Promise<T> {
  let latest: Promise<T> | undefined;
  return () => (latest ??= read().finally(() => setTimeout(() => (latest = undefined), CACHE_MS).unref()));
}

export class Status {
  readonly health = cached(() => this.probe());
  /** The count is raised for each trial let in, so that a burst cannot outrun the index. */
  readonly queue = cached(async () => ({ length: await this.count('queued') }));

  constructor(private readonly gateway: Gateway) {
    const registers = [gateway.registry];
    const open = new Gauge({
      name: 'trialflow_open_trials',
      help: "The deployment's unfinished trials.",
      labelNames: ['status'],
      registers,
      collect: async (): Promise<void> => {
        for (const status of ['queued', 'running'])
          open.set({ status }, await this.count(status).catch(() => NaN));
      },
    });
    const healthy = new Gauge({
      name: 'trialflow_healthy',
      help: '1 while Temporal and a worker answer.',
      registers,
      collect: async (): Promise<void> => healthy.set(Number((await this.health()) === 'ok')),
    });
  }

  /** Throws if the queue has no room for this many more trials. */
  async makeRoom(trials: number): Promise<void> {
    const queue = await this.queue();
    const { maxQueued } = this.gateway;
    if (queue.length + trials > maxQueued)
      throw new HttpError(
        429,
        `The queue is full: ${queue.length} trials are waiting, and --max-queued is ${maxQueued}. Try again later.`,
      );
    queue.length += trials;
  }

  private async count(status: string): Promise<number> {
    const { client, taskQueue } = this.gateway.trials;
    let { count } = await client.workflow.count(openQuery({ type: TRIAL_WORKFLOW, taskQueue, status }));
    if (status !== 'queued') return count;
    for await (const group of client.workflow.list({
      query: openQuery({ type: GROUP_WORKFLOW, taskQueue, status }),
    }))
      count += sizeOf(group);
    return count;
  }

  private async probe(): Promise<Health> {
    const { client, taskQueue } = this.gateway.trials;
    const works = (call: () => Promise<unknown>): Promise<boolean> =>
      client.withDeadline(Date.now() + TEMPORAL_PATIENCE_MS, call).then(
        () => true,
        () => false,
      );
    const workflowId = `_probe-${taskQueue}`;
    const ping = (): Promise<boolean> => client.workflow.getHandle(workflowId).query(PING);
    const startThenPing = async (error: unknown): Promise<boolean> => {
      if (!(error instanceof WorkflowNotFoundError)) throw error;
      await client.workflow.start(PROBE_WORKFLOW, { workflowId, taskQueue }).catch((clash: unknown) => {
        if (!(clash instanceof WorkflowExecutionAlreadyStartedError)) throw clash;
      });
      return ping();
    };
    if (await works(() => ping().catch(startThenPing))) return 'ok';
    return (await works(() => client.workflowService.getSystemInfo({}))) ? 'no_worker' : 'no_temporal';
  }
}
