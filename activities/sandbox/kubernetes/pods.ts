/** What a host knows of its pods, from one list and one watch. */
import type { V1Pod } from '@kubernetes/client-node';
import { EventEmitter, once } from 'node:events';
import { setTimeout as sleep } from 'node:timers/promises';
import { messageOf } from '../../../core/errors';
import { remembered } from '../../../system/remembered';
import { untilAborted } from '../../../system/shared-work';
import { backoffMs, nullIf, type Cluster } from './cluster';

/** The server ends a watch after this long. One that goes on far longer has lost its connection without a word. */
const WATCH_SEC = 300;
/** The answer to a request may come after the watch has seen its pod go. */
const REMEMBER_MS = 60_000;

/** One pod, as it was last seen. It emits `change`. */
export class Followed extends EventEmitter {
  isGone = false;
  readonly since = performance.now();

  constructor(public pod: V1Pod) {
    super();
    this.setMaxListeners(0);
  }

  get name(): string {
    return this.pod.metadata?.name ?? '';
  }

  get uid(): string {
    return this.pod.metadata?.uid ?? '';
  }

  /** Gives the first value of `look` that is not undefined. */
  async until<T>(look: () => T | undefined, signal: AbortSignal): Promise<T> {
    for (let seen = look(); ; seen = look()) {
      if (seen !== undefined) return seen;
      await once(this, 'change', { signal }).catch(() => signal.throwIfAborted());
    }
  }
}

export class Pods {
  /** Why the watch is not running. */
  trouble: string | undefined;
  private readonly byUid = new Map<string, Followed>();

  private constructor(
    readonly cluster: Cluster,
    private readonly labelSelector: string,
  ) {}

  static async watch(cluster: Cluster, labelSelector: string): Promise<Pods> {
    const pods = new Pods(cluster, labelSelector);
    pods.watchFrom(await cluster.patiently(() => pods.list())).catch(() => undefined);
    return pods;
  }

  get all(): Followed[] {
    return [...this.byUid.values()].filter(({ isGone }) => !isGone);
  }

  /** Asks the API server, since another process of the host may have just made or replaced it. */
  async find(name: string): Promise<Followed | null> {
    const pod = await this.cluster.patiently(() => this.read(name));
    return pod && this.follow(pod);
  }

  /** For a pod that a request has answered with. */
  follow(pod: V1Pod): Followed {
    return remembered(this.byUid, pod.metadata?.uid ?? '', () => new Followed(pod));
  }

  /** The watch may be behind, and a verdict must not rest on that. */
  async refresh(followed: Followed): Promise<void> {
    const before = followed.pod;
    const pod = await this.read(followed.name);
    if (pod?.metadata?.uid !== followed.uid) this.note(followed.pod, true);
    else if (followed.pod === before) this.note(pod, false);
  }

  private read(name: string): Promise<V1Pod | null> {
    const { namespace } = this.cluster;
    return this.cluster.core((api) => api.readNamespacedPod({ name, namespace })).catch(nullIf('NotFound'));
  }

  private note(pod: V1Pod, isGone: boolean): void {
    const followed = this.follow(pod);
    if (followed.isGone) return;
    [followed.pod, followed.isGone] = [pod, isGone];
    if (isGone) setTimeout(() => this.byUid.delete(followed.uid), REMEMBER_MS).unref();
    followed.emit('change');
  }

  /** Gives the version from which to watch. */
  private async list(): Promise<string | undefined> {
    const [{ cluster, labelSelector }, askedAt] = [this, performance.now()];
    const { items, metadata } = await cluster.core((api) =>
      api.listNamespacedPod({ namespace: cluster.namespace, labelSelector }),
    );
    const listed = new Set(items.map((pod) => pod.metadata?.uid));
    for (const { uid, since, pod } of this.byUid.values())
      if (since < askedAt && !listed.has(uid)) this.note(pod, true);
    for (const pod of items) this.note(pod, false);
    return metadata?.resourceVersion;
  }

  /** Ends only when the provider is closed. */
  private async watchFrom(version: string | undefined): Promise<never> {
    const { closed } = this.cluster;
    for (let tries = 0; ; tries++) {
      const startedAt = Date.now();
      try {
        version ??= await this.list();
        this.trouble = undefined;
        version = await this.watch(version);
      } catch (error) {
        [this.trouble, version] = [messageOf(error), undefined];
      }
      if (Date.now() - startedAt > 10_000) tries = 0;
      await sleep(backoffMs(tries, 5000), undefined, { signal: closed, ref: false });
    }
  }

  /** Gives the version to go on from, unless a new list is needed. */
  private async watch(version: string | undefined): Promise<string | undefined> {
    const { client, config, namespace, closed } = this.cluster;
    const over = new AbortController();
    const overdue = setTimeout(
      () => over.abort(new Error('it went silent')),
      1000 * (WATCH_SEC + 30),
    ).unref();
    const query = {
      labelSelector: this.labelSelector,
      resourceVersion: version,
      allowWatchBookmarks: true,
      timeoutSeconds: WATCH_SEC,
    };
    const heard = (type: string, pod: V1Pod): void => {
      version = type === 'ERROR' ? undefined : pod.metadata?.resourceVersion;
      if (type !== 'ERROR' && type !== 'BOOKMARK') this.note(pod, type === 'DELETED');
    };
    let request: Promise<AbortController> | undefined;
    const ended = new Promise<void>((resolve, reject) => {
      const done = (error: Error | null): void => (error ? reject(error) : resolve());
      request = new client.Watch(config).watch(`/api/v1/namespaces/${namespace}/pods`, query, heard, done);
      request.catch(reject);
    });
    const close = (): void => over.abort(closed.reason);
    if (closed.aborted) close();
    closed.addEventListener('abort', close);
    try {
      await untilAborted(ended, over.signal);
      return version;
    } finally {
      clearTimeout(overdue);
      closed.removeEventListener('abort', close);
      void request?.then((controller) => controller.abort()).catch(() => undefined);
    }
  }
}
