/** A resume, a deadline and a group, in the quick set and without Docker. The slow set tries each in depth. */
import { expect, test } from '@jest/globals';
import { existsSync, readFileSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { NOTHING } from '../support/deployment';
import { startPolicy, SUBMIT } from '../support/policy';
import { eventually } from '../support/processes';
import { tempDir } from '../support/tasks';
import { HELLO, useDeployment } from '../support/trials';

const { deployment, trial } = useDeployment({ sandbox: 'local' });

test('a trial outlives a worker that is killed mid-command, and repeats no command or turn', async () => {
  const dir = tempDir();
  const [ran, go] = [join(dir, 'ran'), join(dir, 'go')];
  const running = trial([`echo once >>${ran}; until [[ -e ${go} ]]; do sleep 0.1; done; echo woke`, HELLO], {
    agent: { command_timeout_sec: 600 },
  });
  await eventually('the command to begin', () => existsSync(ran));
  await deployment.worker.stop('SIGKILL');
  await deployment.startWorker();
  writeFileSync(go, '');

  const { result, calls, outputs } = await running;
  expect(result).toMatchObject({ status: 'scored', reward: 1, retries: [{ step: 'agent', attempt: 2 }] });
  expect([readFileSync(ran, 'utf8'), outputs[0]]).toEqual(['once\n', 'woke\n']);
  expect(calls.map(({ turn }) => turn)).toEqual([0, 1, 2]);
  expect(await deployment.leftovers()).toEqual(NOTHING);
});

test("an agent that uses up its own time is scored, and one that the client's deadline stops is not", async () => {
  const limited = (limits: object) =>
    trial([`${HELLO}; sleep 600`], { agent: { command_timeout_sec: 600 }, limits });
  const [slow, cut] = await Promise.all([
    limited({ agent_timeout_sec: 8 }),
    limited({ client_timeout_sec: 20 }),
  ]);

  expect(slow.result).toMatchObject({ status: 'scored', stop_reason: 'agent_timeout', reward: 1 });
  expect(cut.result).toMatchObject({ status: 'failed', error: { kind: 'deadline' }, reward: null });
  await eventually('the cleanup', async () => (await deployment.leftovers()).slots.length === 0);
  expect(await deployment.leftovers()).toEqual(NOTHING);
});

test('a group refills a lost member, and gives the advantages of those that were scored', async () => {
  // Members get consecutive seeds.
  const firstTurns = [HELLO, { status: 401 }, 'true'];
  const policy = await startPolicy(({ turn, body }) =>
    turn === 0 ? firstTurns[body.seed as number] : SUBMIT,
  );
  await deployment.submitGroup('group', { n: 2, policy: { ...policy.spec, sampling: { seed: 0 } } });

  expect(await deployment.groupResult('group').finally(policy.close)).toMatchObject({
    status: 'scored',
    trial_ids: ['group.0', 'group.2'],
    rewards: [1, 0],
    advantages: [expect.closeTo(Math.SQRT1_2, 4), expect.closeTo(-Math.SQRT1_2, 4)],
  });
});
