import { afterAll, describe, expect, test } from '@jest/globals';
import { Deployment, NOTHING } from '../support/deployment';
import { describeDocker } from '../support/docker';
import { eventually } from '../support/processes';
import { FIX } from '../support/stage';
import { useStages } from '../support/stages';

describe('settings', () => {
  const deployment = new Deployment({ sandbox: 'local' });
  afterAll(() => deployment.close());
  const exit = (command: string, backstop: string | undefined, ...flags: string[]) =>
    deployment.cli([command], { flags, env: { AGENT_TRIAL_TIMEOUT: backstop } }).exited;

  test.each(['serve', 'worker'])('%s refuses a backstop below the agent timeout', async (command) => {
    const { code, stderr } = await exit(command, '3600', '--agent-timeout', '5400');
    expect(code).toBe(2);
    expect(stderr).toMatch(/AGENT_TRIAL_TIMEOUT \(3600 s\) must exceed --agent-timeout \(5400 s\).*Raise/);
    expect(deployment.server).toBeNull();
  });

  test('a timeout that is not a number is refused at start-up', async () => {
    expect(await exit('serve', 'abc')).toMatchObject({
      code: 2,
      stderr: expect.stringMatching(/AGENT_TRIAL_TIMEOUT must be a number.*"abc"/),
    });
    expect(await exit('worker', undefined, '--agent-timeout', '90m')).toMatchObject({
      code: 2,
      stderr: expect.stringMatching(/--agent-timeout must be a number.*"90m"/),
    });
  });

  test('inverted and non-numeric limits are refused at submission, and start nothing', async () => {
    await deployment.startGateway();
    for (const [limits, why] of [
      [{ agent_timeout_sec: 5400, client_timeout_sec: 3600 }, /\(3600 s\) must exceed .* \(5400 s\)/],
      [{ agent_timeout_sec: 7200 }, /AGENT_TRIAL_TIMEOUT \(7200 s\) must exceed/],
      [{ client_timeout_sec: 'abc' }, /client_timeout_sec/],
    ] as const) {
      const request = { task: 'hello', agent: { name: 'nop' }, limits };
      const { status, body } = await deployment.http('PUT', '/v1/trials/refused', request);
      expect({ status, message: body.error.message }).toEqual({
        status: 400,
        message: expect.stringMatching(why),
      });
    }
    expect((await deployment.http('GET', '/v1/trials/refused')).status).toBe(404);
  });

  test('doctor prints the hierarchy in force', async () => {
    const { code, stdout } = await exit('doctor', '4000', '--agent-timeout', '3000', '--host-grace', '45');
    expect(code).toBe(0);
    const rows = [...stdout.split('Deadlines')[1].matchAll(/^\s*([a-z ]+?) +([\d,]+) s/gm)];
    expect(rows.map(([, name, seconds]) => `${name} ${seconds.replace(',', '')}`)).toEqual([
      'command timeout 30',
      'agent timeout 3000',
      'agent cutoff 3640',
      'trial deadline 3940',
      'client backstop 4000',
      'host grace 45',
    ]);
  });
});

// These mostly wait for a clock, so they wait together.
describeDocker('deadlines', () => {
  const start = useStages();

  test.concurrent(
    'a queue costs no agent time, and the server ends every trial before its backstop',
    async () => {
      const stage = await start('--max-concurrent', '1');
      await stage.begin('cut', {
        script: [FIX, 'sleep 600'],
        request: { limits: { client_timeout_sec: 60 } },
      });
      await eventually('the only slot to be taken', () => stage.calls('cut').length > 0);
      const patient = ['a', 'b', 'c', 'd'];
      for (const id of patient) await stage.begin(id, { request: { limits: { agent_timeout_sec: 15 } } });

      const impatient = await stage.play('impatient', { request: { limits: { client_timeout_sec: 20 } } });
      expect(impatient).toMatchObject({ status: 'failed', error: { kind: 'deadline' }, host: null });
      expect(impatient.timings.total).toBeLessThan(20);

      // The deadline and not its own limit stopped this agent, so its verdict is kept but is no reward.
      const cut = await stage.result('cut');
      expect(cut).toMatchObject({ status: 'failed', error: { kind: 'deadline' }, reward: null });
      expect(cut.rewards).toEqual({ reward: 1 });
      expect(cut.timings.total).toBeLessThan(60);

      for (const id of patient) {
        const result = await stage.result(id);
        expect(result).toMatchObject({ status: 'scored', stop_reason: 'submitted', reward: 1 });
        expect(result.timings.queue).toBeGreaterThan(15);
      }
      expect(await stage.leftovers()).toEqual(NOTHING);
    },
    180_000,
  );

  test.concurrent(
    'with no worker left a sandbox ends itself, and a worker that returns too late closes the trial',
    async () => {
      const stage = await start();
      await stage.park('abandoned', 'command', { request: { limits: { client_timeout_sec: 30 } } });
      const [{ Labels }] = await stage.containers();
      const expiry = Date.parse(Labels['trialflow.expires']);
      expect(expiry).toBe(Date.parse((await stage.get('abandoned')).submitted_at) + 30_000);
      await stage.worker.stop('SIGKILL');
      await eventually('the sandbox to end itself', async () => (await stage.containers()).length === 0);
      expect(Date.now()).toBeGreaterThanOrEqual(expiry);

      await stage.startWorker();
      expect(await stage.result('abandoned')).toMatchObject({
        status: 'failed',
        error: { kind: 'deadline' },
        turns: 2,
      });
      expect(await stage.leftovers()).toEqual(NOTHING);
    },
    180_000,
  );

  test.concurrent(
    'a trial whose host stays away for --host-grace is host_lost, and the host cleans up if it returns',
    async () => {
      const stage = await start('--host-grace', '8');
      await stage.park('stranded', 'command');
      const gone = stage.worker;
      const other = stage.addHost();
      await stage.startWorker({ host: other });
      await gone.stop('SIGKILL');

      const lost = await stage.result('stranded');
      expect(lost).toMatchObject({ reward: null, error: { kind: 'host_lost' }, host: stage.hostId });
      expect(await stage.play('next')).toMatchObject({ reward: 1, host: other.hostId });
      // The other host shares the engine, and leaves alone what is not its own.
      expect(await stage.containers('stranded')).toMatchObject([{ State: 'running' }]);

      await stage.startWorker();
      await stage.cleared();
      expect(await stage.result('stranded')).toEqual(lost);
      expect(stage.turnsAsked('stranded')).toEqual([0, 1]);
    },
    180_000,
  );
});
