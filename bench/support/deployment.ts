import Docker from 'dockerode';
import { cpSync, existsSync, mkdirSync, mkdtempSync, rmSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import { openDataDir, type DataDir } from '../../system/data-dir';
import { readJson } from '../../system/files';
import { isAlive } from '../../system/processes';
import { DEFAULT_TASK_QUEUE, slotQueue } from '../../core/names';
import { devServerSchema, LOOPBACK, type DevServer } from '../../temporal/dev-server';
import { runCli } from '../../test/support/processes';
import { writeFiles } from '../../test/support/tasks';
import { Processes, type Service } from './processes';
import { askTemporal, startTemporal, terminate } from './temporal';

export interface DeploymentOptions {
  slots: number;
  /** Workers send their own name as this endpoint's key, so that its log says who called. */
  policyUrl: string;
  workerEnv?: Record<string, string>;
  workerFlags?: string[];
  /** For the gateway too. */
  serverFlags?: string[];
}

export interface Container {
  id: string;
  trial: string;
  host: string;
  running: boolean;
}

/** A gateway, a worker and a Temporal server as separate processes, on a temporary data directory. More hosts can join. */
export class Deployment {
  readonly processes = new Processes();
  readonly docker = new Docker();
  gateway!: Service;
  worker!: Service;
  private readonly dir = mkdtempSync(join(tmpdir(), 'trialflow-bench-'));
  readonly tasksDir = join(this.dir, 'tasks');
  private readonly data = openDataDir(join(this.dir, 'data'));
  readonly trialsDir = join(this.data.path, 'trials');
  private readonly hostIds = [this.data.hostId];
  private external?: DevServer;

  constructor(private readonly options: DeploymentOptions) {
    mkdirSync(this.tasksDir);
  }

  async start(): Promise<void> {
    this.worker = await this.startWorker();
    this.gateway = await this.startGateway();
  }

  get gatewayUrl(): string {
    return this.gateway.ready.url ?? '';
  }

  /** A new data directory that shares the store. Its workers need the external server. */
  addHost(): DataDir {
    const host = openDataDir(join(this.dir, `host-${this.hostIds.length}`));
    this.hostIds.push(host.hostId);
    return host;
  }

  startWorker(host = this.data): Promise<Service> {
    const { slots, policyUrl, workerEnv, workerFlags = [], serverFlags = [] } = this.options;
    const args = ['worker', '--max-concurrent', String(slots), '--policy-key', `${policyUrl}=WORKER_NAME`];
    return this.processes.start(
      'worker',
      [...args, ...this.flagsOf(host), ...serverFlags, ...workerFlags],
      (name) => ({
        ...this.env,
        ...workerEnv,
        WORKER_NAME: name,
      }),
    );
  }

  startGateway(): Promise<Service> {
    const args = [
      'serve',
      '--no-worker',
      '--port',
      '0',
      ...this.flagsOf(this.data),
      ...(this.options.serverFlags ?? []),
    ];
    return this.processes.start('gateway', args, () => this.env);
  }

  /** Returns once the host's trials have ended or moved. It takes no more. */
  async drain(flags: string[] = [], host = this.data): Promise<void> {
    const { code, stderr } = await runCli(['drain', ...flags, ...this.flagsOf(host)]);
    if (code !== 0) throw new Error(stderr);
  }

  /** Called before `start`, this replaces the embedded server with one that stays down until it is called again. */
  async startExternalServer(): Promise<void> {
    this.external = await startTemporal(this.dir, this.external?.port);
  }

  /** The Temporal server, unless it is dead. */
  get server(): DevServer | undefined {
    const server =
      this.external ?? readJson(join(this.data.path, 'temporal', 'server.json'), devServerSchema);
    return server && isAlive(server.process) ? server : undefined;
  }

  async killServer(): Promise<void> {
    const { server } = this;
    if (!server) return;
    process.kill(server.process.pid, 'SIGKILL');
    while (isAlive(server.process)) await sleep(10);
  }

  terminate(id: string): Promise<boolean> {
    return terminate(this.server, id);
  }

  /** The trials that have got as far as waiting for a slot. */
  async slotBacklog(): Promise<number> {
    const ACTIVITY = 2;
    const { stats } = await askTemporal(this.server, ({ workflowService }) =>
      workflowService.describeTaskQueue({
        namespace: 'default',
        taskQueue: { name: slotQueue(DEFAULT_TASK_QUEUE) },
        taskQueueType: ACTIVITY,
        reportStats: true,
      }),
    );
    return Number(stats?.approximateBacklogCount ?? 0);
  }

  /** Docker's own list of this deployment's containers, stopped ones included. */
  async containers(trial?: string): Promise<Container[]> {
    const label = ['trialflow.host', ...(trial ? [`trialflow.trial=${trial}`] : [])];
    const found = await this.docker.listContainers({ all: true, filters: { label } });
    return found
      .map(({ Id, Labels, State }) => ({
        id: Id,
        host: Labels['trialflow.host'] ?? '',
        trial: Labels['trialflow.trial'] ?? '',
        running: State === 'running',
      }))
      .filter(({ host }) => this.hostIds.includes(host));
  }

  /** False if it had gone, or was going. */
  remove({ id }: Container): Promise<boolean> {
    const removal = this.docker.getContainer(id).remove({ force: true, v: true });
    return removal.then(
      () => true,
      () => false,
    );
  }

  /** Copies each process's log, the store and the leases to `dir`. */
  saveEvidence(dir: string): void {
    writeFiles(dir, this.processes.logs());
    for (const name of ['trials', 'slots'])
      if (existsSync(join(this.data.path, name)))
        cpSync(join(this.data.path, name), join(dir, name), { recursive: true });
  }

  async close(): Promise<void> {
    // First, because any of them would restart the embedded server.
    await this.processes.close();
    await this.killServer();
    try {
      // The engine finishes a create whose caller has died, so one look is not enough.
      for (const pauseMs of [0, 1000]) {
        await sleep(pauseMs);
        await Promise.all((await this.containers()).map((container) => this.remove(container)));
      }
    } finally {
      rmSync(this.dir, { recursive: true, force: true, maxRetries: 3 });
    }
  }

  private flagsOf({ path }: DataDir): string[] {
    return ['--data-dir', path, '--trials-dir', this.trialsDir, '--tasks-dir', this.tasksDir];
  }

  private get env(): Record<string, string | undefined> {
    return { TEMPORAL_ADDRESS: this.external && `${LOOPBACK}:${this.external.port}` };
  }
}
