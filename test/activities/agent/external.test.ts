/** An external agent in Docker, through the failures of what serves it. */
import { afterAll, beforeAll, expect, test } from '@jest/globals';
import { readFileSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { entriesOf } from '../../../core/trajectory';
import { NOTHING } from '../../support/deployment';
import { openSandbox, ownerOf } from '../../support/external';
import { needsSandbox } from '../../support/skip';
import { FIX, prebuilt, Stage } from '../../support/stage';

const PARK =
  'echo x >>/tmp/ran; touch /tmp/parked; until [[ -e /tmp/go ]]; do sleep 0.1; done; wc -l </tmp/ran';
const LONG = { timeout_sec: 100 };

needsSandbox('docker').describe('an external agent', () => {
  const stage = new Stage({ tasks: { hello: prebuilt() } });
  beforeAll(() => stage.start());
  afterAll(() => stage.close());

  async function parked(request?) {
    const box = await openSandbox(stage, request);
    const answer = box.put(0, PARK, LONG).catch(() => undefined);
    await stage.parkedInside(box.id);
    return { box, answer };
  }

  test("runs each command once through a worker's crash and a gateway's, and samples once", async () => {
    const [waiting, retrying, leaving] = await Promise.all([
      parked({ credit: { utility: 'reward' } }),
      parked(),
      parked(),
    ]);
    const sampling = await openSandbox(stage, { policy: stage.policy.spec });
    const ask = () =>
      sampling.call(
        'POST',
        '/model/v1/chat/completions',
        { messages: [{ role: 'user', content: 'Go.' }] },
        { 'idempotency-key': 'k' },
      );
    const { choices } = (await ask()).body;

    await stage.worker.stop('SIGKILL');
    await stage.inside(waiting.box.id, 'touch /tmp/go');
    await stage.startWorker();
    expect((await waiting.answer).body).toMatchObject({ output: '1\n', returncode: 0 });
    await waiting.box.put(1, FIX);
    expect(await waiting.box.submit()).toMatchObject({
      reward: 1,
      credit: { blocks: [{ start_step: 1, delta: 1 }] },
    });

    await stage.gateway.stop('SIGKILL');
    await stage.worker.stop('SIGKILL');
    await Promise.all([stage.startGateway(), stage.startWorker()]);
    expect((await retrying.box.put(0, 'echo other')).status).toBe(409);
    await retrying.box.put(1, 'touch /tmp/go');
    expect((await retrying.box.put(0, PARK, LONG)).body.output).toBe('1\n');
    expect((await ask()).body.choices).toEqual(choices);
    expect(stage.calls('scripted')).toHaveLength(1);

    // Nobody asks for this one's command again.
    await Promise.all([leaving.box, retrying.box, sampling].map((box) => box.submit()));
    const { entries } = await stage.trajectory(leaving.box.id);
    expect(entriesOf(entries, 'command').map(({ data }) => [data.command, data.returncode])).toEqual([
      [PARK, 137],
    ]);
    expect(await stage.leftovers()).toEqual(NOTHING);
  });

  test('follows its trial from a frozen worker to another', async () => {
    const { box, answer } = await parked();
    const frozen = stage.worker;
    frozen.child.kill('SIGSTOP');
    await stage.startWorker();
    await stage.inside(box.id, 'touch /tmp/go');
    expect((await answer).body.output).toBe('1\n');
    await frozen.stop();
    expect((await box.submit()).usage.commands).toBe(1);
  });

  test('acts as the user that it names', async () => {
    const box = await openSandbox(stage);
    await box.run('echo secret >/tmp/own; chmod 600 /tmp/own');
    expect((await box.run('id -un', { user: 'nobody' })).output).toBe('nobody\n');
    expect((await box.read('/tmp/own', { user: 'nobody' })).code).toBe('permission_denied');
    expect((await box.write('/etc/new', 'x', { user: 'nobody' })).code).toBe('permission_denied');
    await box.write('/tmp/theirs', 'x', { user: '65534' });
    expect((await box.run('stat -c %U /tmp/theirs')).output).toBe('nobody\n');
    expect((await box.run('true', { user: 'absent' })).error.message).toContain(
      'cannot run as the user "absent"',
    );
    expect(await box.submit()).toMatchObject({ status: 'scored', stop_reason: 'submitted' });
  });

  test('is scored for a sandbox that it broke, and not for one that was removed', async () => {
    const [breaker, victim] = await Promise.all([openSandbox(stage), parked()]);
    await breaker.run('rm -rf /.trialflow /usr/bin');
    expect(await breaker.submit()).toMatchObject({ reward: 0, stop_reason: 'sandbox_broken' });
    await stage.removeContainer(victim.box.id);
    expect((await victim.answer).body.error.code).toBe('ended');
    expect(await victim.box.submit()).toMatchObject({ reward: null, error: { kind: 'sandbox' } });
  });

  test("is reached on another host only with its key and the worker's token", async () => {
    const host = stage.addHost();
    const flags = ['--loop-host', '0.0.0.0'];
    expect((await stage.cli(['worker'], { host, flags }).exited).stderr).toContain('Set TRIALFLOW_TOKEN');
    await stage.worker.stop();
    const env = { TRIALFLOW_TOKEN: 'right' };
    await stage.startWorker({ host, env, flags: ['--loop-host', '127.0.0.2'] });
    const { id, put } = await openSandbox(stage);
    expect(await put(0, FIX)).toMatchObject({
      status: 424,
      body: { error: { message: expect.stringContaining('same TRIALFLOW_TOKEN') } },
    });

    const file = join(stage.trialsDir, id, 'door.json');
    const door = JSON.parse(readFileSync(file, 'utf8'));
    const knock = async (headers) => (await fetch(`${door.open.url}/briefing`, { headers })).status;
    const [key, token] = [{ 'x-trialflow-key': door.open.key }, { authorization: 'Bearer right' }];
    expect(await Promise.all([key, token, { ...key, ...token }].map(knock))).toEqual([401, 410, 200]);

    const box = ownerOf(await stage.addGateway({ env }), id, { 'x-api-key': 'right' });
    writeFileSync(file, JSON.stringify({ ...door, open: { ...door.open, machine: 'elsewhere' } }));
    expect((await box.put(0, FIX)).body.error.message).toContain('--loop-host');
    writeFileSync(file, JSON.stringify(door));
    await box.run(FIX);
    expect(await box.submit()).toMatchObject({ reward: 1, host: host.hostId });
  });
});
