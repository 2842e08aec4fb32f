/** A release of the chart, in namespaces of its own. */
import { spawn } from 'node:child_process';
import { randomBytes } from 'node:crypto';
import { join } from 'node:path';
import { CLUSTER, kubectl } from '../support/kubernetes';
import { eventually } from '../support/processes';
import { CHART } from './images';
import { run } from './shell';
import { createVolumes } from './volumes';

/** Only ends a test that has failed. The machine may be very busy. */
export const LIMIT_MS = 600_000;

export class Release {
  readonly namespace = `chart-${randomBytes(3).toString('hex')}`;
  readonly sandboxNamespace = `${this.namespace}-sandboxes`;
  url: string;
  token: string;

  async install(values: object) {
    const { namespace, sandboxNamespace } = this;
    for (const [name, level] of [
      [namespace, 'restricted'],
      [sandboxNamespace, 'baseline'],
    ]) {
      await kubectl('create', 'namespace', name);
      await kubectl('label', 'namespace', name, `pod-security.kubernetes.io/enforce=${level}`);
    }
    await createVolumes(namespace, 3, join(CLUSTER, 'volumes'));
    const all = { ...values, storageClass: namespace, sandboxes: { namespace: sandboxNamespace } };
    await this.helm(['install', 'trialflow', CHART, '--values=-'], all);
    await this.rolledOut();
    const service = await this.get('service/trialflow-gateway');
    this.url = `http://${service.spec.clusterIP}:11000`;
    this.token = atob((await this.get('secret/trialflow-token')).data.token);
  }

  upgrade(values: object) {
    return this.helm(['upgrade', 'trialflow', CHART, '--reuse-values', '--values=-'], values);
  }

  uninstall() {
    return this.helm(['uninstall', 'trialflow', '--ignore-not-found']);
  }

  /** A failure says what state the pods are in. */
  async rolledOut() {
    try {
      for (const name of ['statefulset/trialflow-worker', 'deployment/trialflow-gateway'])
        await this.kubectl('rollout', 'status', name, `--timeout=${LIMIT_MS / 3000}s`);
    } catch (error) {
      const logs = await this.kubectl('logs', '--prefix', '-l', 'app.kubernetes.io/name').catch(String);
      throw new Error(`${await this.kubectl('get', 'pods,events')}\n${logs}`, { cause: error });
    }
  }

  kubectl(...args: string[]) {
    return kubectl('--namespace', this.namespace, ...args);
  }

  /** Null if there is none. */
  async get(name: string) {
    return JSON.parse((await this.kubectl('get', name, '--ignore-not-found', '--output=json')) || 'null');
  }

  async sandboxes() {
    const names = await kubectl('--namespace', this.sandboxNamespace, 'get', 'pods', '--output=name');
    return names.split('\n').filter(Boolean);
  }

  /** Through the Service. Like the clients, it asks again until a gateway has a final answer. */
  async http(method: string, path: string, json?: object) {
    const { status, text } = await eventually(
      `${method} ${path}`,
      async () => {
        try {
          const response = await fetch(`${this.url}/v1${path}`, {
            method,
            headers: { authorization: `Bearer ${this.token}`, 'content-type': 'application/json' },
            body: JSON.stringify(json),
            // A connection to a pod that has gone may never be refused.
            signal: AbortSignal.timeout(5000),
          });
          const answer = { status: response.status, text: await response.text() };
          return ![202, 503].includes(answer.status) && answer;
        } catch {
          return false;
        }
      },
      LIMIT_MS / 3,
    );
    if (status >= 300) throw new Error(`${method} ${path} answered ${status}: ${text}`);
    return JSON.parse(text);
  }

  /** Of a trial or a group, by its path. */
  result(path: string) {
    return eventually(
      `the result of ${path}`,
      async () => {
        const state = await this.http('GET', `${path}?wait=3`);
        return !['queued', 'running'].includes(state.status) && state;
      },
      LIMIT_MS / 3,
    );
  }

  async throughPortForward<T>(use: (url: string) => Promise<T>) {
    const forward = spawn('kubectl', [
      '-n',
      this.namespace,
      'port-forward',
      'service/trialflow-gateway',
      ':11000',
    ]);
    let said = '';
    forward.stdout.on('data', (chunk) => (said += chunk));
    try {
      return await use(
        `http://${await eventually('the port', () => /127\.0\.0\.1:\d+(?= )/.exec(said)?.[0])}`,
      );
    } finally {
      forward.kill();
    }
  }

  private helm(args: string[], values = {}) {
    return run(['helm', '--namespace', this.namespace, ...args], JSON.stringify(values));
  }
}
