import { afterAll, beforeAll, expect, test } from '@jest/globals';
import { execFileSync } from 'node:child_process';
import { once } from 'node:events';
import { readFileSync } from 'node:fs';
import { connect, createSecureServer, createServer } from 'node:http2';
import type { AddressInfo } from 'node:net';
import { join } from 'node:path';
import { Deployment } from '../support/deployment';
import { eventually } from '../support/processes';
import { tempDir } from '../support/tasks';

const API_KEY = 'temporal-test-key';
const env: Record<string, string> = {};
const deployment = new Deployment({ sandbox: 'local', env });
beforeAll(async () => {
  const holder = deployment.cli(['ui']);
  await eventually('Temporal', () => holder.output.stdout.includes('Temporal UI'));
});
afterAll(() => deployment.close());

function certificates() {
  const cwd = tempDir();
  const make = (name: string, ...more: string[]) =>
    execFileSync(
      'openssl',
      [
        'req',
        '-x509',
        '-newkey',
        'rsa:2048',
        '-nodes',
        '-days',
        '1',
        '-subj',
        `/CN=${name}`,
        '-keyout',
        `${name}.key`,
        '-out',
        `${name}.pem`,
        ...more,
      ],
      { cwd, stdio: 'pipe' },
    );
  make('ca');
  make(
    'localhost',
    '-CA',
    'ca.pem',
    '-CAkey',
    'ca.key',
    '-addext',
    'subjectAltName=DNS:localhost',
    '-addext',
    'basicConstraints=CA:FALSE',
  );
  return {
    caPath: join(cwd, 'ca.pem'),
    key: readFileSync(join(cwd, 'localhost.key')),
    cert: readFileSync(join(cwd, 'localhost.pem')),
  };
}

/** What a hosted Temporal has in front of it: routing by name, a check of the API key on every call, and mostly TLS. */
async function startFront(temporalAddress: string, { tls }: { tls: boolean }) {
  const pollsNamed = new Set<string>();
  const { caPath, key, cert } = certificates();
  const upstream = connect(`http://${temporalAddress}`).on('error', () => undefined);
  upstream.unref();
  const server = (tls ? createSecureServer({ key, cert }) : createServer()).on('stream', (call, headers) => {
    call.on('error', () => undefined);
    if (!/^localhost(:|$)/.test(headers[':authority']))
      return call.respond({ ':status': 404 }, { endStream: true });
    if (/Poll\w+TaskQueue$/.test(headers[':path'])) pollsNamed.add(headers[':authority']);
    if (headers.authorization !== `Bearer ${API_KEY}`)
      return call.respond(
        { 'content-type': 'application/grpc', 'grpc-status': '16', 'grpc-message': 'wrong API key' },
        { endStream: true },
      );
    const forwarded = upstream.request({ ...headers, ':scheme': 'http' }).on('error', () => call.close());
    let trailers;
    forwarded.on('trailers', (received) => (trailers = received));
    forwarded.on('response', (response) => {
      if (call.destroyed) return;
      const isBare = 'grpc-status' in response;
      call.respond(response, { endStream: isBare, waitForTrailers: !isBare });
      if (!isBare) forwarded.pipe(call).on('wantTrailers', () => call.sendTrailers(trailers ?? {}));
    });
    call.on('close', () => forwarded.close(8)).pipe(forwarded);
  });
  await once(server.listen(0, '127.0.0.1').unref(), 'listening');
  return { caPath, pollsNamed, port: (server.address() as AddressInfo).port };
}

test('gateway and worker reach an external Temporal over TLS with an API key, and a wrong key is refused at start-up', async () => {
  const { caPath, port, pollsNamed } = await startFront(deployment.temporalAddress, { tls: true });
  Object.assign(env, {
    TEMPORAL_ADDRESS: `localhost:${port}`,
    TEMPORAL_API_KEY: API_KEY,
    TEMPORAL_TLS_SERVER_CA_CERT_PATH: caPath,
  });

  await deployment.start();
  expect(await deployment.run('secure', { agent: { name: 'oracle' } })).toMatchObject({
    status: 'scored',
    reward: 1,
  });
  // Straight, the name would have the port too.
  expect([...pollsNamed]).toEqual(['localhost']);
  expect(deployment.worker.output.stderr + deployment.gateway.output.stderr).not.toContain(API_KEY);

  const refused = await deployment.cli(['worker'], { env: { TEMPORAL_API_KEY: 'wrong' } }).exited;
  expect([refused.code, refused.stderr]).toEqual([
    2,
    expect.stringMatching(/Cannot connect to Temporal.*wrong API key/),
  ]);
});

test('without TLS, a worker still reaches a Temporal whose front routes by name', async () => {
  const { port, pollsNamed } = await startFront(deployment.temporalAddress, { tls: false });
  await Promise.all([deployment.gateway?.stop('SIGKILL'), deployment.worker?.stop('SIGKILL')]);
  delete env.TEMPORAL_TLS_SERVER_CA_CERT_PATH;
  Object.assign(env, {
    TEMPORAL_ADDRESS: `localhost:${port}`,
    TEMPORAL_API_KEY: API_KEY,
    TEMPORAL_TLS: 'false',
  });

  await deployment.start();
  expect(await deployment.run('plain', { agent: { name: 'oracle' } })).toMatchObject({ reward: 1 });
  expect([...pollsNamed]).toEqual([`localhost:${port}`]);
});
