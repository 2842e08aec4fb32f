/** trialflow as the Helm chart installs it, with a Temporal and an S3 server beside the cluster. */
import { randomUUID } from 'node:crypto';
import { mkdirSync } from 'node:fs';
import { join } from 'node:path';
import { stopDevServer, type DevServer } from '../../temporal/dev-server';
import { CHART, pushImage } from '../../test/deploy/images';
import { createVolumes } from '../../test/deploy/volumes';
import { startS3 } from '../../test/support/s3-server';
import { HUB, type Cluster } from '../support/cluster';
import { startTemporal } from '../support/temporal';
import { SLOTS } from './site';

export const REPLICAS = 2;
/** The annotation whose change rolls the pods. */
export const REVISION = 'chaos/revision';
const NAME = 'trialflow';
/** The task asks for no CPU, and a sandbox without a request would starve beside a starting worker. */
const SANDBOX = { name: 'sandbox', resources: { requests: { cpu: '100m' } } };

export interface Image {
  repository: string;
  tag: string;
}

export class Release {
  readonly token = randomUUID();
  readonly tasksDir: string;
  readonly policyUrl: string;
  gatewayUrl = '';
  temporal?: DevServer;
  private s3?: Awaited<ReturnType<typeof startS3>>;
  private values = {};

  /** `dir` must be one that the nodes share. */
  constructor(
    private readonly cluster: Cluster,
    private readonly dir: string,
    policyUrl: string,
  ) {
    this.tasksDir = join(dir, 'tasks');
    this.policyUrl = policyUrl.replace('127.0.0.1', HUB);
  }

  /** Without `image`, it builds one from this checkout. */
  async install(image?: Image): Promise<void> {
    const { cluster } = this;
    this.temporal = await startTemporal(this.folder('temporal'));
    this.s3 = await startS3('chaos', this.folder('s3'));
    const { AWS_ENDPOINT_URL, ...keys } = this.s3.env;
    const [s3Port, policyPort] = [new URL(AWS_ENDPOINT_URL).port, new URL(this.policyUrl).port];
    await cluster.control('expose', this.temporal.port, s3Port, policyPort);
    await cluster.create(
      { apiVersion: 'v1', kind: 'Secret', metadata: { name: 'token' }, stringData: { token: this.token } },
      { apiVersion: 'v1', kind: 'Secret', metadata: { name: 'store' }, stringData: keys },
    );
    await createVolumes(cluster.namespace, REPLICAS, this.folder('volumes'));
    this.values = {
      image: image ?? (await pushImage()),
      temporal: { address: `${HUB}:${this.temporal.port}` },
      store: {
        url: 's3://chaos/trials',
        region: 'us-east-1',
        endpoint: `http://${HUB}:${s3Port}`,
        existingSecret: 'store',
      },
      token: { existingSecret: 'token' },
      tasks: { volume: { hostPath: { path: this.tasksDir } } },
      storageClass: cluster.namespace,
      sandboxes: { podTemplate: { spec: { containers: [SANDBOX] } } },
      gateway: { replicas: REPLICAS },
      worker: {
        replicas: REPLICAS,
        slots: SLOTS / REPLICAS,
        // A pod gets a new address with each start, so the policy's log tells the processes apart.
        args: [`--policy-key=${this.policyUrl}=POD_IP`],
      },
    };
    await cluster.helm(['install', NAME, CHART, '--wait', '--timeout=5m'], this.values);
    const address = await cluster.kubectl(
      'get',
      `service/${NAME}-gateway`,
      '--output=jsonpath={.spec.clusterIP}:{.spec.ports[0].port}',
    );
    this.gatewayUrl = `http://${address}`;
  }

  /** Starts a roll of every worker and gateway, and does not wait for it. */
  async upgrade(revision: string): Promise<void> {
    const set = ['worker', 'gateway'].map(
      (role) => `--set-string=${role}.podAnnotations.${REVISION}=${revision}`,
    );
    await this.cluster.helm(['upgrade', NAME, CHART, ...set], this.values);
  }

  async close(): Promise<void> {
    const { cluster } = this;
    this.s3?.close();
    if (this.temporal) await stopDevServer(this.temporal);
    await cluster.kubectl('delete', 'statefulsets,deployments', '--all', '--wait=false');
    // A worker whose StatefulSet has gone would drain for hours.
    await cluster.kubectl('delete', 'pods', '--all', '--grace-period=1', '--timeout=60s');
    await cluster.kubectl(
      'delete',
      'persistentvolumes',
      `--selector=class=${cluster.namespace}`,
      '--wait=false',
    );
  }

  private folder(name: string): string {
    const path = join(this.dir, name);
    mkdirSync(path, { recursive: true });
    return path;
  }
}
