import pLimit from 'p-limit';
import { hasLabels, RUN_LABEL, TRIAL_WORKFLOW } from '../core/names';
import { parseTrialId } from '../core/request';
import type { PendingTrial, Trial, TrialResult } from '../core/result';
import { passOver } from '../core/stored';
import { groupsOf, readRun } from '../store/runs';
import { FILE, readResult } from '../store/store';
import { TrialIndex, type IndexFilter } from '../store/trial-index';
import { FreshWork } from '../system/shared-work';
import { openQuery } from '../temporal/visibility';
import { describe, pendingTrial } from './describe';
import { NotFoundError } from './errors';
import type { Trials } from './trials';
import { isTemporalOutage } from './waiting';

export interface TrialFilter extends Omit<IndexFilter, 'status'> {
  status?: Trial['status'] | undefined;
  /** The name of a `trialflow run`. */
  run?: string | undefined;
  limit: number;
  offset?: number;
}

/** A store whose ids can be compared this quickly is compared at every look. Any other is after `RECONCILE_MS`. */
const CHEAP_MS = 25;
const RECONCILE_MS = 600_000;
/** Temporal's own index lags, and clocks differ. */
const OVERLAP_MS = 30_000;

/** Tests an unfinished trial, which the index does not hold. */
export function fitting({
  labels = {},
  task,
  groups,
}: IndexFilter): (trial: Pick<PendingTrial, 'labels' | 'task' | 'group'>) => boolean {
  const wanted = groups && new Set<string | null>(groups);
  return (trial) =>
    hasLabels(trial.labels, labels) &&
    (task ?? trial.task) === trial.task &&
    wanted?.has(trial.group) !== false;
}

/** Lists trials through the index, which it keeps up with what Temporal says has ended. */
export class Listing {
  readonly index: TrialIndex;
  private readonly refreshing = new FreshWork<void>();
  private readonly few = pLimit(16);
  private isReconciling = false;

  /** A process that `stays` compares a large store in the background. `warn` hears of each result that cannot be read. */
  constructor(
    private readonly trials: Trials,
    dataDir: string,
    private readonly warn: (message: string) => void = (message) => console.error(message),
    private readonly stays = false,
  ) {
    this.index = new TrialIndex(trials.store, dataDir, warn);
  }

  /** With `patienceMs` it does without Temporal, if that is away. */
  refresh(patienceMs?: number): Promise<void> {
    return this.refreshing.join(String(patienceMs), async () => {
      const { index } = this;
      const [now, cost, caughtUpAt] = [
        Date.now(),
        index.note('reconcile_ms'),
        index.note('caught_up_at') ?? 0,
      ];
      const isDue = now - (index.note('reconciled_at') ?? 0) > RECONCILE_MS;
      const isFarBehind = now - caughtUpAt > RECONCILE_MS;
      if (cost === undefined || cost < CHEAP_MS || isFarBehind || (isDue && !this.stays))
        await this.reconcile();
      else if (isDue && !this.isReconciling)
        this.reconcile().catch((error: unknown) => this.warn(String(error)));
      const catchUp = async (): Promise<void> => {
        await this.readClosedSince((isFarBehind ? now : caughtUpAt) - OVERLAP_MS);
        index.setNote('caught_up_at', now);
      };
      if (patienceMs === undefined) return catchUp();
      await this.trials.client.withDeadline(Date.now() + patienceMs, catchUp).catch((error: unknown) => {
        if (!isTemporalOutage(error)) throw error;
      });
    });
  }

  /** A run's trials are those of its groups. */
  async indexFilter({ run, ...filter }: Omit<TrialFilter, 'limit'>): Promise<IndexFilter> {
    if (run === undefined) return filter;
    const found = await readRun(this.trials.store, parseTrialId(run));
    // One that came by `run --url` has its record in the store of whoever ran it.
    if (!found && this.index.rows({ labels: { [RUN_LABEL]: run } }, 1).length > 0)
      return { ...filter, labels: { ...filter.labels, [RUN_LABEL]: run } };
    if (!found) throw new NotFoundError(`There is no run "${run}". "trialflow runs" lists them.`);
    return { ...filter, groups: groupsOf(found) };
  }

  /** Unfinished trials first, then finished ones, each newest first. */
  async list({ limit, offset = 0, ...given }: TrialFilter): Promise<Trial[]> {
    if (given.run !== undefined) await this.refresh();
    const filter = await this.indexFilter(given);
    const onlyOpen = filter.status === 'queued' || filter.status === 'running';
    const mayBeOpen =
      (filter.status === undefined || onlyOpen) && (filter.minReward ?? filter.maxReward) === undefined;
    const open = mayBeOpen ? await this.open(filter, offset + limit) : [];
    const page = await Promise.all(
      open.slice(offset).map((trial) => this.few(() => this.withProgress(trial))),
    );
    if (onlyOpen || page.length === limit) return page;
    await this.refresh();
    const listed = new Set(open.map(({ id }) => id));
    const finished = await this.finished(filter, limit - page.length, Math.max(offset - open.length, 0));
    return [...page, ...finished.filter(({ id }) => !listed.has(id))];
  }

  private async open(filter: IndexFilter, limit: number): Promise<PendingTrial[]> {
    const { client, store } = this.trials;
    const { labels, status } = filter;
    const fits = fitting(filter);
    const found: PendingTrial[] = [];
    for await (const info of client.workflow.list({
      query: openQuery({ type: TRIAL_WORKFLOW, labels, status }),
    })) {
      if (found.length >= limit) break;
      const trial = pendingTrial(info);
      if ((status ?? trial.status) !== trial.status || !fits(trial)) continue;
      // Temporal's index lags. A finished trial takes its place among the finished, so that pages do not shift.
      if (await store.has(trial.id, FILE.result)) await this.index.read([trial.id]);
      else found.push(trial);
    }
    return found;
  }

  private async withProgress(trial: PendingTrial): Promise<PendingTrial> {
    const description = trial.host === null ? null : await describe(this.trials.client, trial.id);
    return description ? pendingTrial(description) : trial;
  }

  private async finished(filter: IndexFilter, limit: number, offset: number): Promise<TrialResult[]> {
    const ids = this.index.rows(filter, limit, offset).map(({ id }) => id);
    const read = (id: string): Promise<TrialResult | null> =>
      readResult(this.trials.store, id).catch(passOver(() => undefined));
    const results = await Promise.all(ids.map((id) => this.few(() => read(id))));
    const gone = ids.filter((_, at) => !results[at]);
    if (gone.length === 0) return results.filter((result) => result !== null);
    await this.index.read(gone);
    return this.finished(filter, limit, offset);
  }

  private async reconcile(): Promise<void> {
    const startedAt = Date.now();
    this.isReconciling = true;
    try {
      this.index.setNote('reconcile_ms', await this.index.reconcile());
      this.index.setNote('reconciled_at', startedAt);
    } finally {
      this.isReconciling = false;
    }
  }

  private async readClosedSince(time: number): Promise<void> {
    const query = `WorkflowType = '${TRIAL_WORKFLOW}' AND CloseTime > '${new Date(time).toISOString()}'`;
    const ids = [];
    for await (const { workflowId, startTime } of this.trials.client.workflow.list({ query }))
      if ((this.index.finishedAt(workflowId) ?? 0) < startTime.getTime()) ids.push(workflowId);
    await this.index.read(ids);
  }
}
