import { afterAll, beforeAll, expect, test } from '@jest/globals';
import { Deployment } from '../../support/deployment';
import { stall, startPolicy, SUBMIT } from '../../support/policy';
import { eventually } from '../../support/processes';

const deployment = new Deployment({ sandbox: 'local', flags: ['--max-concurrent', '1'] });
const NOP = { agent: { name: 'nop' } };
const health = async () => {
  const { status, body } = await deployment.http('GET', '/health');
  return `${status} ${body.status}`;
};
const isWaitingForSlot = async (id: string) =>
  (await deployment.temporal.workflow.getHandle(id).describe()).raw.pendingActivities.some(
    ({ activityType }) => activityType.name === 'acquireSlot',
  );
let workerMetrics: () => Promise<string>;

beforeAll(() => deployment.startGateway({ flags: ['--max-queued', '10'] }));
afterAll(() => deployment.close());

test('with no worker the health check says so, and a full queue refuses new trials but not repeats', async () => {
  expect(await health()).toBe('503 no_worker');
  for (let index = 0; index < 10; index++)
    await deployment.submit(`q${index}`, { ...NOP, labels: { run: 'waiting' } });
  await eventually('the count', async () =>
    (await deployment.http('GET', '/metrics')).body.includes('trialflow_open_trials{status="queued"} 10'),
  );
  const refused = await deployment.http('PUT', '/v1/trials/one-more', { task: 'hello', ...NOP });
  expect([refused.status, refused.body.error.message]).toEqual([
    429,
    expect.stringContaining('--max-queued'),
  ]);
  expect((await deployment.submit('q0', { ...NOP, labels: { run: 'waiting' } })).status).toBe('queued');

  expect((await deployment.http('DELETE', '/v1/trials')).status).toBe(400);
  expect((await deployment.http('DELETE', '/v1/trials?label=run=waiting')).body.cancelled).toBe(10);
  const { url } = await (
    await deployment.startWorker({ flags: ['--metrics-port', '0'] })
  ).logged('metrics ready');
  workerMetrics = async () => (await fetch(`${url}/metrics`)).text();
  await eventually('health', async () => (await health()) === '200 ok');
  for (let index = 0; index < 10; index++)
    expect((await deployment.result(`q${index}`)).status).toBe('aborted');
});

test('trials are listed by label and status, a page at a time', async () => {
  const list = async (query: string) => (await deployment.http('GET', `/v1/trials?${query}`)).body;
  const [first, second] = [
    await list('label=run=waiting&limit=6'),
    await list('label=run=waiting&limit=6&offset=6'),
  ];
  expect([
    first.next_offset,
    second.next_offset,
    new Set([...first.trials, ...second.trials].map(({ id }) => id)).size,
  ]).toEqual([6, null, 10]);
  expect((await list('label=run=waiting&status=scored')).trials).toEqual([]);
  expect((await list("label=run=' OR 1=1 --\\")).trials).toEqual([]);
});

test('a resent request is one trial, another body is a conflict, and identical siblings are independent', async () => {
  const policy = await startPolicy([]);
  await eventually(
    'room in the queue',
    async () => (await deployment.http('PUT', '/v1/trials/room', { task: 'hello', ...NOP })).status < 300,
  );
  const put = (id: string, fields = {}) =>
    deployment.http('PUT', `/v1/trials/${id}`, { task: 'hello', policy: policy.spec, ...fields });
  expect((await Promise.all([put('resent'), put('resent')])).map(({ status }) => status).sort()).toEqual([
    200, 201,
  ]);
  expect((await put('resent', { verify: 'fresh' })).status).toBe(409);
  await deployment.result('resent');
  expect(policy.calls).toHaveLength(1);

  const siblings = Array.from({ length: 8 }, (_, index) => `sibling-${index}`);
  for (const id of siblings)
    await eventually('room in the queue', async () => (await put(id)).status === 201);
  await Promise.all(siblings.map((id) => deployment.result(id)));
  expect(policy.calls).toHaveLength(9);
  policy.close();
});

test('a result outlives its workflow, and its id stays taken', async () => {
  const result = await deployment.run('kept', NOP);
  await deployment.temporal.workflow.getHandle('kept').result();
  await deployment.temporal.workflowService.deleteWorkflowExecution({
    namespace: 'default',
    workflowExecution: { workflowId: 'kept' },
  });
  await eventually('Temporal to forget it', () =>
    deployment.temporal.workflow
      .getHandle('kept')
      .describe()
      .then(
        () => false,
        () => true,
      ),
  );
  expect(await deployment.get('kept')).toEqual(result);
  expect(await deployment.submit('kept', NOP)).toEqual(result);
});

test('high priority takes the next free slot, ahead of trials that queued earlier', async () => {
  const order = [];
  const policy = await startPolicy(
    ({ body }) => (order.push(body.model), body.model === 'blocker' ? stall() : SUBMIT),
  );
  const submit = (id: string, priority: string) =>
    deployment.submit(id, { policy: { ...policy.spec, model: id }, priority });
  await submit('blocker', 'normal');
  await eventually('the slot to be taken', () => order.length === 1);
  for (const [id, priority] of [
    ['spare', 'low'],
    ['training', 'normal'],
    ['evaluation', 'high'],
  ]) {
    await submit(id, priority);
    await eventually(`${id} to queue`, () => isWaitingForSlot(id));
  }
  await deployment.cancel('blocker');
  await deployment.result('spare');
  policy.close();
  expect(order).toEqual(['blocker', 'evaluation', 'training', 'spare']);
});

test('metrics count slots, outcomes, step times and reaped sandboxes, and logs name the trial', async () => {
  const policy = await startPolicy(stall);
  await deployment.submit('reaped', { policy: policy.spec });
  await eventually('the model call', () => policy.calls.length === 1);
  expect(await workerMetrics()).toContain('trialflow_slots_used 1');
  await deployment.temporal.workflow.getHandle('reaped').terminate();
  await deployment.result('reaped');
  policy.close();

  const metrics = await workerMetrics();
  expect(metrics).toContain('trialflow_reaped_sandboxes_total 1');
  expect(metrics).toContain('trialflow_trials_total{status="aborted",cause="aborted"} 12');
  expect(metrics).toMatch(/trialflow_trials_total\{status="scored",cause="submitted"\} \d/);
  expect(metrics).toMatch(/trialflow_step_seconds_count\{step="verify"\} \d/);
  const logs = deployment.worker.output.stderr
    .trim()
    .split('\n')
    .map((line) => JSON.parse(line));
  expect(logs).toContainEqual(
    expect.objectContaining({ trial: 'kept', status: 'scored', msg: 'trial finished' }),
  );
});

test('the OpenAPI document describes real requests and results, and its references resolve', async () => {
  const { body: document } = await deployment.http('GET', '/v1/openapi.json');
  const { schemas } = document.components;
  expect(schemas.TrialRequest).toMatchObject({ required: ['task'], additionalProperties: false });
  const occasional = [
    'steps',
    'verifier_broken',
    'evidence',
    'login_shell',
    'no_patch',
    'patch_omits',
    'program',
    'abort_reason',
    'fork_of',
    'checkpoints',
    'moves',
  ];
  expect(Object.keys(schemas.TrialResult.properties).filter((key) => !occasional.includes(key))).toEqual(
    Object.keys(await deployment.get('kept')),
  );
  const references = [...JSON.stringify(document).matchAll(/"\$ref":"([^"]*)"/g)].map(([, path]) =>
    path.replace('#/components/schemas/', ''),
  );
  expect(Object.keys(schemas).sort()).toEqual([...new Set(references)].sort());
});

test('the health check notices a worker that has died', async () => {
  await deployment.worker.stop('SIGKILL');
  await eventually('the health check to fail', async () => (await health()) !== '200 ok');
  expect(await health()).toBe('503 no_worker');
});
