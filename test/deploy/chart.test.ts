/** The real Dockerfile and chart, on a real cluster. The tests of the release build on each other, since each start is dear. */
import { afterAll, beforeAll, expect, jest, test } from '@jest/globals';
import { join } from 'node:path';
import { parse, parseAllDocuments } from 'yaml';
import { CLUSTER, kubectl } from '../support/kubernetes';
import { eventually, ROOT, runCli } from '../support/processes';
import { skipping } from '../support/skip';
import { tempDir } from '../support/tasks';
import { CHART, pushImage, pushServers } from './images';
import { LIMIT_MS, Release } from './release';
import { run } from './shell';

const { describe } = skipping(CLUSTER ? undefined : 'it needs .ci/with-cluster');
jest.setTimeout(LIMIT_MS);

describe("the chart's values", () => {
  const OWN = {
    image: { repository: 'example' },
    temporal: { address: 'temporal:7233' },
    store: { url: 's3://bucket' },
  };
  const render = (values: object) =>
    run(['helm', 'template', 'trialflow', CHART, '--values=-'], JSON.stringify({ ...OWN, ...values }));

  test.each([
    [{ image: {} }, 'Set image.repository'],
    [{ store: {} }, 'Set temporal.address and store.url'],
    [{ selfContained: { enabled: true } }, 'Leave out temporal.address'],
    [{ builds: { registry: 'registry.example' } }, 'builds.address'],
    [{ worker: { slot: 4 } }, 'slot'],
    [{ temporal: { address: 'https://temporal' } }, 'address'],
  ])('%j are refused', (values, words) => expect(render(values)).rejects.toThrow(words));

  test('stay text, and give objects that the API server accepts', async () => {
    const text = 'a: "b"\n$(TRIALFLOW_TOKEN) {{ c }}';
    const manifest = await render({
      worker: { args: [text], podAnnotations: { note: text }, tolerations: [{ operator: 'Exists' }] },
      token: { existingSecret: 'mine' },
      store: { ...OWN.store, existingSecret: 's3' },
      policyKeys: [{ url: 'https://policy.example/v1', secret: 'policy', key: 'key' }],
      tasks: { volume: { persistentVolumeClaim: { claimName: 'tasks' } } },
      agents: { install: ['codex'], entries: { mine: { command: text } } },
      builds: { registry: 'registry.example/team', registrySecret: 'logins', builder: { enabled: true } },
      sandboxes: { quota: { pods: 10 }, podTemplate: { metadata: { annotations: { note: text } } } },
    });
    await run(['kubectl', 'create', '--dry-run=server', '--validate=strict', '-f', '-'], manifest);

    const objects = parseAllDocuments(manifest).map((document) => document.toJS());
    const find = (kind, name) =>
      objects.find((it) => it?.kind === kind && it.metadata.name === `trialflow-${name}`);
    const { metadata, spec } = find('StatefulSet', 'worker').spec.template;
    expect(spec.containers[0].args.at(-1)).toBe('a: "b"\n$$(TRIALFLOW_TOKEN) {{ c }}');
    expect(metadata.annotations.note).toBe(text);
    expect(parse(find('ConfigMap', 'agents').data['mine.yaml']).command).toBe(text);
    expect(parse(find('ConfigMap', 'config').data['pod-template.yaml']).metadata.annotations.note).toBe(text);
    expect(find('Secret', 'token')).toBeUndefined();
    expect(objects.filter((it) => it?.kind.startsWith('Cluster'))).toEqual([]);
  });
});

describe('a self-contained release', () => {
  const release = new Release();
  const WORKER = 'pod/trialflow-worker-0';
  /** The example, once it has been uploaded. */
  let task: string;

  const begin = (id: string) => release.http('PUT', `/trials/${id}`, { task, agent: { name: 'external' } });
  const command = (id: string, n: number, source: string) =>
    release.http('PUT', `/trials/${id}/commands/${n}`, { command: source, timeout_sec: LIMIT_MS / 1000 });
  const submit = async (id: string) => {
    await release.http('POST', `/trials/${id}/submit?wait=3`);
    return release.result(`/trials/${id}`);
  };

  beforeAll(async () => {
    const [image] = await Promise.all([pushImage(), pushServers()]);
    await release.install({
      image,
      selfContained: { enabled: true },
      gateway: { replicas: 1, stopDelaySeconds: 1 },
    });
  }, 2 * LIMIT_MS);
  afterAll(async () => {
    await kubectl(
      'delete',
      'namespace',
      release.namespace,
      release.sandboxNamespace,
      '--ignore-not-found',
      '--wait=false',
    );
    await kubectl('delete', 'persistentvolume', `--selector=class=${release.namespace}`, '--wait=false');
  });

  test('runs a local folder of tasks through a port-forward, and a group', async () => {
    const ran = await release.throughPortForward((url) =>
      runCli(['run', join(ROOT, 'examples/prebuilt'), '--agent=oracle', '--json', `--url=${url}`], {
        TRIALFLOW_TOKEN: release.token,
        TRIALFLOW_DATA_DIR: tempDir(),
      }),
    );
    expect(ran).toMatchObject({ code: 0, stdout: expect.stringContaining('"reward":1') });
    task = `sha256:${JSON.parse(ran.stdout).task_sha256}`;

    await release.http('PUT', '/groups/group', { task, n: 3, agent: { name: 'oracle' } });
    expect(await release.result('/groups/group')).toMatchObject({ status: 'scored', rewards: [1, 1, 1] });
  });

  test('wants its token, and gives its pods no more rights than they need', async () => {
    expect((await fetch(`${release.url}/v1/trials`)).status).toBe(401);
    const may = (account: string, namespace: string, ...what: string[]) =>
      kubectl(
        'auth',
        'can-i',
        ...what,
        '-n',
        namespace,
        `--as=system:serviceaccount:${release.namespace}:trialflow-${account}`,
      ).then(
        () => true,
        () => false,
      );
    const answers = await Promise.all([
      may('worker', release.sandboxNamespace, 'create', 'pods'),
      may('worker', release.namespace, 'create', 'pods'),
      may('worker', release.sandboxNamespace, 'get', 'secrets'),
      may('gateway', release.sandboxNamespace, 'get', 'pods'),
    ]);
    expect(answers).toEqual([true, false, false, false]);
  });

  test('is upgraded during a command, without waiting for it, losing it or running it twice', async () => {
    await begin('upgraded');
    const slow = command('upgraded', 0, 'echo ran >>log; until [ -e go ]; do sleep 0.1; done; cat log');
    await command('upgraded', 1, 'until [ -e log ]; do sleep 0.1; done; echo hello >greeting.txt');
    const before = await release.get(WORKER);

    await release.upgrade({ sandboxes: { podTemplate: { metadata: { labels: { new: 'yes' } } } } });
    await release.rolledOut();
    expect((await release.get(WORKER)).metadata.uid).not.toBe(before.metadata.uid);

    await command('upgraded', 2, 'touch go');
    expect(await slow).toMatchObject({ output: 'ran\n', returncode: 0 });
    expect(await submit('upgraded')).toMatchObject({ status: 'scored', reward: 1 });
  });

  test('lets a worker that is scaled away finish its trials, and gives it trials again when it is back', async () => {
    await begin('drained');
    await command('drained', 0, 'true');
    await release.upgrade({ worker: { replicas: 0 } });
    await eventually('the drain', async () =>
      (await release.kubectl('logs', WORKER)).includes('finishing its trials'),
    );

    await begin('later');
    await command('drained', 1, 'echo hello >greeting.txt');
    expect(await submit('drained')).toMatchObject({ status: 'scored', reward: 1 });
    await eventually('the worker to go', async () => !(await release.get(WORKER)));
    expect(await release.http('GET', '/trials/later')).toMatchObject({ status: 'queued' });
    await eventually('no sandbox to be left', async () => (await release.sandboxes()).length === 0);

    await release.upgrade({ worker: { replicas: 1 } });
    expect(await command('later', 0, 'echo back')).toMatchObject({ output: 'back\n' });
  });

  test('is uninstalled with the sandbox of a running trial, and without a drain', async () => {
    expect(await release.sandboxes()).toHaveLength(1);
    await release.uninstall();
    await eventually(
      'its pods to go',
      async () => !(await release.get(WORKER)) && (await release.sandboxes()).length === 0,
    );
  });
});
