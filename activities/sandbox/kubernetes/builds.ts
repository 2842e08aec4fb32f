/**
 * Has each Dockerfile built once for each content, by whichever worker wants it first. So a group's members share one image.
 * A Lease for each image says who is building it. One without a holder says that it has been pushed.
 */
import type { CoordinationV1Api, V1Lease } from '@kubernetes/client-node';
import { setTimeout as sleep } from 'node:timers/promises';
import { digestOf } from '../../../core/digest';
import { SharedWork } from '../../../system/shared-work';
import { variable } from '../../../system/variable';
import { BuildContext, ContextHashes } from '../docker/build-context';
import type { Builder } from './builder';
import { nullIf, type Cluster } from './cluster';

const RENEW_MS = 5000;
/** A Lease that has not changed for this long is taken over. Counting it here needs no agreement between clocks. */
const ABANDONED_MS = 30_000;
const LOOK_MS = 1000;

export interface Built {
  image: string;
  /** Of its Lease. */
  uid: string;
}

const leaseName = (image: string): string => `trialflow-image-${digestOf(image).slice(0, 32)}`;

export class Builds {
  private readonly hashes = new ContextHashes();
  private readonly work = new SharedWork<Built>();
  private readonly pushed = new Map<string, Built>();

  constructor(
    private readonly cluster: Cluster,
    private readonly hostId: string,
    private readonly registry: string,
    private readonly builder: Builder,
  ) {}

  async ensure(dir: string, signal: AbortSignal): Promise<Built> {
    const content = [
      await this.hashes.of(await BuildContext.read(dir)),
      variable('DOCKER_DEFAULT_PLATFORM') ?? '',
    ];
    const image = `${this.registry}/trialflow-task:${digestOf(content).slice(0, 32)}`;
    const built =
      this.pushed.get(image) ??
      (await this.work.join(image, signal, (shared) => this.settle(dir, image, shared)));
    this.pushed.set(image, built);
    return built;
  }

  /** For an image that the registry has since dropped. A later build of it is left alone. */
  async forget({ image, uid }: Built): Promise<void> {
    if (this.pushed.get(image)?.uid === uid) this.pushed.delete(image);
    const asked = { ...this.named(image), body: { preconditions: { uid } } };
    await this.leases((api) => api.deleteNamespacedLease(asked)).catch(nullIf('NotFound', 'Conflict'));
  }

  private async settle(dir: string, image: string, signal: AbortSignal): Promise<Built> {
    let seen = { version: '', at: 0 };
    for (; ; await sleep(LOOK_MS, undefined, { signal })) {
      const lease = await this.read(image);
      const { uid = '', resourceVersion: version = '' } = lease?.metadata ?? {};
      if (lease && !lease.spec?.holderIdentity) return { image, uid };
      if (version !== seen.version) seen = { version, at: Date.now() };
      const held =
        (!lease || Date.now() - seen.at > ABANDONED_MS) && (await this.write(image, lease, this.hostId));
      if (held) return this.build(dir, { image, uid: held.metadata?.uid ?? '' }, signal);
    }
  }

  private async build(dir: string, built: Built, signal: AbortSignal): Promise<Built> {
    const { image } = built;
    const hold = async (holder?: string): Promise<unknown> =>
      this.write(image, await this.read(image), holder);
    let renewed: Promise<unknown> = Promise.resolve();
    const renewal = setInterval(() => {
      renewed = renewed.then(() => hold(this.hostId)).catch(() => undefined);
    }, RENEW_MS);
    try {
      await this.builder(dir, image, signal).finally(() => {
        clearInterval(renewal);
        return renewed;
      });
    } catch (error) {
      // Otherwise the next worker waits until it counts as abandoned.
      await this.forget(built).catch(() => undefined);
      throw error;
    }
    await hold();
    return built;
  }

  private read(image: string): Promise<V1Lease | null> {
    return this.leases((api) => api.readNamespacedLease(this.named(image))).catch(nullIf('NotFound'));
  }

  /** Null if somebody else has written it since `before`. */
  private write(image: string, before: V1Lease | null, holderIdentity?: string): Promise<V1Lease | null> {
    const { name, namespace } = this.named(image);
    const metadata = {
      name,
      resourceVersion: before?.metadata?.resourceVersion,
      labels: { 'app.kubernetes.io/managed-by': 'trialflow' },
      annotations: {
        'trialflow.version': '1',
        'trialflow.image': image,
        'trialflow.at': new Date().toISOString(),
      },
    };
    const body = { metadata, spec: { holderIdentity } };
    return this.leases((api) =>
      before
        ? api.replaceNamespacedLease({ name, namespace, body })
        : api.createNamespacedLease({ namespace, body }),
    ).catch(nullIf('AlreadyExists', 'Conflict'));
  }

  private named(image: string): { name: string; namespace: string } {
    return { name: leaseName(image), namespace: this.cluster.namespace };
  }

  private leases<T>(request: (api: CoordinationV1Api) => Promise<T>): Promise<T> {
    const { cluster } = this;
    return cluster.patiently(() => cluster.call(cluster.client.CoordinationV1Api, request));
  }
}
