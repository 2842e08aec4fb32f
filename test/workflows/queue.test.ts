import { afterAll, beforeAll, expect, test } from '@jest/globals';
import { existsSync } from 'node:fs';
import { join } from 'node:path';
import { Trials } from '../../client/trials';
import { openStore } from '../../store/open';
import { Deployment, NOTHING } from '../support/deployment';
import { startPolicy, SUBMIT, type Answer } from '../support/policy';
import { eventually } from '../support/processes';

const deployment = new Deployment({ sandbox: 'local', flags: ['--max-concurrent', '1'] });
const NOP = { agent: { name: 'nop' } };
let policy: Awaited<ReturnType<typeof startPolicy>>;
/** By model. Any other submits at once. */
const answers = new Map<string, Promise<Answer>>();

const playing = (model: string) => ({ policy: { ...policy.spec, model } });
const asked = () => policy.calls.map(({ body }) => body.model);

/** Holds the next call of this model, until the function that it returns answers it. */
function hold(model: string) {
  let give: (answer: Answer) => void;
  answers.set(model, new Promise((resolve) => (give = resolve)));
  return (answer: Answer) => (answers.delete(model), give(answer));
}

const queued = (id: string) =>
  eventually(`${id} to wait for a slot`, async () => {
    const found = await deployment.temporal.workflow
      .getHandle(id)
      .describe()
      .catch(() => undefined);
    return found?.raw.pendingActivities[0]?.activityType.name === 'acquireSlot';
  });

beforeAll(async () => {
  policy = await startPolicy(({ body }) => answers.get(body.model) ?? SUBMIT);
  await deployment.startGateway({ flags: ['--max-queued', '40'] });
});
afterAll(async () => {
  policy.close();
  await deployment.close();
});

test("a reader that comes second to record a terminated trial gives the first one's result", async () => {
  await deployment.submit('raced', NOP);
  await deployment.temporal.workflow.getHandle('raced').terminate();
  const store = await openStore(deployment.trialsDir);
  const update = store.update.bind(store);
  store.update = async (id, file, edit) => {
    await store.put(id, file, JSON.stringify({ ...JSON.parse(edit(null)), host: 'first' }));
    return update(id, file, edit);
  };
  const read = await new Trials(deployment.temporal, store, 'trialflow').get('raced');
  expect(read).toMatchObject({ status: 'aborted', host: 'first' });
  expect(await deployment.get('raced')).toEqual(read);
});

test('before any worker has seen a group, its members can be read, counted and cancelled', async () => {
  const group = await deployment.submitGroup('early', { ...NOP, n: 2, oversample: 2, labels: { step: '1' } });
  expect(group.members).toEqual([{ id: 'early.0' }, { id: 'early.1' }, { id: 'early.2' }, { id: 'early.3' }]);
  expect(await deployment.get('early.2')).toMatchObject({
    ...{ id: 'early.2', status: 'queued', task: 'hello', group: 'early', labels: { step: '1' }, host: null },
  });
  for (const id of ['early.4', 'early.02', 'nobody.0'])
    expect((await deployment.http('GET', `/v1/trials/${id}`)).status).toBe(404);
  await deployment.submitGroup('dropped', { ...NOP, n: 30 });
  await eventually('the count', async () =>
    (await deployment.http('GET', '/metrics')).body.includes('trialflow_open_trials{status="queued"} 34'),
  );
  expect((await deployment.http('PUT', '/v1/groups/more', { task: 'hello', ...NOP, n: 8 })).status).toBe(429);

  expect((await deployment.http('DELETE', '/v1/trials/early.0')).status).toBe(202);
  const command = deployment.cli(['cancel', 'early.3']);
  await eventually('its cancel', () => existsSync(join(deployment.trialsDir, 'early.3', 'cancelled')));
  await deployment.http('DELETE', '/v1/groups/dropped');
  const waited = deployment.result('early.1');
  await deployment.startWorker();

  expect(await waited).toMatchObject({ status: 'scored', group: 'early' });
  expect((await deployment.groupResult('early')).trial_ids.sort()).toEqual(['early.1', 'early.2']);
  expect((await command.exited).code).toBe(0);
  for (const id of ['early.0', 'early.3'])
    expect(await deployment.get(id)).toMatchObject({ status: 'aborted', host: null });
  expect(await deployment.groupResult('dropped')).toMatchObject({ status: 'aborted', rewards: [] });
  expect(await deployment.get('dropped.29')).toMatchObject({
    status: 'aborted',
    reward: null,
    group: 'dropped',
  });
});

test('groups that are submitted at once take slots a whole group at a time, after one of higher priority', async () => {
  const release = hold('blocker');
  await deployment.submit('blocker', playing('blocker'));
  await eventually('the slot to be taken', () => asked().includes('blocker'));
  const names = [...'abcdef'];
  await Promise.all(names.map((name) => deployment.submitGroup(name, { ...playing(name), n: 4 })));
  await deployment.submitGroup('urgent', { ...playing('urgent'), n: 2, priority: 'high' });
  for (const id of [...names.map((name) => `${name}.3`), 'urgent.0', 'urgent.1']) await queued(id);
  release(SUBMIT);
  await Promise.all(names.map((name) => deployment.groupResult(name)));

  const [, first, second, ...order] = asked();
  expect([first, second]).toEqual(['urgent', 'urgent']);
  const ends = names.map((name) => order.lastIndexOf(name) + 1).sort((a, b) => a - b);
  expect(ends.filter((end, at) => end > 4 * (at + 1) + 3)).toEqual([]);
  expect(order).toHaveLength(24);
});

test('a refill goes before the trials of its priority that queued earlier, and after a higher one', async () => {
  policy.calls.length = 0;
  const fail = hold('refilled');
  await deployment.submitGroup('refilled', { ...playing('refilled'), n: 1 });
  await eventually('its first member', () => asked().length === 1);
  const releases = ['first', 'second'].map(hold);
  for (const [id, priority] of [
    ['first', 'high'],
    ['plain', 'normal'],
    ['second', 'high'],
  ]) {
    await deployment.submit(id, { ...playing(id), priority });
    await queued(id);
  }
  fail({ status: 401 });
  await queued('refilled.1');
  for (const release of releases) release(SUBMIT);
  await deployment.result('plain');

  expect([...new Set(asked().slice(asked().indexOf('first')))]).toEqual([
    'first',
    'second',
    'refilled',
    'plain',
  ]);
  expect(await deployment.groupResult('refilled')).toMatchObject({ trial_ids: ['refilled.1'] });
  expect(await deployment.leftovers()).toEqual(NOTHING);
});
