/** What a worker costs the cluster, by the API server's own audit log and metrics. */
import { readFileSync } from 'node:fs';
import { join } from 'node:path';
import { z } from 'zod';
import type { Cluster } from '../support/cluster';
import { exec } from './rig';

const auditSchema = z.object({
  stage: z.string(),
  verb: z.string(),
  requestURI: z.string(),
  user: z.object({ username: z.string().optional() }),
  objectRef: z.object({ resource: z.string().optional(), subresource: z.string().optional() }).optional(),
});

/** A rule with no target only counts. */
const TO_KUBELETS = ['OUTPUT', '--protocol', 'tcp', '--dport', '10250'];

export interface Usage {
  /** The worker's requests, such as "create pods", in order. */
  requests: string[];
  /** Everyone's requests about pods and events: the scheduler's and the kubelets' too. */
  allRequests: number;
  /** Of pods and events. */
  etcdWrites: number;
  /** From the API server to the kubelets, which is the way that an upload takes. */
  bytesToNodes: number;
}

/** The sum of a metric's series whose labels match every pattern. */
function total(metrics: string, name: string, ...labels: RegExp[]): number {
  return metrics
    .split('\n')
    .filter((line) => line.startsWith(`${name}{`) || line.startsWith(`${name} `))
    .filter((line) => labels.every((label) => label.test(line)))
    .reduce((sum, line) => sum + Number(line.slice(line.lastIndexOf(' '))), 0);
}

export class ApiServer {
  constructor(
    private readonly cluster: Cluster,
    /** The service account that the worker alone uses. */
    private readonly account: string,
  ) {}

  /** What the cluster did while `work` ran. */
  async during(work: () => Promise<unknown>): Promise<Usage> {
    await exec('iptables', ['--insert', ...TO_KUBELETS]);
    try {
      const before = await this.usage();
      await work();
      const after = await this.usage();
      return {
        requests: after.requests.slice(before.requests.length),
        allRequests: after.allRequests - before.allRequests,
        etcdWrites: after.etcdWrites - before.etcdWrites,
        bytesToNodes: after.bytesToNodes - before.bytesToNodes,
      };
    } finally {
      await exec('iptables', ['--delete', ...TO_KUBELETS]);
    }
  }

  /** What it holds open now. */
  async held(): Promise<{ streams: number; goroutines: number }> {
    const metrics = await this.metrics();
    return {
      streams: total(metrics, 'apiserver_longrunning_requests', /subresource="(exec|attach)"/),
      goroutines: total(metrics, 'go_goroutines'),
    };
  }

  private async usage(): Promise<Usage> {
    const metrics = await this.metrics();
    const ofPods = /[{,]resource="(pods|events)"/;
    const { stdout: rule } = await exec('iptables', [
      '--list',
      'OUTPUT',
      '1',
      '--verbose',
      '--exact',
      '--numeric',
    ]);
    return {
      requests: this.requests(),
      allRequests: total(metrics, 'apiserver_request_total', ofPods),
      etcdWrites: total(metrics, 'etcd_requests_total', ofPods, /operation="(create|update|delete)"/),
      bytesToNodes: Number(rule.trim().split(/\s+/)[1]),
    };
  }

  private requests(): string[] {
    const user = `system:serviceaccount:${this.cluster.namespace}:${this.account}`;
    return readFileSync(join(this.cluster.dir, 'log', 'audit.log'), 'utf8')
      .split('\n')
      .slice(0, -1)
      .map((line) => auditSchema.parse(JSON.parse(line)))
      .filter((event) => event.stage === 'RequestReceived' && event.user.username === user)
      .map(
        ({ verb, requestURI, objectRef }) =>
          objectRef?.subresource ?? `${verb} ${objectRef?.resource ?? requestURI}`,
      );
  }

  private metrics(): Promise<string> {
    return this.cluster.kubectl('get', '--raw', '/metrics');
  }
}
