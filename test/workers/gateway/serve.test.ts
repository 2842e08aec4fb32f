import { afterAll, beforeAll, describe, expect, test } from '@jest/globals';
import { cpSync } from 'node:fs';
import { connect } from 'node:net';
import { join } from 'node:path';
import { Deployment } from '../../support/deployment';
import { stall, startPolicy } from '../../support/policy';
import { eventually } from '../../support/processes';

const deployment = new Deployment({ sandbox: 'local' });
beforeAll(() => deployment.startGateway());
afterAll(() => deployment.close());

async function http(method, path, json?) {
  const { status, body } = await deployment.http(method, `/v1/trials/${path}`, json);
  return { status, body };
}

const task = 'hello';
const request = { task, agent: { name: 'oracle' } };

/** Labels of this size, as Temporal counts it. */
const labelsOfBytes = (bytes) =>
  Object.fromEntries(
    [...'abcdefghijkl'].map((key, at) => [key, 'x'.repeat(at < 11 ? 170 : bytes - 1 - 12 * 5 - 11 * 170)]),
  );

describe('a gateway without a worker', () => {
  test('queues a trial at once, and answers a poll that runs out with its state', async () => {
    expect(await http('PUT', 't1', request)).toMatchObject({
      status: 201,
      body: { id: 't1', status: 'queued' },
    });
    expect(await http('GET', 't1?wait=0.3')).toMatchObject({
      status: 200,
      body: { status: 'queued', reward: null },
    });
  });

  test('takes the same request as the same trial, and another as a conflict', async () => {
    expect((await http('PUT', 't1', { verify: 'task', agent: request.agent, task })).status).toBe(200);
    expect((await http('PUT', 't1', { task, agent: { name: 'nop' } })).status).toBe(409);
  });

  test.each([
    ['an unknown key', { ...request, colour: 'red' }, 400, /colour/],
    ['an unknown nested key', { task, agent: { name: 'nop', max_turn: 3 } }, 400, /max_turn/],
    ['a bash agent with no policy', { task }, 400, /needs a "policy"/],
    ['labels of 2,049 bytes', { ...request, labels: labelsOfBytes(2049) }, 400, /2048 bytes/],
    ['an unknown task', { ...request, task: 'absent' }, 404, /No task "absent"/],
  ])('refuses %s, and starts nothing', async (_what, body, status, message) => {
    expect(await http('PUT', 'bad', body)).toEqual({
      status,
      body: { error: { message: expect.stringMatching(message) } },
    });
    expect((await http('GET', 'bad')).status).toBe(404);
  });

  test('refuses sampling settings that are nested without end', async () => {
    const policy = `{"base_url": "http://127.0.0.1:1", "model": "m", "sampling": {"a": ${'['.repeat(5000)}${']'.repeat(5000)}}}`;
    const response = await fetch(`${deployment.url}/v1/trials/deep`, {
      method: 'PUT',
      headers: { 'content-type': 'application/json' },
      body: `{"task": "hello", "policy": ${policy}}`,
    });
    expect([response.status, await response.text()]).toEqual([
      400,
      expect.stringContaining('nested at most'),
    ]);
  });

  test('lists and cancels by every label that it accepts', async () => {
    const values = [
      'a\\b',
      'a"b',
      "a'b",
      'a b',
      'a',
      'A',
      '',
      'a%',
      'a*',
      'é𝄞',
      'a\nb',
      'a=b',
      'a:b/c-d.e',
      'a\0b',
      ' OR ',
    ];
    const all = [...values.map((odd) => ({ odd })), labelsOfBytes(2048)];
    for (const [at, labels] of all.entries())
      expect((await http('PUT', `odd${at}`, { ...request, labels })).status).toBe(201);
    await Promise.all(
      all.map(async (labels, at) => {
        const query = new URLSearchParams(Object.entries(labels).map((pair) => ['label', pair.join('=')]));
        const ask = async (method) => (await deployment.http(method, `/v1/trials?${query}`)).body;
        const { trials } = await eventually('the trial', () =>
          ask('GET').then((body) => body.trials?.length !== 0 && body),
        );
        expect([labels, trials?.map(({ id }) => id)]).toEqual([labels, [`odd${at}`]]);
        expect((await ask('DELETE')).ids).toEqual([`odd${at}`]);
      }),
    );
  });

  test('stops although a request is half sent', async () => {
    const other = await deployment.addGateway();
    const socket = connect(Number(new URL(other.url).port), '127.0.0.1').on('error', () => undefined);
    socket.write(
      'PUT /v1/trials/half HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Type: application/json\r\nContent-Length: 9\r\n\r\n{',
    );
    await other.http('GET', '/health');
    expect(await other.gateway.stop()).toMatchObject({ code: 0 });
    socket.destroy();
  });
});

describe('with a worker in another process', () => {
  test('a long poll ends with the result, which a repeated request gets too', async () => {
    const polled = http('GET', 't1?wait=100');
    await deployment.startWorker();
    const { body: result } = await polled;
    expect(result).toMatchObject({
      id: 't1',
      task,
      status: 'scored',
      reward: 1,
      rewards: { reward: 1 },
      error: null,
    });
    expect(await http('PUT', 't1', request)).toEqual({ status: 200, body: result });
    expect(await http('DELETE', 't1')).toEqual({ status: 200, body: result });
    expect((await http('PUT', 't1', { task, agent: { name: 'nop' } })).status).toBe(409);
    expect((await http('GET', 't1/patch')).body).toContain('+hello');
  });

  test("a member whose id is an earlier trial's has failed, and its group refills", async () => {
    cpSync(join(deployment.trialsDir, 't1'), join(deployment.trialsDir, 'g.0'), { recursive: true });
    await deployment.http('PUT', '/v1/groups/g', { ...request, n: 1 });
    const { body } = await deployment.http('GET', '/v1/groups/g?wait=100');
    expect(body).toMatchObject({ trial_ids: ['g.1'], members: [{ status: 'failed' }, { status: 'scored' }] });
  });

  test('DELETE aborts a running trial, and hangs up on its policy', async () => {
    const policy = await startPolicy(stall);
    try {
      await http('PUT', 't2', { task, policy: policy.spec });
      const call = await eventually('a call to the policy', () => policy.calls[0]);
      await http('DELETE', 't2');
      expect((await http('GET', 't2?wait=100')).body).toMatchObject({ status: 'aborted', reward: null });
      await eventually('the hang-up', () => call.dropped);
    } finally {
      policy.close();
    }
  });
});
