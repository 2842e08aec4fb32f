import { defaultPayloadConverter, type Client } from '@temporalio/client';
import pLimit, { type Limit } from 'p-limit';
import type { Logger } from 'pino';
import { fetchImages, type Admission, type Admitter } from '../../activities/phases/admit';
import { messageOf } from '../../core/errors';
import { SEARCH, TRIAL_WORKFLOW } from '../../core/names';
import type { Pool } from '../../core/pool';
import { openQuery } from '../../temporal/visibility';

/** The whole queue is listed again only once this many times a host's slots have left its head. */
const HEAD_IN_HOSTS = 8;
/** A fetch goes on for this long once nobody waits for it, so that a trial which has got its slot can take it over. */
const JOINING_MS = 5000;

interface Queued {
  id: string;
  task: string;
  since: Date;
}

/** While a host is full, gets the images of the trials that have waited longest: as many trials as it has slots. */
export class Prefetcher {
  /** The tasks at the head of the queue. Each is fetched once while it is there. */
  private readonly wanted = new Map<string, AbortController>();
  private readonly few: Limit;
  /** Where the head of a long queue ends. Temporal lists the newest first, and cannot be asked for the oldest. */
  private headEnd?: Date | undefined;
  private listed = 0;

  constructor(
    private readonly host: Admitter,
    private readonly pool: Pool,
    private readonly client: Client,
    private readonly terms: { atOnce: number; isOpen: () => boolean; signal: AbortSignal; log: Logger },
  ) {
    this.few = pLimit(terms.atOnce);
  }

  /** The more trials a look had to list, the longer until the next. */
  get pauseMs(): number {
    return Math.min(1000 + 10 * this.listed, 30_000);
  }

  async look(): Promise<void> {
    const { used, capacity } = this.host.leases;
    this.listed = 0;
    // A slot is also free for a moment between two trials, and that must not end the fetches.
    const isBusy = used >= capacity || this.wanted.size > 0;
    const head = isBusy && this.terms.isOpen() ? await this.head(capacity) : [];
    const tasks = new Set(head.map(({ task }) => task));
    for (const [task, fetching] of this.wanted) {
      if (tasks.has(task)) continue;
      this.wanted.delete(task);
      setTimeout(() => fetching.abort(), JOINING_MS).unref();
    }
    for (const trial of head) {
      if (this.wanted.has(trial.task)) continue;
      const fetching = new AbortController();
      this.wanted.set(trial.task, fetching);
      // The trial itself tries again, and reports what is wrong.
      this.few(() => this.fetch(trial, AbortSignal.any([this.terms.signal, fetching.signal]))).catch(
        (error: unknown) =>
          this.terms.log.debug({ trial: trial.id }, `Cannot fetch its image ahead: ${messageOf(error)}`),
      );
    }
  }

  private async head(size: number): Promise<Queued[]> {
    const all = openQuery({ type: TRIAL_WORKFLOW, taskQueue: this.pool.task_queue, status: 'queued' });
    const { headEnd } = this;
    const query = headEnd ? `${all} AND StartTime <= '${headEnd.toISOString()}'` : all;
    const queued: Queued[] = [];
    for await (const { workflowId, typedSearchAttributes, startTime } of this.client.workflow.list({ query }))
      queued.push({ id: workflowId, task: typedSearchAttributes.get(SEARCH.task) ?? '', since: startTime });
    queued.sort((a, b) => a.since.getTime() - b.since.getTime());
    this.listed = queued.length;
    if (headEnd && queued.length < size) {
      this.headEnd = undefined;
      return this.head(size);
    }
    this.headEnd ??= queued[HEAD_IN_HOSTS * size]?.since;
    return queued.slice(0, size);
  }

  private async fetch({ id, task }: Queued, signal: AbortSignal): Promise<void> {
    if (signal.aborted || !this.wanted.has(task)) return;
    const { events } = await this.client.workflow.getHandle(id).fetchHistory();
    const [asked] =
      events
        ?.map((event) => event.activityTaskScheduledEventAttributes)
        .findLast((scheduled) => scheduled?.activityType?.name === 'acquireSlot')?.input?.payloads ?? [];
    // It has yet to ask for a slot, so the next look tries again.
    if (!asked) return void this.wanted.delete(task);
    await fetchImages(this.host, this.pool, defaultPayloadConverter.fromPayload<Admission>(asked), signal);
  }
}
