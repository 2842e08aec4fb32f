/** The pods of a run's namespace, seen and removed through an API server that keeps going away. */
import { ApiException, CoreV1Api, KubeConfig, type V1Pod } from '@kubernetes/client-node';
import { linkSync, mkdirSync } from 'node:fs';
import { join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import type { Cluster } from '../support/cluster';

const RETRY_MS = 300;
const SURVEY_MS = 1000;

export interface Pod {
  name: string;
  uid: string;
  /** "worker", "gateway" or "sandbox". */
  role: string;
  trial: string;
  node?: string;
  isReady: boolean;
  isGoing: boolean;
  annotations: Record<string, string>;
}

function podOf({ metadata = {}, spec, status }: V1Pod): Pod {
  const { name = '', uid = '', labels = {}, annotations = {}, deletionTimestamp } = metadata;
  const isGoing = deletionTimestamp !== undefined;
  return {
    name,
    uid,
    role: 'trialflow.host' in labels ? 'sandbox' : (labels['app.kubernetes.io/component'] ?? ''),
    trial: annotations['trialflow.trial'] ?? '',
    node: spec?.nodeName,
    isReady:
      !isGoing &&
      (status?.conditions ?? []).some(({ type, status }) => type === 'Ready' && status === 'True'),
    isGoing,
    annotations,
  };
}

const isMissing = (error: unknown): boolean => error instanceof ApiException && error.code === 404;

export class Pods {
  /** Containers that had been ready and then exited by themselves. */
  readonly crashes: string[] = [];
  readonly failedStarts: string[] = [];
  private readonly api: CoreV1Api;
  private readonly namespace: string;
  private readonly wereReady = new Set<string | undefined>();
  private readonly ended = new Set<string | undefined>();

  constructor(
    private readonly cluster: Cluster,
    private readonly signal: AbortSignal,
  ) {
    const config = new KubeConfig();
    config.loadFromFile(join(cluster.dir, 'kubeconfig'));
    this.api = config.makeApiClient(CoreV1Api);
    this.namespace = cluster.namespace;
  }

  async list(role: string): Promise<Pod[]> {
    return (await this.all()).map(podOf).filter((pod) => pod.role === role);
  }

  /** False if it had gone. Without `gracePeriodSeconds`, it gets its own. */
  delete({ name }: Pod, gracePeriodSeconds?: number): Promise<boolean> {
    return this.remove(() =>
      this.api.deleteNamespacedPod({ name, namespace: this.namespace, gracePeriodSeconds }),
    );
  }

  /** As `kubectl drain` does. False if it had gone. */
  evict({ name }: Pod): Promise<boolean> {
    const { namespace } = this;
    const body = { apiVersion: 'policy/v1', kind: 'Eviction', metadata: { name, namespace } };
    return this.remove(() => this.api.createNamespacedPodEviction({ name, namespace, body }));
  }

  /** Until the signal aborts, notes the containers that end, and links their logs into `dir` before a kubelet removes them. */
  async survey(dir: string): Promise<never> {
    mkdirSync(dir, { recursive: true });
    for (; ; await sleep(SURVEY_MS, undefined, { signal: this.signal })) {
      for (const pod of await this.all()) {
        const { role } = podOf(pod);
        if (role === 'sandbox') continue;
        this.noteEnds(pod);
        this.keepLogs(pod, role, dir);
      }
    }
  }

  private noteEnds({ metadata, status }: V1Pod): void {
    for (const { ready, containerID, state, lastState } of status?.containerStatuses ?? []) {
      if (ready) this.wereReady.add(containerID);
      // The exit of a pod that is being deleted was asked for.
      const end = lastState?.terminated ?? (metadata?.deletionTimestamp ? undefined : state?.terminated);
      // "Unknown" is what a node that has rebooted says of its old containers.
      if (!end || end.reason?.endsWith('Unknown') || this.ended.has(end.containerID)) continue;
      this.ended.add(end.containerID);
      const list = this.wereReady.has(end.containerID) ? this.crashes : this.failedStarts;
      list.push(
        `${metadata?.name} exited with ${end.exitCode}: ${end.message?.trim().split('\n').at(-1) ?? end.reason}`,
      );
    }
  }

  private keepLogs({ metadata, spec, status }: V1Pod, role: string, dir: string): void {
    const name = `${metadata?.name}_${metadata?.uid}`;
    const restarts = status?.containerStatuses?.[0]?.restartCount ?? 0;
    const log = join(
      this.cluster.dir,
      spec?.nodeName ?? '',
      'log',
      'pods',
      `${this.namespace}_${name}`,
      role,
      `${restarts}.log`,
    );
    try {
      linkSync(log, join(dir, `${name}_${restarts}.log`));
    } catch {
      // It is linked already, or the container has not started.
    }
  }

  private async all(): Promise<V1Pod[]> {
    for (; ; await sleep(RETRY_MS, undefined, { signal: this.signal })) {
      const list = await this.api.listNamespacedPod({ namespace: this.namespace }).catch(() => undefined);
      if (list) return list.items;
    }
  }

  private async remove(ask: () => Promise<unknown>): Promise<boolean> {
    for (let tries = 0; ; tries++) {
      try {
        await ask();
        return true;
      } catch (error) {
        // An earlier try may have worked, and lost only its answer.
        if (isMissing(error)) return tries > 0;
      }
      await sleep(RETRY_MS, undefined, { signal: this.signal });
    }
  }
}
