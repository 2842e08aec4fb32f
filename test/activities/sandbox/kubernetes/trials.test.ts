/** Whole trials, and the command line, on a cluster. phases/backends.test.ts has resuming and cleaning up. */
import { afterAll, beforeAll, expect, test } from '@jest/globals';
import { readFileSync } from 'node:fs';
import { join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import { podName } from '../../../../activities/sandbox/kubernetes/manifest';
import { BASE_IMAGE } from '../../../support/base-image';
import { openSandbox } from '../../../support/external';
import { apply, evict, kubectl, REGISTRY } from '../../../support/kubernetes';
import { stall, startPolicy, SUBMIT, toolCall } from '../../../support/policy';
import { eventually } from '../../../support/processes';
import { needsSandbox } from '../../../support/skip';
import { prebuilt } from '../../../support/stage';
import { expectExactSequences } from '../../policy/exact';
import { sglang } from '../../policy/mocks/sglang';
import { calling, HELLO, useRig } from '../../policy/rig';
import { PYTHON_LOOP, saying } from '../../programs/support';
import { unique } from '../harness';
import { asking, newNamespace, offer, templateFile } from './support';

needsSandbox('kubernetes').describe('on a cluster', () => {
  const { deployment, trial } = useRig('kubernetes');
  const policies = [];
  const task = (toml = '', files = {}) => {
    const name = unique();
    deployment.addTask(name, prebuilt(toml, files));
    return name;
  };
  const policyOf = async (script) => policies[policies.push(await startPolicy(script)) - 1];
  beforeAll(() => void deployment.addTask('hello', prebuilt()));
  afterAll(() => policies.forEach((policy) => policy.close()));

  test.concurrent('a program runs as any user and with no network, and gets credit', async () => {
    const played = await trial(sglang, [calling(`${HELLO}; id -un`), saying('Done.')], {
      task: task('workdir = "/var/tmp"\n[agent]\nuser = "nobody"'),
      agent: PYTHON_LOOP,
      guards: { no_network: true },
      credit: { utility: 'reward', control: false },
    });
    expect(played.result).toMatchObject({ error: null, reward: 1, credit: { blocks: [{ delta: 1 }] } });
    expect(JSON.stringify(played.entries)).toContain('nobody\\n');
    expectExactSequences(played);
  });

  test.concurrent('an external agent runs commands and moves files, and is verified fresh', async () => {
    const box = await openSandbox(deployment, { verify: 'fresh' });
    await box.write('hello.txt', 'hello\n');
    expect(await box.run('cat hello.txt; id -un', { user: 'daemon' })).toMatchObject({
      output: 'hello\ndaemon\n',
    });
    expect(String((await box.read('hello.txt')).bytes)).toBe('hello\n');
    expect(await box.submit()).toMatchObject({ error: null, reward: 1 });
  });

  test.concurrent('a separate verifier gets the artifacts and nothing else', async () => {
    const toml = `artifacts = ["/app/hello.txt"]\nverifier.environment_mode = "separate"\n${prebuilt()['task.toml']}`;
    const files = {
      'task.toml': toml,
      'solution/solve.sh': `${HELLO}; touch /leak`,
      'tests/test.sh': '[[ -s /app/hello.txt && ! -e /leak ]] && echo 1 >/logs/verifier/reward.txt',
    };
    const result = await deployment.run(unique(), { task: task('', files), agent: { name: 'oracle' } });
    expect(result).toMatchObject({ error: null, reward: 1 });
  });

  test.concurrent("the task's MCP servers answer over a tunnel and over their own input", async () => {
    const servers = `mcp_servers = [
      { name = "web", transport = "streamable-http", url = "http://127.0.0.1:8000/mcp" },
      { name = "own", transport = "stdio", command = "sh", args = ["-c", "exec python3 server.py 2>/dev/null"] },
    ]
    healthcheck = { command = "python3 server.py 8000 >/dev/null 2>&1 & : </dev/tcp/127.0.0.1/8000", interval_sec = 0.5, retries = 50 }`;
    const files = { 'environment/server.py': readFileSync(join(__dirname, '../../task/mcp-server.py')) };
    const tool_selection = ['add', 'own__add'];
    const policy = await policyOf([
      ...[...tool_selection, ...tool_selection].map((name) => ({ message: toolCall(name, '{"n": 2}') })),
      { message: { role: 'assistant', content: 'Done.' } },
    ]);
    const request = {
      task: task(servers, files),
      agent: { name: 'tool' },
      policy: policy.spec,
      tool_selection,
    };
    expect(await deployment.run(unique(), request)).toMatchObject({ error: null, stop_reason: 'submitted' });
    const answers = policy.calls.at(-1).body.messages.filter(({ role }) => role === 'tool');
    expect(answers.map(({ content }) => content)).toEqual([2, 2, 4, 4].map((n) => `${n} on sandbox`));
  });

  test.concurrent(
    "a policy that passes the task's storage is scored, though its file has no name",
    async () => {
      const policy = await policyOf(({ turn }) =>
        turn === 0 ? 'exec 5>/big; rm /big; head -c 30000000 /dev/zero >&5; sleep 600 &' : stall(),
      );
      expect(
        await deployment.run(unique(), { task: task('storage_mb = 10'), policy: policy.spec }),
      ).toMatchObject({
        reward: 0,
        stop_reason: 'sandbox_broken',
      });
    },
  );

  test.concurrent('an eviction is no reward, and ends the model call', async () => {
    const [id, policy] = [unique(), await policyOf(({ turn }) => (turn === 0 ? HELLO : stall()))];
    await deployment.submit(id, { policy: policy.spec });
    await eventually('the second call', () => policy.calls.length === 2);
    evict(podName(deployment.hostId, { trialId: id, role: 'main' }));
    expect(await deployment.result(id)).toMatchObject({
      reward: null,
      error: { kind: 'sandbox', message: expect.stringContaining('Eviction') },
    });
    expect(policy.calls[1].dropped).toBe(true);
  });

  test.concurrent('with checkpoints, an evicted trial goes on in a new pod', async () => {
    const script = ['echo hello >/opt/word', 'cp /opt/word hello.txt', SUBMIT];
    const policy = await policyOf(({ turn }) => (policy.calls.length === 2 ? stall() : script[turn]));
    const id = unique();
    await deployment.submit(id, { policy: policy.spec, checkpoints: {} });
    await eventually('its second checkpoint', async () =>
      (await deployment.http('GET', `/v1/trials/${id}/checkpoints`)).body.exact.includes(1),
    );
    evict(podName(deployment.hostId, { trialId: id, role: 'main' }));
    expect(await deployment.result(id)).toMatchObject({
      reward: 1,
      moves: [{ cause: 'sandbox_lost', turn: 1 }],
    });
  });

  test.concurrent("a wait for room outlasts the task's limits, and says why", async () => {
    const [id, limit] = [unique(), 10];
    const toml = `build_timeout_sec = ${limit}\ngpus = 1000\n[agent]\ntimeout_sec = ${limit}`;
    await deployment.submit(id, { task: task(toml), agent: { name: 'oracle' } });
    const waiting = async () => (await deployment.get(id)).progress?.waiting;
    expect(await eventually('the reason', waiting)).toMatch(
      /nodes are available.*Insufficient nvidia.com\/gpu/,
    );
    await sleep(1000 * (limit + 1));
    expect((await deployment.cli(['show', id]).exited).stdout).toContain('Insufficient nvidia.com/gpu');
    await deployment.cancel(id);
    expect(await deployment.result(id)).toMatchObject({ status: 'aborted' });
    expect(await kubectl('get', 'pods', '-o=name')).not.toContain(id);
  });

  test.concurrent("a batch's wait for room moves its deadline", async () => {
    const [resource, namespace] = [`test.invalid/${unique()}`, await newNamespace()];
    const flags = [
      '--kube-namespace',
      namespace,
      '--kube-pod-template',
      templateFile(asking({ [resource]: 1 })),
    ];
    const args = ['run', 'hello', '--agent', 'oracle', '--json', '--host-grace', '10'];
    const batch = deployment.cli(args, { flags, host: deployment.addHost() });
    const expiries = new Set<string>();
    await eventually('a second pod', async () => {
      await sleep(500);
      const { items } = JSON.parse(await kubectl('get', 'pods', '-n', namespace, '-o=json'));
      for (const { metadata } of items) expiries.add(metadata.annotations['trialflow.expires']);
      return expiries.size > 1;
    });
    await offer(resource, 1);
    const [first, second] = [...expiries].map((time) => Date.parse(time));
    expect(second - first).toBeGreaterThanOrEqual(10_000);
    const { stdout, stderr } = await batch.exited;
    expect(JSON.parse(stdout)).toMatchObject({ error: null, reward: 1 });
    expect(stderr).toMatch(/waiting: .*Insufficient/);
  });

  test.concurrent(
    'a killed batch is finished in its own namespace, where a canary without room is no 0',
    async () => {
      const [namespace, host] = [await newNamespace(), deployment.addHost()];
      apply({
        apiVersion: 'v1',
        kind: 'ResourceQuota',
        metadata: { name: 'one', namespace },
        spec: { hard: { pods: 1 } },
      });
      const pods = () => kubectl('get', 'pods', '-n', namespace, '-o=name');
      const name = task('', { 'tests/test.sh': 'echo the mirror is down' });
      const args = ['run', name, '--agent', 'oracle', '--host-grace', '20', '--kube-namespace', namespace];
      const batch = deployment.cli(args, { host });
      await eventually('its pod', () => sleep(300).then(pods));
      await batch.stop('SIGKILL');
      const next = deployment.cli(['worker'], {
        host,
        flags: ['--sandbox', 'local', '--task-queue', unique()],
      });
      const { trial: id } = await next.logged('trial finished');
      expect(await deployment.result(id)).toMatchObject({
        reward: null,
        error: { kind: 'verifier', message: expect.stringMatching(/no room.*exceeded quota/) },
      });
      expect(await pods()).toBe('');
    },
  );

  const doctor = (...flags) =>
    deployment.cli(['doctor'], { flags, env: { TRIALFLOW_PROBE_IMAGE: BASE_IMAGE } }).exited;

  test.concurrent(
    'doctor proves the network and the registry with pods of its own, and removes them',
    async () => {
      const namespace = await newNamespace();
      apply({
        apiVersion: 'v1',
        kind: 'ResourceQuota',
        metadata: { name: 'some', namespace },
        spec: { hard: { pods: 9 } },
      });
      const { code, stdout } = await doctor(
        '--kube-namespace',
        namespace,
        '--image-registry',
        `${REGISTRY}/team/`,
      );
      expect(stdout).toMatch(/ok +cluster: quota +pods 0 of 9/);
      expect(stdout).toMatch(/ok +cluster: no network +enforced: a pod reaches the API server/);
      expect(stdout).toMatch(/ok +cluster: registry +built and pushed \S+\/team\/trialflow-task/);
      expect([code, await kubectl('get', 'pods', '-n', namespace, '-o=name')]).toEqual([0, '']);
    },
  );

  test.concurrent('doctor finds a NetworkPolicy that is accepted and ignored', async () => {
    const namespace = await newNamespace({ 'pod-security.kubernetes.io/enforce': 'baseline' });
    const spec = { podSelector: { matchLabels: { 'trialflow.network': 'none' } }, policyTypes: ['Egress'] };
    apply({
      apiVersion: 'networking.k8s.io/v1',
      kind: 'NetworkPolicy',
      metadata: { name: 'deny', namespace },
      spec,
    });
    expect(await doctor('--kube-namespace', namespace)).toMatchObject({
      code: 1,
      stdout: expect.stringMatching(/PROBLEM +cluster: no network .*still reaches the API server/),
    });
  });

  test.concurrent('a worker does not start without its rights, and names them', async () => {
    const namespace = await newNamespace();
    await kubectl(
      'create',
      'role',
      'some',
      '-n',
      namespace,
      '--verb=get,list,watch,create',
      '--resource=pods,pods/log',
    );
    await kubectl(
      'create',
      'rolebinding',
      'some',
      '-n',
      namespace,
      '--role=some',
      `--serviceaccount=${namespace}:default`,
    );
    const config = JSON.parse(await kubectl('config', 'view', '--flatten', '-o=json'));
    config.users[0].user = { token: (await kubectl('create', 'token', 'default', '-n', namespace)).trim() };
    config.contexts[0].context.namespace = namespace;
    const env = { KUBECONFIG: templateFile(config) };
    const { code, stderr } = await deployment.cli(['worker'], { env }).exited;
    expect(stderr).toContain(
      `lacks rights in the namespace "${namespace}": pods (delete); pods/exec (get, create).`,
    );
    expect(code).not.toBe(0);
  });
});
