import { afterAll, beforeAll, expect, test } from '@jest/globals';
import { connect } from '../../client';
import { advantagesOf } from '../../core/advantages';
import { Deployment, NOTHING } from '../support/deployment';
import { stall, startPolicy, SUBMIT, type Answer } from '../support/policy';
import { eventually } from '../support/processes';

const SOLVE = 'echo hello >hello.txt';
const deployment = new Deployment({
  sandbox: 'local',
  tasks: { unsupported: { 'task.toml': '[environment]\ngpus = 1\n' } },
});
const policies = [];

/** Members get consecutive seeds, so the policy knows which one is asking. */
async function submit(id: string, fields: object, firstTurn: (member: number) => Answer | Promise<Answer>) {
  const policy = await startPolicy(({ turn, body }) =>
    turn === 0 ? firstTurn(body.seed as number) : SUBMIT,
  );
  policies.push(policy);
  const request = { task: 'hello', policy: { ...policy.spec, sampling: { seed: 0 } }, ...fields };
  expect((await deployment.http('PUT', `/v1/groups/${id}`, request)).status).toBe(201);
  return { policy, request };
}

const result = (id: string) => deployment.groupResult(id);
const statuses = (group) => group.members.map((member) => member.status);

beforeAll(() => deployment.start());
afterAll(async () => {
  for (const policy of policies) policy.close();
  await deployment.close();
});

test('advantages use the sample deviation, and are exactly zero without variance', () => {
  expect(advantagesOf([1, 0, 0, 0]).map((advantage) => +advantage.toFixed(4))).toEqual([
    1.5, -0.5, -0.5, -0.5,
  ]);
  expect([advantagesOf([0.1, 0.1, 0.1]), advantagesOf([1]), advantagesOf([])]).toEqual([[0, 0, 0], [0], []]);
});

test('a group gives rewards and advantages, and submitting it again starts nothing', async () => {
  const { policy, request } = await submit('plain', { n: 4 }, (member) => (member === 2 ? SOLVE : 'true'));
  const group = await result('plain');
  expect(group).toMatchObject({
    status: 'scored',
    rewards: [0, 0, 1, 0],
    has_variance: true,
    trial_ids: ['plain.0', 'plain.1', 'plain.2', 'plain.3'],
  });
  expect(group.advantages).toEqual(advantagesOf([0, 0, 1, 0]));
  expect(await deployment.get('plain.2')).toMatchObject({ reward: 1, group: 'plain' });

  expect(await deployment.http('PUT', '/v1/groups/plain', request)).toMatchObject({
    status: 200,
    body: group,
  });
  expect((await deployment.http('PUT', '/v1/groups/plain', { ...request, n: 5 })).status).toBe(409);
  expect(policy.calls).toHaveLength(8);
});

test('a lost member is refilled, or the group shrinks, and it never moves the baseline', async () => {
  const oneLost = (member: number) => (member === 3 ? { status: 401 } : SOLVE);
  await submit('refilled', { n: 8 }, oneLost);
  await submit('shrunk', { n: 8, on_failure: 'shrink' }, oneLost);

  const refilled = await result('refilled');
  expect(refilled).toMatchObject({
    rewards: Array(8).fill(1),
    advantages: Array(8).fill(0),
    has_variance: false,
  });
  expect(refilled.members).toHaveLength(9);
  expect(refilled.members[3]).toMatchObject({
    status: 'failed',
    reward: null,
    advantage: null,
    error: { kind: 'policy_server' },
  });
  const shrunk = await result('shrunk');
  expect(shrunk).toMatchObject({
    status: 'scored',
    rewards: Array(7).fill(1),
    advantages: Array(7).fill(0),
    has_variance: false,
  });
  expect(shrunk.members).toHaveLength(8);
});

test('refills stop at their limit, and a task that cannot run gets none', async () => {
  await submit('hopeless', { n: 2, max_refills: 3 }, () => ({ status: 401 }));
  await submit('unsupported', { n: 2, task: 'unsupported' }, () => SOLVE);
  const [hopeless, unsupported] = await Promise.all([result('hopeless'), result('unsupported')]);
  expect([hopeless.status, hopeless.rewards, statuses(hopeless)]).toEqual([
    'failed',
    [],
    Array(5).fill('failed'),
  ]);
  expect(unsupported.members.map((member) => member.error.kind)).toEqual(['task', 'task']);
});

test('oversampling cancels the stragglers once n are scored', async () => {
  await submit('oversampled', { n: 2, oversample: 2 }, (member) => (member % 2 === 0 ? stall() : SOLVE));
  const group = await result('oversampled');
  expect(group.trial_ids).toEqual(['oversampled.1', 'oversampled.3']);
  expect(statuses(group)).toEqual(['aborted', 'scored', 'aborted', 'scored']);
  expect(await deployment.leftovers()).toEqual(NOTHING);
});

test.each([
  ['cancelling', (id) => deployment.http('DELETE', `/v1/groups/${id}`)],
  ['cancelling-by-label', (id) => deployment.http('DELETE', `/v1/trials?label=run=${id}`)],
  ['terminating', (id) => deployment.temporal.workflow.getHandle(id).terminate()],
])('%s a group cleans up its running and its queued members', async (id, stop) => {
  const { policy } = await submit(id, { n: 10, labels: { run: id } }, stall);
  await eventually('the host to fill', () => policy.calls.length === 8);
  expect((await deployment.http('DELETE', `/v1/trials/${id}`)).status).toBe(404);
  await stop(id);
  const group = await result(id);
  expect([group.status, group.rewards, statuses(group)]).toEqual(['aborted', [], Array(10).fill('aborted')]);
  expect(await deployment.leftovers()).toEqual(NOTHING);
});

test('a cancel that overtakes its group starts no member', async () => {
  await deployment.http('DELETE', '/v1/groups/early');
  await submit('early', { n: 2 }, () => SOLVE);
  expect(await result('early')).toMatchObject({ status: 'aborted', members: [] });
});

test('a group above the limit is refused', async () => {
  const { status, body } = await deployment.http('PUT', '/v1/groups/huge', {
    task: 'hello',
    agent: { name: 'nop' },
    n: 257,
  });
  expect([status, body.error.message]).toEqual([400, expect.stringMatching(/n: .*256/)]);
});

test('the TypeScript client runs a group directly on Temporal, and forks a member', async () => {
  const client = await connect({ dataDir: deployment.dataDir, trialsDir: deployment.trialsDir });
  try {
    const group = await client.runGroup({ task: 'hello', agent: { name: 'oracle' }, n: 2, checkpoints: {} });
    expect(group).toMatchObject({ status: 'scored', rewards: [1, 1] });
    const fork_of = { trial: group.trial_ids[0], turn: 0 };
    expect((await client.checkpoints(fork_of.trial)).exact).toEqual([0]);
    expect(await client.runGroup({ fork_of, n: 1 })).toMatchObject({ task: 'hello', value: 1, fork_of });
  } finally {
    await client.close();
  }
});
