/** A cancel that reaches Temporal after a result was stored, and before the worker could say so, makes it redo a workflow task. */
import { afterAll, beforeAll, expect, test } from '@jest/globals';
import { existsSync } from 'node:fs';
import { join } from 'node:path';
import { Deployment } from '../support/deployment';
import { eventually } from '../support/processes';
import { proxyTemporal, type Proxy } from '../support/proxy';

const deployment = new Deployment({ sandbox: 'local' });
let temporal: Proxy;

beforeAll(async () => {
  await deployment.startGateway();
  temporal = await proxyTemporal(deployment.server.port);
  await deployment.startWorker({ env: { TEMPORAL_ADDRESS: temporal.address } });
});
afterAll(async () => {
  await deployment.close();
  temporal?.close();
});

/** Gives what a client read just before the cancel, and what the workflow returned in the end. */
async function cancelOnceStored(kind: 'trials' | 'groups', id: string, request: object) {
  const file = join(deployment.trialsDir, id, kind === 'trials' ? 'result.json' : 'group.json');
  // One for each connection that the worker may have.
  let isOver = false;
  const holds = [1, 2, 3, 4].map(() => temporal.hold(() => !isOver && existsSync(file)));
  const path = `/v1/${kind}/${id}`;
  await deployment.http('PUT', path, { task: 'hello', ...request });
  await eventually('the result to be stored', () => holds.some(({ reached }) => reached));
  const { body: first } = await deployment.http('GET', path);

  const workflow = deployment.temporal.workflow.getHandle(id);
  await workflow.cancel();
  isOver = true;
  for (const { release } of holds) release();
  const returned = await workflow.result();
  return { first, returned, last: (await deployment.http('GET', path)).body };
}

test("a late cancel leaves a group's result as its client has read it", async () => {
  const { first, returned, last } = await cancelOnceStored('groups', 'late', {
    n: 1,
    agent: { name: 'oracle' },
  });
  expect(first).toMatchObject({ status: 'scored', rewards: [1] });
  expect([returned, last]).toEqual([first, first]);
});

test('a trial that was cancelled before it came, and again as it ends, completes its workflow', async () => {
  await deployment.http('DELETE', '/v1/trials/early');
  const { first, returned, last } = await cancelOnceStored('trials', 'early', { agent: { name: 'oracle' } });
  expect(first).toMatchObject({ status: 'aborted', host: null });
  expect([returned, last]).toEqual([first, first]);
});
