import { afterAll, beforeAll, expect, test } from '@jest/globals';
import { randomUUID } from 'node:crypto';
import { once } from 'node:events';
import { createServer } from 'node:http';
import type { AddressInfo } from 'node:net';
import { Deployment } from '../../support/deployment';
import { startPolicy } from '../../support/policy';

const asked = [];
const proxy = createServer((_request, response) => response.writeHead(403).end()).on(
  'connect',
  ({ url }, socket) => {
    asked.push(url);
    socket.end('HTTP/1.1 403 Forbidden\r\n\r\n');
  },
);
const deployment = new Deployment({ sandbox: 'local' });

beforeAll(async () => {
  await once(proxy.listen(0, '127.0.0.1'), 'listening');
  const url = `http://127.0.0.1:${(proxy.address() as AddressInfo).port}`;
  const env = {
    https_proxy: url,
    http_proxy: url,
    no_proxy: 'direct.invalid',
    HF_ENDPOINT: 'https://hub.invalid',
  };
  await Promise.all([deployment.startGateway(), deployment.startWorker({ env })]);
});
afterAll(() => deployment.close().finally(() => proxy.close()));

const run = (policy) => deployment.run(randomUUID(), { policy: { model: 'a/b', retry_sec: 0, ...policy } });

test('HTTPS goes through the proxy, but for the hosts in NO_PROXY, and plain HTTP never does', async () => {
  const plain = await startPolicy([]);
  const [local] = await Promise.all([
    run(plain.spec).finally(plain.close),
    run({ base_url: 'https://hosted.invalid/v1' }),
    run({ base_url: 'https://direct.invalid/v1' }),
    run({ base_url: 'https://direct.invalid/v1', api: 'sglang' }),
  ]);
  expect(local.status).toBe('scored');
  expect([...new Set(asked)].sort()).toEqual(['hosted.invalid:443', 'hub.invalid:443']);
});
