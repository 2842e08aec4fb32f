import { NativeConnection, type Worker } from '@temporalio/worker';
import { existsSync } from 'node:fs';
import { hostname } from 'node:os';
import { setTimeout as sleep } from 'node:timers/promises';
import type { Logger } from 'pino';
import { Registry } from 'prom-client';
import type { Host } from '../../activities';
import { Uploads } from '../../activities/checkpoint/uploads';
import { Canaries } from '../../activities/phases/canary';
import { evictReady } from '../../activities/phases/checkpoints';
import { GroupLine } from '../../activities/phases/group-line';
import { ImageNotes } from '../../activities/phases/image-notes';
import { Provisioner } from '../../activities/phases/provision';
import { PhaseRunner } from '../../activities/phases/runner';
import { Shelf } from '../../activities/programs/shelf';
import { createProvider } from '../../activities/sandbox/providers';
import type { SandboxProvider } from '../../activities/sandbox/sandbox';
import { Leases } from '../../activities/state/leases';
import { TaskCache } from '../../activities/task/cache';
import { TaskPins } from '../../activities/task/pin';
import { describe } from '../../client/describe';
import { digestOf } from '../../core/digest';
import type { Place, Pool } from '../../core/pool';
import { NEWS_MS, putNews, withdrawNews, type News } from '../../store/live';
import { Pauses } from '../../store/pauses';
import type { Store } from '../../store/store';
import { remembered } from '../../system/remembered';
import { repeat } from '../../system/repeat';
import type { Temporal } from '../../temporal/connect';
import { hostsWithTasks } from '../../temporal/workers';
import { Admission, drainFile, moveFile } from './admission';
import { abandonedPools, notePool } from './batch-pools';
import { HostDoorway } from './doorway';
import { finishTrials } from './drain';
import { HostMetrics } from './metrics';
import { createWorkers } from './pool';
import { Prefetcher } from './prefetch';
import { Reaper } from './reaper';
import { Retention } from './retention';
import { installRuntime } from './runtime';
import type { HostSettings } from './settings';
import { takeOver } from './takeover';

const ADMISSION_REVIEW_MS = 2000;
const EVICTION_MS = 200;
const SWEEP_MS = 5000;
const RETENTION_MS = 600_000;
/** Stopping needs Temporal's answer. Without it, the trials are as resumable as after a crash. */
const STOP_TIMEOUT_MS = 10_000;

/** One process of a host: its Temporal workers and its chores. */
export class HostWorker {
  readonly host: Host;
  readonly registry = new Registry();
  private readonly metrics: HostMetrics;
  private readonly doorway: HostDoorway;
  /** Rejects if a Temporal worker fails for good. */
  readonly failure: Promise<never>;
  private fail!: (error: unknown) => void;
  private readonly providers = new Map<string, SandboxProvider>();
  /** By task queue. The first is this process's own. */
  private readonly pools = new Map<string, { provider: SandboxProvider; admission: Admission }>();
  private readonly pauses = new Map<string, Pauses>();
  private readonly workers: Worker[] = [];
  private readonly running: Promise<void>[] = [];
  private readonly stopping = new AbortController();
  private connection?: NativeConnection;

  constructor(
    private readonly settings: HostSettings,
    private readonly temporal: Temporal,
    store: Store,
    readonly log: Logger,
  ) {
    const provider = ({ sandbox, kubernetes }: Place): SandboxProvider =>
      remembered(this.providers, digestOf([sandbox, kubernetes]), () =>
        createProvider(sandbox, { ...settings, kubernetes, warn: (message) => log.warn(message) }),
      );
    this.metrics = new HostMetrics(this.registry, {
      capacity: settings.maxConcurrent,
      used: () => this.host.leases.used,
      isAdmitting: () => this.closedBecause === undefined,
      live: () => this.host.phases.running().map(({ doings }) => doings.now),
    });
    this.doorway = new HostDoorway(settings.doorway);
    this.host = {
      id: settings.hostId,
      temporal: temporal.identity,
      tasksDir: settings.tasksDir,
      pins: new TaskPins(store, settings.dataDir),
      taskCache: new TaskCache(store, settings.dataDir),
      otherHostsWithTasks: async (taskQueue) =>
        (await hostsWithTasks(temporal.client, taskQueue)).filter((id) => id !== settings.hostId),
      tokenizers: settings,
      doorway: this.doorway,
      provisioner: new Provisioner(),
      canaries: new Canaries(),
      groups: new GroupLine(
        async (group, member) =>
          (await describe(temporal.client, member)) !== null ||
          (await describe(temporal.client, group))?.status.name !== 'RUNNING',
      ),
      imageNotes: new ImageNotes(store, settings.hostId),
      isIdle: (taskQueue) => this.pools.get(taskQueue)?.admission.isIdle ?? false,
      timeouts: settings.timeouts,
      leases: new Leases(settings.dataDir, settings.maxConcurrent),
      shelf: new Shelf(settings.dataDir),
      phases: new PhaseRunner(store, provider, log, this.metrics),
      admitted: (seconds) => this.metrics.admitted(seconds),
      store,
      uploads: new Uploads(store, (trial, message) => log.warn({ trial }, message)),
      isLeaving: () => [drainFile, moveFile].every((file) => existsSync(file(settings.dataDir))),
      provider,
      pauses: (taskQueue) => remembered(this.pauses, taskQueue, () => new Pauses(store, taskQueue)),
      recorded: (result) => {
        this.metrics.countResult(result);
        const { id, task, status, reward, stop_reason, error } = result;
        log.info({ trial: id, task, status, reward, stop_reason, error }, 'trial finished');
      },
    };
    this.failure = new Promise((_resolve, reject) => (this.fail = reject));
    this.failure.catch(() => undefined);
  }

  /** Why the host takes no trials at present, other than being full. */
  get closedBecause(): string | undefined {
    return [...this.pools.values()][0]?.admission.closedBecause;
  }

  /** Serves `pool`, and any pool that a killed `trialflow run` left unfinished on this host. */
  async start(pool: Pool): Promise<void> {
    const { host, settings, temporal } = this;
    installRuntime(this.log);
    // A chosen address may be taken, and that should show now.
    if (settings.doorway.port !== 0 || !settings.doorway.access.onLoopback) await this.doorway.start();
    const connection = (this.connection = await NativeConnection.connect(temporal.options));
    if (pool.batch) await notePool(settings.dataDir, host, pool);
    const reaper = new Reaper(host, temporal.client, this.metrics, this.log);
    await this.serve(pool, connection, reaper);
    this.running.push(takeOver(host, temporal.client));
    this.every(
      'reap trials',
      () => reaper.pauseMs,
      () => reaper.sweepLeases(),
    );
    this.every('move trials', EVICTION_MS, () => {
      if (host.isLeaving()) evictReady(host.id, host.phases, this.log);
      return Promise.resolve();
    });
    this.every('news', NEWS_MS, () => putNews(host.store, this.news(pool)));
    this.every('adopt pools', SWEEP_MS, async () => {
      for (const abandoned of await abandonedPools(settings.dataDir, host, temporal.client))
        if (!this.pools.has(abandoned.task_queue)) await this.serve(abandoned, connection, reaper);
    });
  }

  /** Takes no more trials, and resolves once its own have ended or `isWanted` says no. */
  async drainWhile(isWanted: () => Promise<boolean>): Promise<void> {
    for (const { admission } of this.pools.values()) admission.isLeaving = true;
    await finishTrials(this.host, isWanted, this.log);
  }

  /** Leaves running trials as they are, for the next worker on this data directory to resume. */
  async stop(): Promise<void> {
    this.stopping.abort();
    this.shutDownWorkers();
    const stopped = Promise.all(this.running).then(async () => {
      await this.host.phases.stop();
      await withdrawNews(this.host.store, this.host.id).catch(() => undefined);
      await this.connection?.close();
    });
    await Promise.race([stopped, sleep(STOP_TIMEOUT_MS, undefined, { ref: false })]);
    await this.doorway.close();
    for (const provider of this.providers.values()) provider.close();
  }

  private async serve(pool: Pool, connection: NativeConnection, reaper: Reaper): Promise<void> {
    const { host, settings } = this;
    const provider = host.provider(pool);
    const admission = new Admission(host.leases, provider, settings, this.log);
    await admission.review();
    const workers = await createWorkers(host, pool, admission, connection, this.temporal.namespace);
    this.workers.push(...workers);
    this.running.push(...workers.map((worker) => worker.run().catch(this.fail)));
    if (this.stopping.signal.aborted) this.shutDownWorkers();

    this.every('admission', ADMISSION_REVIEW_MS, () => admission.review());
    if (provider.fetchImages && settings.prefetch > 0) {
      const prefetcher = new Prefetcher(host, pool, this.temporal.client, {
        atOnce: settings.prefetch,
        isOpen: () => admission.closedBecause === undefined,
        signal: this.stopping.signal,
        log: this.log,
      });
      this.every(
        'prefetch',
        () => prefetcher.pauseMs,
        () => prefetcher.look(),
      );
    }
    if (![...this.pools.values()].some((served) => served.provider === provider)) {
      this.every('reap sandboxes', SWEEP_MS, () => reaper.sweepSandboxes(pool));
      const retention = new Retention(host, this.temporal.client, settings);
      this.every('retention', RETENTION_MS, () => retention.apply(pool));
    }
    this.pools.set(pool.task_queue, { provider, admission });
  }

  private news({ task_queue }: Pool): News {
    const { id, leases, phases } = this.host;
    const trials = phases
      .running()
      .map(({ lease: { data }, doings }) => ({ ...data.trial, progress: doings.brief }));
    const slots = { slots: leases.capacity, used: leases.used, closed: this.closedBecause };
    return {
      version: 1,
      host: id,
      name: hostname(),
      task_queue,
      at: new Date().toISOString(),
      ...slots,
      trials,
    };
  }

  private shutDownWorkers(): void {
    for (const worker of this.workers) if (worker.getState() === 'RUNNING') worker.shutdown();
  }

  private every(name: string, pause: number | (() => number), chore: () => Promise<void>): void {
    const pauseMs = typeof pause === 'number' ? (): number => pause : pause;
    this.running.push(repeat(name, pauseMs, chore, this.stopping.signal, this.log));
  }
}
