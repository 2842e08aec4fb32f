/** The costs of `--sandbox kubernetes`, on the cluster of .ci/with-cluster. */
import { rmSync, writeFileSync } from 'node:fs';
import { loadavg } from 'node:os';
import { join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import { BASE_IMAGE } from '../../test/support/base-image';
import { Cluster, HUB } from '../support/cluster';
import { within } from '../support/program';
import { ApiServer, type Usage } from './api-server';
import { against, atMost, figure, median, noted, type Measure, type Row } from './measure';
import { ROUNDS, turnsMs } from './peers';
import { Rig, timed } from './rig';

const ACCOUNT = 'worker';
const EXECS = 20;
const LIVE = 32;
const IDLE_SEC = 60;
const LIMIT_MS = 180_000;

interface Bench {
  rig: Rig;
  cluster: Cluster;
  server: ApiServer;
  task: string;
}

/** An identity that nothing else uses, so that the audit log tells the worker's requests from all others. */
async function writeKubeconfig(cluster: Cluster, file: string): Promise<void> {
  const { namespace, dir } = cluster;
  await cluster.kubectl('create', 'serviceaccount', ACCOUNT);
  await cluster.kubectl(
    'create',
    'rolebinding',
    ACCOUNT,
    '--clusterrole=cluster-admin',
    `--serviceaccount=${namespace}:${ACCOUNT}`,
  );
  const token = (await cluster.kubectl('create', 'token', ACCOUNT)).trim();
  const server = { server: `https://${HUB}:6443`, 'certificate-authority': join(dir, 'pki', 'ca.crt') };
  const config = {
    'current-context': 'bench',
    clusters: [{ name: 'bench', cluster: server }],
    users: [{ name: 'bench', user: { token } }],
    contexts: [{ name: 'bench', context: { cluster: 'bench', user: 'bench' } }],
  };
  writeFileSync(file, JSON.stringify(config), { mode: 0o600 });
}

async function repeated(count: number, take: () => Promise<number>): Promise<number[]> {
  const values = [];
  while (values.length < count) values.push(await take());
  return values;
}

async function untilNoPods({ cluster }: Bench): Promise<void> {
  await cluster.kubectl('wait', '--for=delete', 'pods', '--all', `--timeout=${LIMIT_MS}ms`);
}

async function turn({ rig, cluster, task }: Bench): Promise<Row> {
  await cluster.kubectl('run', 'peer', `--image=${BASE_IMAGE}`, '--', 'sleep', 'infinity');
  await cluster.kubectl('wait', '--for=condition=Ready', 'pod/peer', `--timeout=${LIMIT_MS}ms`);
  const execMs = async (): Promise<number> =>
    1000 * (await timed(() => cluster.kubectl('exec', 'peer', '--', 'bash', '-c', 'true')));
  const [turns, execs]: [number[], number[]] = [[], []];
  for (let round = 0; round < ROUNDS; round++) {
    turns.push(...turnsMs(await rig.ours(task, 1, { turns: 100 })));
    execs.push(...(await repeated(EXECS, execMs)));
  }
  await cluster.kubectl('delete', 'pod', 'peer', '--grace-period=1');
  return against('A turn, against one `kubectl exec`', ' ms', [median(turns), median(execs)], {
    atMost: 0.2,
  });
}

async function oracle({ rig, task }: Bench): Promise<Row[]> {
  const run = async (): Promise<void> => {
    if ((await rig.run({ task, agent: { name: 'oracle' } })).reward !== 1)
      throw new Error('The oracle failed');
  };
  const alone = median(await repeated(5, () => timed(run)));
  const burst = await timed(() => Promise.all(Array.from({ length: LIVE }, run)));
  return [
    noted('An oracle trial, from its submission to its result', `${figure(alone)} s`),
    noted(`Oracle trials a minute, ${LIVE} at once`, figure((60 * LIVE) / burst)),
  ];
}

function describe({ requests }: Usage): string {
  const kinds = [...new Set(requests)].map(
    (kind) => `${requests.filter((one) => one === kind).length} ${kind}`,
  );
  return `${requests.length}${kinds.length > 0 ? ` (${kinds.join(', ')})` : ''}`;
}

async function requests(bench: Bench): Promise<Row[]> {
  const { rig, server, task } = bench;
  const of = async (work: () => Promise<unknown>): Promise<Usage> => {
    await untilNoPods(bench);
    return server.during(() => work().then(() => untilNoPods(bench)));
  };
  const editing = { turns: 10, command: (n: number) => `echo ${n} >>notes` };
  const short = await of(() => rig.ours(task, 1, { turns: 10 }));
  const long = await of(() => rig.ours(task, 1, { turns: 1000, think: () => sleep(50) }));
  const credit = await of(() => rig.ours(task, 1, editing, { credit: { utility: 'reward' } }));
  const agent = { name: 'program', command: 'true' };
  const program = await of(() => rig.run(rig.requestFor(task, rig.policy.add({ turns: 1 }), { agent })));
  const idle = await of(() => sleep(1000 * IDLE_SEC, undefined, { signal: rig.signal }));
  // A worker renews its one watch every five minutes, whatever its trials do.
  const own = (usage: Usage): number => usage.requests.filter((kind) => kind !== 'watch pods').length;
  const row = (what: string, usage: Usage): Row =>
    noted(
      `API requests of ${what}`,
      `${describe(usage)}; ${usage.allRequests} with the cluster's own; ${usage.etcdWrites} etcd writes; ` +
        `${figure(usage.bytesToNodes / 1e6, 2)} MB to the node`,
    );
  return [
    row('a trial of 10 turns', short),
    row('a trial of 1,000 turns', long),
    row('a trial with edit credit', credit),
    row("a program's trial", program),
    row(`a worker that is idle for ${IDLE_SEC} s`, idle),
    atMost('API requests of the long trial against the short', ' ×', own(long) / own(short), 1),
  ];
}

/** Trials that all wait for the policy. */
async function live({ rig, server, task }: Bench): Promise<Row[]> {
  let [waiting, release] = [0, (): void => undefined];
  const released = new Promise<void>((resolve) => (release = resolve));
  const think = (): Promise<void> => (waiting++, released);
  const [before, startedAt] = [await server.held(), performance.now()];
  const measure = async (): Promise<Row[]> => {
    if (!(await within(LIMIT_MS, rig.signal, () => waiting === LIVE)))
      throw new Error(`Only ${waiting} of ${LIVE} trials started`);
    const seconds = (performance.now() - startedAt) / 1000;
    const after = await server.held();
    return [
      noted(`Trials started a second, ${LIVE} at once`, figure(LIVE / seconds, 2)),
      noted(
        'Streams through the API server for each live trial',
        figure((after.streams - before.streams) / LIVE, 2),
      ),
      noted(
        "The API server's goroutines for each live trial",
        figure((after.goroutines - before.goroutines) / LIVE, 2),
      ),
    ];
  };
  const [rows] = await Promise.all([measure().finally(release), rig.ours(task, LIVE, { turns: 2, think })]);
  return rows;
}

export const kubernetes: Measure = async ({ signal }) => {
  const cluster = new Cluster();
  const KUBECONFIG = join(cluster.dir, `${cluster.namespace}.kubeconfig`);
  const workerFlags = ['--sandbox', 'kubernetes', '--kube-namespace', cluster.namespace];
  await cluster.open();
  try {
    await writeKubeconfig(cluster, KUBECONFIG);
    return await Rig.with({ slots: LIVE, workerFlags, workerEnv: { KUBECONFIG }, signal }, async (rig) => {
      const task = rig.writeTask(BASE_IMAGE, 'task', 'workdir = "/app"\n');
      const bench = { rig, cluster, task, server: new ApiServer(cluster, ACCOUNT) };
      await rig.ours(task, 1, { turns: 100 });
      return [
        await turn(bench),
        noted("The machine's load average after that", figure(loadavg()[0] ?? NaN, 2)),
        ...(await oracle(bench)),
        ...(await requests(bench)),
        ...(await live(bench)),
      ];
    });
  } finally {
    rmSync(KUBECONFIG, { force: true });
    await cluster.close();
  }
};
