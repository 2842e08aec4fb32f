/** The cluster that .ci/with-cluster started, and a namespace of a benchmark's own in it. */
import { randomBytes } from 'node:crypto';
import { join } from 'node:path';
import { run } from '../../test/deploy/shell';
import { ROOT } from '../../test/support/processes';

/** Where pods reach the programs that run on the cluster's network. */
export const HUB = '10.200.0.1';

export class Cluster {
  readonly dir: string;
  readonly namespace = `bench-${randomBytes(4).toString('hex')}`;

  /** It takes no other cluster, since a benchmark kills parts of it. */
  constructor() {
    const { TRIALFLOW_TEST_CLUSTER: dir, KUBECONFIG } = process.env;
    if (!dir || KUBECONFIG !== join(dir, 'kubeconfig')) throw new Error('Run this through .ci/with-cluster.');
    this.dir = dir;
  }

  /** One of the verbs of .ci/cluster. */
  control(verb: string, ...args: (string | number)[]): Promise<string> {
    return run([join(ROOT, '.ci', 'cluster'), verb, this.dir, ...args.map(String)]);
  }

  kubectl(...args: string[]): Promise<string> {
    return run(['kubectl', '--namespace', this.namespace, ...args]);
  }

  /** `values` are those of the release. */
  helm(args: string[], values: object): Promise<string> {
    return run(['helm', '--namespace', this.namespace, ...args, '--values', '-'], JSON.stringify(values));
  }

  async create(...items: object[]): Promise<void> {
    const list = JSON.stringify({ apiVersion: 'v1', kind: 'List', items });
    await run(['kubectl', '--namespace', this.namespace, 'create', '--filename', '-'], list);
  }

  async open(): Promise<void> {
    await this.kubectl('create', 'namespace', this.namespace);
  }

  async close(): Promise<void> {
    await this.kubectl('delete', 'namespace', this.namespace, '--ignore-not-found', '--wait=false');
  }
}
