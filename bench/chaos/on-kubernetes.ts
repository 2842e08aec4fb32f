import { cpSync, existsSync, rmSync } from 'node:fs';
import { join } from 'node:path';
import pLimit from 'p-limit';
import { Cluster } from '../support/cluster';
import { terminate } from '../support/temporal';
import type { Injector } from './inject';
import type { Fault } from './plan';
import { Pods, type Pod } from './pods';
import { Release, REPLICAS, REVISION, type Image } from './release';
import type { Sandbox, Site } from './site';

const NODES = 2;
const POLL_MS = 1000;
/** The control plane takes about 50 s to call a node NotReady. */
const LONG_OUTAGE_MS = 65_000;
const LONG_OUTAGE_EVERY = 4;

/** The chart's release on the cluster of .ci/with-cluster, with sandboxes in its pods. */
export class OnKubernetes implements Site {
  /** A roll may have to outwait a node's long outage. */
  readonly stuckMs = 300_000;
  private readonly cluster = new Cluster();
  private readonly dir = join(this.cluster.dir, this.cluster.namespace);
  private readonly closed = new AbortController();
  readonly processes = new Pods(this.cluster, this.closed.signal);
  private readonly release: Release;
  /** For what the harness itself needs the API server for, and cannot repeat: Helm does not recover from being cut off. */
  private readonly withApi = pLimit(1);
  private readonly underWay = new Set<Promise<unknown>>();
  private nodeKills = 0;

  constructor(
    policyUrl: string,
    private readonly image?: Image,
  ) {
    this.release = new Release(this.cluster, this.dir, policyUrl);
  }

  get tasksDir(): string {
    return this.release.tasksDir;
  }

  get policyUrl(): string {
    return this.release.policyUrl;
  }

  get gatewayUrl(): string {
    return this.release.gatewayUrl;
  }

  get token(): string {
    return this.release.token;
  }

  async start(): Promise<void> {
    await this.cluster.open();
    // It ends by rejecting, when the site closes.
    this.processes.survey(join(this.dir, 'logs')).catch(() => undefined);
    await this.release.install(this.image);
  }

  async sandboxes(trial?: string): Promise<Sandbox[]> {
    const pods = await this.processes.list('sandbox');
    return pods
      .filter((pod) => trial === undefined || pod.trial === trial)
      .map((pod) => ({ ...pod, id: pod.uid }));
  }

  terminate(id: string): Promise<boolean> {
    return terminate(this.release.temporal, id);
  }

  inject(fault: Fault, injector: Injector): Promise<void> {
    const work = this.cause(fault, injector).finally(() => this.underWay.delete(work));
    this.underWay.add(work);
    return work;
  }

  async close(evidenceDir?: string): Promise<void> {
    this.closed.abort();
    // So that an interrupted run leaves the API server and the nodes running.
    await Promise.allSettled(this.underWay);
    try {
      if (evidenceDir !== undefined)
        for (const name of ['logs', 'volumes'])
          if (existsSync(join(this.dir, name)))
            cpSync(join(this.dir, name), join(evidenceDir, name), { recursive: true });
    } finally {
      await this.release.close().finally(() => this.cluster.close());
      rmSync(this.dir, { recursive: true, force: true, maxRetries: 3 });
    }
  }

  private async cause(fault: Fault, injector: Injector): Promise<void> {
    const { cluster, processes: pods } = this;
    switch (fault.kind) {
      case 'worker-delete':
        return this.replace('worker', fault, injector);
      case 'worker-force-delete':
        return this.replace('worker', fault, injector, 0);
      case 'gateway-delete':
        return this.replace('gateway', fault, injector, fault.roll < 0.5 ? 0 : undefined);
      case 'api-restart':
        return this.withApi(async () => {
          injector.note(fault);
          await cluster.control('restart-api', (10 * fault.roll ** 2).toFixed(1));
          // Otherwise no pod would start or end for most of the run.
          await cluster.control('wake');
        });
      case 'connections-drop':
        while (Number(await this.withApi(() => cluster.control('drop-connections'))) === 0)
          await injector.pause(POLL_MS);
        return injector.note(fault);
      case 'trial-evict':
        return injector.aim(fault, async ({ id }) => {
          const pod = (await pods.list('sandbox')).find(({ trial, isReady }) => trial === id && isReady);
          return pod !== undefined && pods.evict(pod);
        });
      case 'node-kill':
        return this.killNode(fault, injector);
      case 'helm-upgrade':
        return this.upgrade(fault, injector);
      default:
        throw new Error('there is no such fault on Kubernetes');
    }
  }

  /** Deletes a ready pod, and waits until as many are ready as before. */
  private async replace(role: string, fault: Fault, injector: Injector, graceSec?: number): Promise<void> {
    for (; ; await injector.pause(POLL_MS)) {
      const ready = (await this.processes.list(role)).filter(({ isReady }) => isReady);
      // Not by the roll's size, which has decided the grace.
      const pod = ready[Math.floor(1000 * fault.roll) % ready.length];
      if (!pod || !(await this.processes.delete(pod, graceSec))) continue;
      injector.note(fault, pod.name);
      // A count, since the pod that takes its place may be one that a roll has made already.
      const wanted = Math.min(ready.length, REPLICAS);
      return this.until(role, injector, (pods) => pods.filter(({ isReady }) => isReady).length >= wanted);
    }
  }

  private async killNode(fault: Fault, injector: Injector): Promise<void> {
    const number = 1 + (Math.floor(1000 * fault.roll) % NODES);
    const name = `node${number}`;
    try {
      await this.withApi(async () => {
        await this.cluster.control('kill-node', number);
        injector.note(fault, name);
        // A pod stays listed until its kubelet has removed it, so none of the node's is missed.
        const pods = await this.processes.list('sandbox');
        injector.condemn(pods.filter(({ node }) => node === name).map(({ trial }) => trial));
      });
      await injector.pause(
        ++this.nodeKills % LONG_OUTAGE_EVERY === 2 ? LONG_OUTAGE_MS : 1000 + 10_000 * fault.roll,
      );
    } finally {
      await this.cluster.control('start-node', number);
    }
  }

  private async upgrade(fault: Fault, injector: Injector): Promise<void> {
    const revision = String(Date.now());
    await this.withApi(() => this.release.upgrade(revision));
    injector.note(fault);
    const isRolled = (pods: Pod[]): boolean =>
      pods.filter(({ isReady, annotations }) => isReady && annotations[REVISION] === revision).length >=
      REPLICAS;
    await Promise.all(['worker', 'gateway'].map((role) => this.until(role, injector, isRolled)));
  }

  private async until(role: string, injector: Injector, holds: (pods: Pod[]) => boolean): Promise<void> {
    while (!holds(await this.processes.list(role))) await injector.pause(POLL_MS);
  }
}
