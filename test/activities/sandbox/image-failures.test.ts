/** What engines and registries say that the ones in docker-clients.test.ts cannot be made to. */
import { expect, test } from '@jest/globals';
import { Readable } from 'node:stream';
import { follow } from '../../../activities/sandbox/docker/progress';
import { buildError, outlastingOutages, pullError } from '../../../activities/sandbox/registry';
import { TrialError } from '../../../core/errors';

const NEVER = new AbortController().signal;
const kindOf = (error) => (error instanceof TrialError ? error.kind : 'retry');

test.each([
  [{ errorDetail: { message: 'the cause' } }],
  [{ error: 'the cause' }],
  [{ errorDetail: { message: 'the cause' }, error: 'the old words' }],
])("an engine's %j fails the build", async (event) => {
  const lines = [{ stream: 'printed\n' }, event].map((each) => `${JSON.stringify(each)}\r\n`);
  expect(await follow(Promise.resolve(Readable.from(lines)), NEVER)).toEqual({
    verdict: 'the cause',
    log: 'printed\n',
  });
});

test.each([
  ['retry', 'toomanyrequests: You have reached your pull rate limit.'],
  ['retry', 'unexpected status from HEAD request to https://r.test/v2/a/manifests/1: 502 Bad Gateway'],
  ['retry', 'failed to fetch anonymous token: unexpected status: 503 Service Unavailable'],
  ['retry', 'Get "https://r.test/v2/": dial tcp: lookup r.test on 192.0.2.53:53: no such host'],
  ['retry', 'Get "https://r.test/v2/": net/http: TLS handshake timeout'],
  ['retry', 'failed to do request: Head "https://r.test/v2/a/manifests/1": EOF'],
  ['retry', 'Get "https://r.test/v2/": x509: certificate signed by unknown authority'],
  ['retry', 'failed to register layer: write /usr/lib/a: no space left on device'],
  ['retry', 'Cannot connect to the Docker daemon at unix:///a.sock. Is the docker daemon running?'],
  ['sandbox', 'denied: Your authorization token has expired. Reauthenticate and try again.'],
  [
    'sandbox',
    'error getting credentials - err: exec: "docker-credential-x": executable file not found in $PATH',
  ],
  ['task', "pull access denied for ubunto, repository does not exist or may require 'docker login'"],
  ['task', 'denied: requested access to the resource is denied\nunauthorized: authentication required'],
  ['task', 'no matching manifest for linux/amd64 in the manifest list entries'],
  ['task', 'manifest for org/timeout-unauthorized:503 not found: manifest unknown'],
  ['task', 'manifest for org/http:500 not found: manifest unknown'],
])('%s: %s', (kind, verdict) => {
  expect([pullError('a', { verdict }), buildError('Dockerfile', { verdict })].map(kindOf)).toEqual([
    kind,
    kind,
  ]);
});

test("a step that fills the host's disk is not the task's fault", () => {
  const verdict = 'process "/bin/sh -c make" did not complete successfully: exit code: 2';
  expect(kindOf(buildError('Dockerfile', { verdict, log: 'cp: No space left on device' }))).toBe('retry');
  expect(kindOf(buildError('Dockerfile', { verdict, log: 'make: no rule' }))).toBe('task');
});

test('an abort ends the wait for a registry', async () => {
  const controller = new AbortController();
  let tries = 0;
  const fetch = () => {
    tries++;
    controller.abort();
    return Promise.reject(pullError('a', { verdict: 'toomanyrequests: later' }));
  };
  await expect(outlastingOutages(fetch, controller.signal)).rejects.toMatchObject({ name: 'AbortError' });
  expect(tries).toBe(1);
});
