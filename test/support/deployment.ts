/** A real deployment in temporary folders: gateway, workers and embedded Temporal, each a process of its own. */
import { Client, Connection } from '@temporalio/client';
import Docker from 'dockerode';
import { join } from 'node:path';
import { openDataDir } from '../../system/data-dir';
import { listDir, readJson } from '../../system/files';
import { createProvider } from '../../activities/sandbox/providers';
import type { GroupResult } from '../../core/group';
import { isFinal, type TrialResult } from '../../core/result';
import type { Trajectory } from '../../core/trajectory';
import { devServerSchema, freePort, stopDevServer } from '../../temporal/dev-server';
import { eventually, startCli, type Cli } from './processes';
import { makeTask, tempDir, type Files } from './tasks';

export interface ProcessOptions {
  flags?: string[];
  env?: Record<string, string | undefined>;
  /** The folder of another version's built checkout. */
  build?: string;
}

export interface DeploymentOptions extends Omit<ProcessOptions, 'build'> {
  /** Each is laid over the hello task of `makeTask`. The task "hello" is always there. */
  tasks?: Record<string, Files>;
  sandbox?: 'docker' | 'bubblewrap' | 'apptainer' | 'kubernetes' | 'local';
}

/** What `leftovers()` gives when nothing has leaked. */
export const NOTHING = { containers: [], local: [], slots: [] };

const newHost = () => {
  const { path, hostId } = openDataDir(join(tempDir(), 'data'));
  return { dataDir: path, hostId };
};
export type TestHost = ReturnType<typeof newHost>;

export class Deployment {
  readonly tasksDir = tempDir();
  readonly trialsDir = tempDir();
  /** The first holds the embedded Temporal server. */
  readonly hosts = [newHost()];
  readonly dataDir = this.hosts[0].dataDir;
  readonly hostId = this.hosts[0].hostId;
  /** Every process that was started, ended or not. */
  readonly processes: Cli[] = [];
  /** The latest body that `submit` or `submitGroup` sent to each path. */
  readonly submitted = new Map<string, object>();
  /** The latest of each. */
  gateway: Cli;
  worker: Cli;
  url: string;
  private readonly clients = new Map<string, Client>();
  private closed = false;

  /** Starts nothing. `flags` and `env` go to every process. */
  constructor(private readonly options: DeploymentOptions = {}) {
    for (const [name, files] of Object.entries({ hello: {}, ...options.tasks })) this.addTask(name, files);
  }

  /** Starts a gateway and one worker. */
  async start() {
    await Promise.all([this.startGateway(), this.startWorker()]);
    return this;
  }

  addTask(name: string, files: Files = {}) {
    return makeTask(files, join(this.tasksDir, name));
  }

  /** Another data directory, whose processes share this deployment's Temporal and store. Pass it as `host`. */
  addHost() {
    this.hosts.push(newHost());
    return this.hosts.at(-1);
  }

  /** Starts any command on this deployment. `flags` come last, so they win. */
  cli(
    args: string[],
    { flags = [], env, build, host = this.hosts[0] }: ProcessOptions & { host?: TestHost } = {},
  ) {
    // A test that has timed out runs on, and what it started now would never be ended.
    if (this.closed) throw new Error('The deployment is closed');
    const common = [
      ...['--data-dir', host.dataDir, '--trials-dir', this.trialsDir, '--tasks-dir', this.tasksDir],
      ...['--sandbox', this.options.sandbox ?? 'docker'],
    ];
    const hostFlags = ['serve', 'worker', 'run', 'check', 'doctor'].includes(args[0])
      ? ['--min-free-disk-mb', '0', ...(this.options.flags ?? [])]
      : [];
    const address = host === this.hosts[0] ? undefined : this.temporalAddress;
    const variables = { TEMPORAL_ADDRESS: address, ...this.options.env, ...env };
    const started = startCli([...args, ...common, ...hostFlags, ...flags], variables, build);
    this.processes.push(started);
    return started;
  }

  /** A restarted gateway listens on the same port. */
  async startGateway(options?: ProcessOptions) {
    this.url ??= `http://127.0.0.1:${await freePort()}`;
    const gateway = this.cli(['serve', '--no-worker', '--port', new URL(this.url).port], options);
    await gateway.logged('gateway ready');
    return (this.gateway = gateway);
  }

  /** Starts one more gateway. Returns this deployment as it is seen through that one. */
  async addGateway(options?: ProcessOptions): Promise<this> {
    const gateway = this.cli(['serve', '--no-worker', '--port', '0'], options);
    const { url } = await gateway.logged('gateway ready');
    return Object.assign(Object.create(this), { gateway, url });
  }

  async startWorker(options?: ProcessOptions & { host?: TestHost }) {
    const worker = this.cli(['worker'], options);
    await worker.logged('worker ready');
    return (this.worker = worker);
  }

  /** The embedded server's process and ports, once it has been started. */
  get server() {
    return readJson(join(this.dataDir, 'temporal', 'server.json'), devServerSchema);
  }

  get temporalAddress() {
    return `127.0.0.1:${this.server.port}`;
  }

  get temporal() {
    const address = this.temporalAddress;
    if (!this.clients.has(address)) {
      const channelArgs = { 'grpc.max_reconnect_backoff_ms': 1000 };
      this.clients.set(address, new Client({ connection: Connection.lazy({ address, channelArgs }) }));
    }
    return this.clients.get(address);
  }

  /** `body` is the parsed JSON, or else the text. */
  async http(method: string, path: string, json?: unknown, headers: Record<string, string> = {}) {
    const response = await fetch(this.url + path, {
      method,
      headers: { ...(json !== undefined && { 'content-type': 'application/json' }), ...headers },
      body: json === undefined ? undefined : JSON.stringify(json),
    });
    const text = await response.text();
    const isJson = response.headers.get('content-type')?.includes('json');
    return { status: response.status, headers: response.headers, body: isJson ? JSON.parse(text) : text };
  }

  /** The task is "hello" unless the request names one. */
  submit(id: string, request: object = {}) {
    return this.put(`/v1/trials/${id}`, request);
  }

  submitGroup(id: string, request: object) {
    return this.put(`/v1/groups/${id}`, request);
  }

  get(id: string) {
    return this.ok('GET', `/v1/trials/${id}`);
  }

  cancel(id: string) {
    return this.ok('DELETE', `/v1/trials/${id}`);
  }

  trajectory(id: string): Promise<Trajectory> {
    return this.ok('GET', `/v1/trials/${id}/trajectory`);
  }

  result(id: string): Promise<TrialResult> {
    return eventually(`the result of ${id}`, async () => {
      const trial = await this.ok('GET', `/v1/trials/${id}?wait=10`);
      return isFinal(trial) && trial;
    });
  }

  groupResult(id: string): Promise<GroupResult> {
    return eventually(`the group ${id}`, async () => {
      const group = await this.ok('GET', `/v1/groups/${id}?wait=10`);
      return group.status !== 'running' && group;
    });
  }

  /** The payloads of a workflow's history. */
  async historyText(id: string) {
    const textIn = (value) =>
      ArrayBuffer.isView(value)
        ? Buffer.from(value as Uint8Array).toString()
        : Object.values(typeof value === 'object' ? (value ?? {}) : {})
            .map(textIn)
            .join('');
    return textIn(await this.temporal.workflow.getHandle(id).fetchHistory());
  }

  /** Waits until the trial's heartbeat says that a pause holds it. */
  held(id: string) {
    return eventually(`${id} to be paused`, async () => {
      const { raw } = await this.temporal.workflow.getHandle(id).describe();
      const payloads = raw.pendingActivities.flatMap(
        ({ heartbeatDetails }) => heartbeatDetails?.payloads ?? [],
      );
      return payloads.some(({ data }) => Buffer.from(data).includes('paused'));
    });
  }

  async run(id: string, request: object = {}) {
    await this.submit(id, request);
    return this.result(id);
  }

  /** The containers of all its hosts, or of one trial. */
  async containers(trialId?: string) {
    if ((this.options.sandbox ?? 'docker') !== 'docker') return [];
    const trial = trialId === undefined ? [] : [`trialflow.trial=${trialId}`];
    const lists = this.hosts.map(({ hostId }) =>
      new Docker().listContainers({ all: true, filters: { label: [`trialflow.host=${hostId}`, ...trial] } }),
    );
    return (await Promise.all(lists)).flat();
  }

  /** What all trials, or one, still hold. Compare it with NOTHING. */
  async leftovers(trialId?: string) {
    const entries = (folder: string) =>
      this.hosts
        .flatMap(({ dataDir }) => listDir(join(dataDir, folder)))
        .filter((name) => trialId === undefined || name.startsWith(`${trialId}@`));
    const containers = (await this.containers(trialId)).map(({ Names }) => Names[0]);
    return { containers, local: entries('local'), slots: entries('slots') };
  }

  /** Ends every process, sandbox and Temporal server of this deployment. */
  async close() {
    this.closed = true;
    await Promise.all(this.processes.map((started) => started.stop('SIGKILL')));
    await Promise.all([...this.clients.values()].map(({ connection }) => connection.close()));
    if (this.server) await stopDevServer(this.server);
    for (const host of this.hosts) {
      for (const name of new Set(['local', this.options.sandbox ?? 'docker'])) {
        const provider = createProvider(name, { ...host, pidsLimit: 1 });
        await Promise.all((await provider.list()).map((ref) => provider.destroy(ref)));
        provider.close();
      }
    }
  }

  private put(path: string, request: object) {
    this.submitted.set(path, { task: 'hello', ...request });
    return this.ok('PUT', path, this.submitted.get(path));
  }

  private async ok(method: string, path: string, json?: unknown) {
    const { status, body } = await this.http(method, path, json);
    if (status >= 300) throw new Error(`${method} ${path} answered ${status}: ${JSON.stringify(body)}`);
    return body;
  }
}
