/** The cluster of `.ci/with-cluster`. Tests never use any other. */
import { execFile, execFileSync } from 'node:child_process';
import { join } from 'node:path';
import { promisify } from 'node:util';
import { podName } from '../../activities/sandbox/kubernetes/manifest';

export const CLUSTER = process.env.TRIALFLOW_TEST_CLUSTER;
export const REGISTRY = process.env.TRIALFLOW_TEST_REGISTRY;

export const kubectl = async (...args: string[]) => (await promisify(execFile)('kubectl', args)).stdout;

export const apply = (...items: object[]) =>
  execFileSync('kubectl', ['create', '-f', '-'], {
    input: JSON.stringify({ apiVersion: 'v1', kind: 'List', items }),
  });

/** Runs a verb of `.ci/cluster`. */
export const onCluster = async (verb: string, ...args: string[]) =>
  (await promisify(execFile)(join(__dirname, '../../.ci/cluster'), [verb, CLUSTER, ...args])).stdout;

export const podOf = async (hostId: string, ref, namespace = 'default') =>
  JSON.parse(
    (await kubectl('get', 'pod', '-n', namespace, podName(hostId, ref), '--ignore-not-found', '-o=json')) ||
      'null',
  );

/** As `kubectl drain` does. */
export const evict = (name: string, namespace = 'default') =>
  execFileSync(
    'kubectl',
    ['create', '--raw', `/api/v1/namespaces/${namespace}/pods/${name}/eviction`, '-f', '-'],
    {
      input: JSON.stringify({ apiVersion: 'policy/v1', kind: 'Eviction', metadata: { name, namespace } }),
    },
  );
