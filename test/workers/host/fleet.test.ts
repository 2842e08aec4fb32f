import { afterAll, beforeAll, expect, test } from '@jest/globals';
import { listDir } from '../../../system/files';
import { Deployment, NOTHING } from '../../support/deployment';
import { openSandbox } from '../../support/external';
import { stall, startPolicy, SUBMIT } from '../../support/policy';
import { eventually, type Cli } from '../../support/processes';
import { describeS3, startS3 } from '../../support/s3';

const STORE = 's3://trials/fleet';

describeS3('three hosts with one slot each, a namespace of their own and an S3 store', () => {
  let s3: Awaited<ReturnType<typeof startS3>>;
  let deployment: Deployment;
  let hosts;
  let workers: Cli[];

  /** Holds every first turn until `release` is called. */
  async function gatedPolicy() {
    const gate = { release: undefined };
    const opened = new Promise((resolve) => (gate.release = resolve));
    const policy = await startPolicy(
      async ({ turn }) => (await opened, turn === 0 ? 'echo hello >hello.txt' : SUBMIT),
    );
    return { ...policy, ...gate };
  }

  beforeAll(async () => {
    s3 = await startS3('trials');
    const env: Record<string, string> = { ...s3.env };
    deployment = new Deployment({
      sandbox: 'local',
      env,
      flags: ['--trials-dir', STORE, '--max-concurrent', '1', '--host-grace', '6'],
    });
    // This command only keeps the server up. To the fleet it is an external one.
    const server = deployment.cli(['ui']);
    await eventually('Temporal', () => server.output.stdout.includes('Temporal UI'));
    await deployment.temporal.workflowService.registerNamespace({
      namespace: 'fleet',
      workflowExecutionRetentionPeriod: { seconds: 86_400 },
    } as never);
    Object.assign(env, { TEMPORAL_ADDRESS: deployment.temporalAddress, TEMPORAL_NAMESPACE: 'fleet' });
    await deployment.startGateway();
    hosts = [deployment.addHost(), deployment.addHost(), deployment.addHost()];
    workers = await Promise.all(hosts.map((host) => deployment.startWorker({ host })));
  });
  afterAll(async () => {
    await deployment?.close();
    s3?.close();
  });

  test('a full host takes no trial, and results and patches are read from S3', async () => {
    const policy = await gatedPolicy();
    const ids = ['a', 'b', 'c', 'd'];
    for (const id of ids) await deployment.submit(id, { policy: policy.spec });
    await eventually('three to run', () => policy.calls.length === 3);
    const trials = await Promise.all(ids.map((id) => deployment.get(id)));
    expect(trials.map(({ host }) => host).sort()).toEqual(
      [...hosts.map(({ hostId }) => hostId), null].sort(),
    );

    policy.release();
    for (const id of ids) expect((await deployment.result(id)).reward).toBe(1);
    policy.close();
    expect((await deployment.http('GET', '/v1/trials/a/patch')).body).toContain('+hello');
    expect((await deployment.http('GET', '/v1/trials?status=scored')).body.trials).toHaveLength(4);
    expect(listDir(deployment.trialsDir)).toEqual([]);
  });

  test('an external agent is reached on its host, and a long instruction comes through S3', async () => {
    const instruction = 'Say hello. '.repeat(20_000);
    const box = await openSandbox(deployment, { instruction });
    expect((await box.call('GET', '/sandbox?wait=60')).body.instruction).toBe(instruction);
    await box.run('echo hello >hello.txt');
    expect((await box.submit()).reward).toBe(1);
    expect(listDir(deployment.trialsDir)).toEqual([]);
  });

  test('a drained host finishes its trial and takes no other', async () => {
    const policy = await gatedPolicy();
    for (const id of ['e', 'f', 'g']) await deployment.submit(id, { policy: policy.spec });
    await eventually('three to run', () => policy.calls.length === 3);
    const drain = deployment.cli(['drain'], { host: hosts[0] });
    await eventually('the drain to begin', () => drain.output.stdout.includes('It holds 1'));
    const later = ['h', 'i', 'j', 'k'];
    for (const id of later) await deployment.submit(id, { policy: policy.spec });
    policy.release();

    expect((await drain.exited).code).toBe(0);
    for (const id of ['e', 'f', 'g']) expect((await deployment.result(id)).reward).toBe(1);
    for (const id of later)
      expect(await deployment.result(id)).toMatchObject({
        reward: 1,
        host: expect.not.stringMatching(hosts[0].hostId),
      });
    policy.close();
    await deployment.cli(['drain', '--undo'], { host: hosts[0] }).exited;
  });

  test('a trial with checkpoints moves off a drained host, and is forked, through S3', async () => {
    const script = ['echo hello >word', 'cp word hello.txt', SUBMIT];
    const policy = await startPolicy(({ turn }) => (policy.calls.length === 2 ? stall() : script[turn]));
    await deployment.submit('moved', { policy: policy.spec, checkpoints: {} });
    await eventually('its second call', () => policy.calls.length === 2);
    const { host: from_host } = await deployment.get('moved');
    const host = hosts.find(({ hostId }) => hostId === from_host);
    await deployment.cli(['drain', '--move'], { host }).exited;
    expect(await deployment.result('moved')).toMatchObject({ reward: 1, moves: [{ from_host, turn: 1 }] });
    await deployment.cli(['drain', '--undo'], { host }).exited;
    expect((await deployment.run('fork', { fork_of: { trial: 'moved', turn: 2 } })).reward).toBe(1);
    policy.close();
    const removal = await deployment.cli(['rm', 'moved', 'fork', '--yes'], { flags: ['--trials-dir', STORE] })
      .exited;
    expect(removal.stdout).toContain('of checkpoints that no fork uses');
  });

  test('when a host is lost its trial is host_lost and the group refills elsewhere; on its return it cleans up', async () => {
    const policy = await gatedPolicy();
    await deployment.http('PUT', '/v1/groups/group', { task: 'hello', policy: policy.spec, n: 3 });
    await eventually('three to run', () => policy.calls.length === 3);
    await workers[1].stop('SIGKILL');
    policy.release();

    const group = await eventually('the group', async () => {
      const { body } = await deployment.http('GET', '/v1/groups/group?wait=10');
      return body.status !== 'running' && body;
    });
    policy.close();
    expect(group).toMatchObject({ status: 'scored', rewards: [1, 1, 1] });
    const lost = group.members.filter(({ status }) => status === 'failed');
    expect(lost).toMatchObject([{ reward: null, error: { kind: 'host_lost' } }]);

    await deployment.startWorker({ host: hosts[1] });
    await eventually('its reaper', async () => (await deployment.leftovers()).slots.length === 0);
    expect(await deployment.leftovers()).toEqual(NOTHING);
    expect(await deployment.get(lost[0].id)).toMatchObject({ status: 'failed', host: hosts[1].hostId });
  });

  test('a bucket that cannot be used is refused at start-up', async () => {
    const { code, stderr } = await deployment.cli(['worker'], { flags: ['--trials-dir', 's3://absent'] })
      .exited;
    expect([code, stderr]).toEqual([2, expect.stringContaining('Cannot use the store s3://absent')]);
  });
});
