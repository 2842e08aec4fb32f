import { NativeConnection, type Worker } from '@temporalio/worker';
import { join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import type { Logger } from 'pino';
import { Registry } from 'prom-client';
import type { Host, Pool } from '../activities/host';
import { HostMetrics } from '../activities/metrics';
import { Pauses } from '../activities/pauses';
import { createProvider } from '../activities/sandbox/providers';
import type { SandboxProvider } from '../activities/sandbox/sandbox';
import { Leases } from '../activities/slots/leases';
import { Steps } from '../activities/steps';
import type { Store } from '../activities/store/store';
import type { Temporal } from '../temporal/connect';
import { Admission } from './admission';
import { abandonedPools, notePool } from './batch-pools';
import { createWorkers } from './pool';
import { Reaper } from './reaper';
import { repeat } from './repeat';
import { applyRetention } from './retention';
import { installRuntime } from './runtime';
import type { HostSettings } from './settings';
import { takeOver } from './takeover';

const ADMISSION_REVIEW_MS = 2000;
const SWEEP_MS = 5000;
const RETENTION_MS = 600_000;
/** Stopping needs Temporal's answer. Without it, the trials are as resumable as after a crash. */
const STOP_TIMEOUT_MS = 10_000;

function remembered<T>(known: Map<string, T>, key: string, make: () => T): T {
  const value = known.get(key) ?? make();
  known.set(key, value);
  return value;
}

/** One process of a host: its Temporal workers and its chores. */
export class HostWorker {
  readonly host: Host;
  readonly registry = new Registry();
  /** Rejects if a Temporal worker fails for good. */
  readonly failure: Promise<never>;
  private fail!: (error: unknown) => void;
  private readonly providers = new Map<string, SandboxProvider>();
  /** By task queue. The first is this process's own. */
  private readonly pools = new Map<string, { sandbox: string; admission: Admission }>();
  private readonly pauses = new Map<string, Pauses>();
  private readonly workers: Worker[] = [];
  private readonly running: Promise<void>[] = [];
  private readonly stopping = new AbortController();
  private connection?: NativeConnection;

  constructor(
    private readonly settings: HostSettings,
    private readonly temporal: Temporal,
    store: Store,
    log: Logger,
  ) {
    this.host = {
      id: settings.hostId,
      temporal: temporal.identity,
      dataDir: settings.dataDir,
      tasksDir: settings.tasksDir,
      tokenizersDir: settings.tokenizersDir,
      timeouts: settings.timeouts,
      leases: new Leases(join(settings.dataDir, 'slots'), settings.maxConcurrent),
      steps: new Steps(log),
      store,
      log,
      metrics: new HostMetrics(this.registry, {
        capacity: settings.maxConcurrent,
        used: () => this.host.leases.used,
        isAdmitting: () => this.closedBecause === undefined,
      }),
      provider: (sandbox) =>
        remembered(this.providers, sandbox, () =>
          createProvider(sandbox, { ...settings, warn: (message) => log.warn(message) }),
        ),
      pauses: (taskQueue) => remembered(this.pauses, taskQueue, () => new Pauses(store, taskQueue)),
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
    installRuntime(host.log);
    const connection = (this.connection = await NativeConnection.connect(temporal.options));
    if (pool.batch) await notePool(settings.dataDir, host, pool);
    const reaper = new Reaper(host, temporal.client);
    await this.serve(pool, connection, reaper);
    this.running.push(takeOver(host, temporal.client));
    this.every(
      'reap trials',
      () => reaper.pauseMs,
      () => reaper.sweepLeases(),
    );
    this.every('adopt pools', SWEEP_MS, async () => {
      for (const abandoned of await abandonedPools(settings.dataDir, host, temporal.client))
        if (!this.pools.has(abandoned.task_queue)) await this.serve(abandoned, connection, reaper);
    });
  }

  /** Leaves running trials as they are, for the next worker on this data directory to resume. */
  async stop(): Promise<void> {
    this.stopping.abort();
    this.shutDownWorkers();
    const stopped = Promise.all(this.running).then(async () => {
      await this.host.steps.stop();
      await this.connection?.close();
    });
    await Promise.race([stopped, sleep(STOP_TIMEOUT_MS, undefined, { ref: false })]);
    for (const provider of this.providers.values()) provider.close();
  }

  private async serve(pool: Pool, connection: NativeConnection, reaper: Reaper): Promise<void> {
    const { host, settings } = this;
    const admission = new Admission(host, settings, pool.sandbox);
    await admission.review();
    const workers = await createWorkers(host, pool, admission, connection, this.temporal.namespace);
    this.workers.push(...workers);
    this.running.push(...workers.map((worker) => worker.run().catch(this.fail)));
    if (this.stopping.signal.aborted) this.shutDownWorkers();

    this.every('admission', ADMISSION_REVIEW_MS, () => admission.review());
    if (![...this.pools.values()].some(({ sandbox }) => sandbox === pool.sandbox)) {
      this.every('reap sandboxes', SWEEP_MS, () => reaper.sweepSandboxes(pool.sandbox));
      this.every('retention', RETENTION_MS, () => applyRetention(host, pool.sandbox, settings));
    }
    this.pools.set(pool.task_queue, { sandbox: pool.sandbox, admission });
  }

  private shutDownWorkers(): void {
    for (const worker of this.workers) if (worker.getState() === 'RUNNING') worker.shutdown();
  }

  private every(name: string, pause: number | (() => number), chore: () => Promise<void>): void {
    const pauseMs = typeof pause === 'number' ? (): number => pause : pause;
    this.running.push(repeat(name, pauseMs, chore, this.stopping.signal, this.host.log));
  }
}
