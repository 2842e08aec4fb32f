import { afterAll, beforeAll, expect, test } from '@jest/globals';
import type { FastifyInstance } from 'fastify';
import { subscribe } from 'node:diagnostics_channel';
import { pino } from 'pino';
import { Registry } from 'prom-client';
import { Trials } from '../../../client/trials';
import type { Gateway } from '../../../workers/gateway/gateway';
import { createServer } from '../../../workers/gateway/server';

const LATER_RESULT = { id: 't', status: 'scored', stop_reason: 'a_later_reason', a_later_key: [1] };

const routes: string[] = [];
subscribe('fastify.initialization', (message) =>
  (message as { fastify: FastifyInstance }).fastify.addHook('onRoute', ({ method, url }) => {
    if (method !== 'HEAD') routes.push(`${method} ${url.replace(/:(\w+)/g, '{$1}')}`);
  }),
);

const app = createServer({
  trials: Object.assign(new Trials(undefined, undefined, 'queue'), { wait: async () => LATER_RESULT }),
  access: { secrets: [], runIsOpen: true, onLoopback: true },
  registry: new Registry(),
  log: pino({ enabled: false }),
  closing: new AbortController().signal,
} as unknown as Gateway);
afterAll(() => app.close());

let base: string;
const get = async (path: string) => (await fetch(base + path)).json();

let document;
let operations;
beforeAll(async () => {
  base = await app.listen({ host: '127.0.0.1', port: 0 });
  document = await get('/v1/openapi.json');
  operations = Object.entries(document.paths).flatMap(([path, methods]) =>
    Object.entries(methods).map(([method, rest]) => ({ route: `${method.toUpperCase()} ${path}`, ...rest })),
  );
});

test('the document has every /v1 route and no other, at both addresses', async () => {
  expect(operations.map(({ route }) => route).sort()).toEqual(
    routes.filter((route) => / \/v1\/(?!openapi)/.test(route)).sort(),
  );
  for (const operation of operations)
    expect(operation).toMatchObject({ operationId: expect.any(String), responses: { 200: {}, default: {} } });
  expect(await get('/openapi.json')).toEqual(document);
});

test('the names that generated clients use stay', () => {
  const operationIds =
    'listTrials cancelLabelled submitTrial getTrial cancelTrial getTrajectory getPatch getTokens ' +
    'getRoutedExperts submitGroup getGroup cancelGroup listPauses pause resume';
  const components =
    'TrialRequest GroupRequest PauseRequest TrialResult PendingTrial GroupResult PendingGroup ' +
    'Trajectory Tokens Pauses Cancelled Error';
  expect(operations.map(({ operationId }) => operationId)).toEqual(
    expect.arrayContaining(operationIds.split(' ')),
  );
  expect(Object.keys(document.components.schemas)).toEqual(expect.arrayContaining(components.split(' ')));
});

test('a trial needs a body, and a pause does not', () => {
  expect(document.paths['/v1/trials/{id}'].put.requestBody.required).toBe(true);
  expect(document.paths['/v1/pause'].post.requestBody.required).toBe(false);
});

test('a result from a later version is sent whole, and the document allows its keys', async () => {
  expect(await get('/v1/trials/t')).toEqual(LATER_RESULT);
  expect(document.components.schemas.TrialResult.additionalProperties).not.toBe(false);
});

test.each([
  ['GET', '/v1/trials/t?wait=-1', undefined, /^Invalid query: wait: /],
  ['GET', '/v1/trials?colour=red', undefined, /^Invalid query: .*"colour"/],
  ['GET', '/v1/trials/-t/patch', undefined, /^Invalid id "-t": use up to 160/],
  ['PUT', '/v1/trials/t', undefined, /^Invalid request: .*received undefined/],
  ['PUT', '/v1/groups/g', { task: 'a', n: 0 }, /^Invalid request: n: /],
  ['POST', '/v1/pause', { label: {} }, /^Invalid request: .*"label"/],
] as const)('%s %s is refused by its schema', async (method, url, body, message) => {
  const response = await fetch(base + url, {
    method,
    body: JSON.stringify(body),
    headers: { 'content-type': 'application/json' },
  });
  expect([response.status, await response.json()]).toEqual([
    400,
    { error: { message: expect.stringMatching(message) } },
  ]);
});
