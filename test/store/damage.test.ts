/** A record that is damaged, or that a later release wrote, harms only itself. */
import { afterAll, beforeAll, expect, test } from '@jest/globals';
import { appendFileSync, readdirSync, readFileSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { Deployment, NOTHING } from '../support/deployment';
import { startPolicy, SUBMIT } from '../support/policy';
import { eventually } from '../support/processes';
import { tempDir, writeFiles } from '../support/tasks';

const deployment = new Deployment({ sandbox: 'local' });
beforeAll(() => deployment.start());
afterAll(() => deployment.close());

const ORACLE = { agent: { name: 'oracle' } };
const stored = (id, file = 'result.json') => join(deployment.trialsDir, id, file);

test('among results that are empty, cut short or from a later release, the others are listed, reported and exported', async () => {
  const [whole] = await Promise.all(['whole', 'emptied'].map((id) => deployment.run(id, ORACLE)));
  await deployment.temporal.workflow.getHandle('emptied').result();
  writeFileSync(stored('emptied'), '');
  writeFileSync(stored('whole', 'trajectory.json'), '{"version": 1, "entr');
  const later = { ...whole, id: 'later', stop_reason: 'bored', mood: 'fine' };
  writeFiles(deployment.trialsDir, {
    'cut/result.json': '{"version": 1, "id": "cu',
    'later/result.json': JSON.stringify(later),
    'later/trajectory.json': JSON.stringify({
      version: 1,
      retries: [],
      entries: [{ type: 'dream', turn: 0 }],
    }),
    'much-later/result.json': JSON.stringify({ version: 2 }),
  });

  const { body } = await deployment.http('GET', '/v1/trials');
  expect(body.trials.map(({ id }) => id).sort()).toEqual(['later', 'whole']);
  expect(await deployment.get('later')).toEqual(later);
  // Temporal still has the one, and nothing has the other.
  expect(await deployment.get('emptied')).toMatchObject({ status: 'scored', reward: 1 });
  expect((await deployment.http('PUT', '/v1/trials/emptied', { task: 'hello', ...ORACLE })).status).toBe(200);
  expect(await deployment.http('GET', '/v1/trials/cut')).toMatchObject({
    status: 500,
    body: { error: { message: expect.stringContaining(stored('cut')) } },
  });

  for (const [args, printed] of [
    [['ls'], /^later .* bored /m],
    [['report', '--all', '-o', join(tempDir(), 'all.html')], /2 trials/],
    [['export', '--all', '-o', join(tempDir(), 'job')], /2 trials/],
  ] as const) {
    const { code, stdout, stderr } = await deployment.cli([...args]).exited;
    expect({ code, stdout }).toEqual({ code: 0, stdout: expect.stringMatching(printed) });
    for (const id of ['emptied', 'cut', 'much-later']) expect(stderr).toContain(stored(id));
    expect(stderr).not.toContain(stored('later', ''));
  }
});

test('a damaged file in a lease costs at most that trial, and the worker goes on and cleans up', async () => {
  const damage = {
    lease: (dir) => writeFileSync(join(dir, 'lease.json'), '{"version":1,"tri'),
    journal: (dir) => appendFileSync(join(dir, 'journal.1'), '\0\0\0\n'),
    outcome: (dir) => writeFileSync(join(dir, 'outcome-agent'), ''),
    retries: (dir) => writeFileSync(join(dir, 'retries.jsonl'), '{"step":\n'),
    intact: (dir) => expect(JSON.parse(readFileSync(join(dir, 'outcome-create'), 'utf8')).version).toBe(1),
  };
  let isHolding = true;
  const policy = await startPolicy(async ({ turn }) => {
    if (turn === 1) await eventually('the restart', () => !isHolding);
    return turn === 0 ? 'echo hello >hello.txt' : SUBMIT;
  });
  try {
    for (const id of Object.keys(damage)) await deployment.submit(id, { policy: policy.spec });
    await eventually('every second turn', () => policy.calls.length === 10);
    await deployment.worker.stop('SIGKILL');
    const slots = join(deployment.dataDir, 'slots');
    for (const name of readdirSync(slots)) damage[name.split('@')[0]](join(slots, name));
    writeFiles(deployment.dataDir, {
      'slots/orphan@1/lease.json': '',
      'pools/torn@1': '{',
      'temporal/holders/torn': '',
    });
    isHolding = false;
    await deployment.startWorker();

    for (const id of ['outcome', 'retries', 'intact'])
      expect(await deployment.result(id)).toMatchObject({ id, status: 'scored', reward: 1 });
    for (const id of ['lease', 'journal'])
      expect(await deployment.result(id)).toMatchObject({
        status: 'failed',
        error: { kind: 'host_lost', message: expect.stringMatching(new RegExp(`damaged.*${id}@1`)) },
      });
    await eventually(
      'the reaper',
      async () => JSON.stringify(await deployment.leftovers()) === JSON.stringify(NOTHING),
    );
    expect(await deployment.run('after', ORACLE)).toMatchObject({ reward: 1 });
  } finally {
    policy.close();
  }
});
