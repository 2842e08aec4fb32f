import { afterAll, beforeAll, describe, expect, test } from '@jest/globals';
import { once } from 'node:events';
import { request as httpRequest } from 'node:http';
import { text } from 'node:stream/consumers';
import { request } from 'undici';
import { keyFor } from '../../../activities/policy/http';
import { accessFor } from '../../../workers/access';
import { Deployment } from '../../support/deployment';
import { startPolicy } from '../../support/policy';

const deployment = new Deployment({ sandbox: 'local' });
const NOP = { task: 'hello', agent: { name: 'nop' } };
const basic = (password: string) => `Basic ${Buffer.from(`miles:${password}`).toString('base64')}`;

async function statusOf(url: string, method: string, headers: Record<string, string> = {}, body?: string) {
  const response = await request(url, { method, headers, body });
  await response.body.dump();
  return response.statusCode;
}

const gatewayWith = async (env: Record<string, string>) =>
  (await deployment.cli(['serve', '--no-worker', '--port', '0'], { env }).logged('gateway ready'))
    .url as string;

beforeAll(() => deployment.startGateway());
afterAll(() => deployment.close());

describe('credentials', () => {
  test('an address beyond loopback is refused without a token or the flag', async () => {
    const { code, stderr } = await deployment.cli(['serve', '--host', '0.0.0.0']).exited;
    expect([code, stderr]).toEqual([2, expect.stringMatching(/TRIALFLOW_TOKEN.*--allow-unauthenticated/)]);
    expect(accessFor('0.0.0.0', { allowUnauthenticated: true })).toMatchObject({ secrets: [] });
    expect(accessFor('0.0.0.0', { adminSecret: 's', allowUnauthenticated: false })).toMatchObject({
      secrets: ['s'],
      runIsOpen: false,
    });
  });

  test('the token is a bearer token or a Basic password, and guards every route but /health', async () => {
    const url = await gatewayWith({ TRIALFLOW_TOKEN: 'to:ken', HARBOR_ADMIN_SECRET: 'admin' });
    for (const authorization of ['Bearer to:ken', basic('to:ken'), 'Bearer admin'])
      expect(await statusOf(`${url}/v1/trials`, 'GET', { authorization })).toBe(200);
    for (const authorization of ['Bearer wrong', 'Bearer ', basic(''), 'to:ken'])
      expect(await statusOf(`${url}/v1/trials`, 'GET', { authorization })).toBe(401);
    for (const route of [
      'POST /run',
      'POST /flush',
      'POST /flush_all',
      'GET /clients',
      'GET /metrics',
      'PUT /v1/groups/g',
      'DELETE /v1/trials/t',
    ]) {
      const [method, path] = route.split(' ');
      expect([route, await statusOf(url + path, method)]).toEqual([route, 401]);
    }
    expect(await statusOf(`${url}/health`, 'GET')).not.toBe(401);
  });

  test("Harbor's admin secret alone leaves /run open, as on Harbor's server", async () => {
    const url = await gatewayWith({ HARBOR_ADMIN_SECRET: 'admin' });
    expect(await statusOf(`${url}/run`, 'POST')).toBe(422);
    expect(await statusOf(`${url}/clients`, 'GET')).toBe(401);
    expect(await statusOf(`${url}/clients`, 'GET', { authorization: 'Bearer admin' })).toBe(200);
  });

  test('a web page cannot use a loopback server', async () => {
    const put = (headers) =>
      statusOf(
        `${deployment.url}/v1/trials/page`,
        'PUT',
        { 'content-type': 'application/json', ...headers },
        JSON.stringify(NOP),
      );
    expect(await put({ origin: 'https://example.com' })).toBe(403);
    expect(await put({ 'sec-fetch-site': 'cross-site' })).toBe(403);
    expect(await put({ host: 'rebound.example.com' })).toBe(403);
    expect(await put({ 'content-type': 'text/plain' })).toBe(415);
    expect((await deployment.http('GET', '/v1/trials/page')).status).toBe(404);
  });
});

describe('a request', () => {
  test.each([
    { task: '../outside' },
    { task: '/etc' },
    { task: 'hello/../..' },
    { sandbox: 'local' },
    { task_dir: '/tmp' },
    { policy: { base_url: 'http://u:key@127.0.0.1/v1', model: 'm' } },
  ])('with %j is refused', async (fields) =>
    expect((await deployment.http('PUT', '/v1/trials/bad', { ...NOP, ...fields })).status).toBe(400),
  );

  test('cannot name a file through its id', async () => {
    expect((await deployment.http('GET', '/v1/trials/..%2Fhost.json')).status).toBe(400);
  });

  test('above the size limit is refused before it is read', async () => {
    const headers = { 'content-type': 'application/json', 'content-length': 33 * 2 ** 20 };
    const unsent = httpRequest(`${deployment.url}/run`, { method: 'POST', headers });
    unsent.on('error', () => undefined).flushHeaders();
    const [response] = await once(unsent, 'response');
    expect([response.statusCode, await text(response)]).toEqual([413, expect.stringContaining('32 MiB')]);
    unsent.destroy();
  });

  test("gets the server's key only at the endpoint that the operator tied it to", async () => {
    const [ours, theirs] = await Promise.all([startPolicy([]), startPolicy([])]);
    await deployment.startWorker({
      flags: ['--policy-key', `${ours.url}=THE_KEY`],
      env: { THE_KEY: 'sk-ours', OPENAI_API_KEY: 'sk-general' },
    });
    await Promise.all([
      deployment.run('ours', { policy: ours.spec }),
      deployment.run('theirs', { policy: theirs.spec }),
    ]);
    ours.close();
    theirs.close();
    expect([ours.calls[0].headers.authorization, theirs.calls[0].headers.authorization]).toEqual([
      'Bearer sk-ours',
      undefined,
    ]);
  });

  test('cannot reach a key with a look-alike URL', () => {
    const keys = { 'https://api.example.com/v1': 'PATH' };
    expect(keyFor('https://API.example.com:443/v1/', keys)).toBe(process.env.PATH);
    for (const url of [
      'https://api.example.com.example.org/v1',
      'https://api.example.com/v10',
      'https://api.example.com/v1/../x',
      'https://api.example.com/v1/..%2Fx',
      'http://api.example.com/v1',
    ])
      expect(keyFor(url, keys)).toBeUndefined();
  });
});
