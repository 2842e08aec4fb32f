import { afterAll, beforeAll, expect, test } from '@jest/globals';
import { join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import { listDir } from '../../../system/files';
import { HEARTBEAT_TIMEOUT_MS } from '../../../core/deadlines';
import { NOTHING } from '../../support/deployment';
import { describeDocker } from '../../support/docker';
import { eventually } from '../../support/processes';
import { proxyTemporal } from '../../support/proxy';
import { prebuilt, SCRIPT, Stage, type Point } from '../../support/stage';

const STEP_AT = {
  create: 'create',
  sampling: 'agent',
  command: 'agent',
  snapshot: 'snapshot',
  verify: 'verify',
  counterfactual: 'verify fresh',
  cleanup: 'cleanup',
};
const EVERY_POINT = Object.keys(STEP_AT) as Point[];
const IN_SANDBOX: Point[] = ['command', 'verify', 'counterfactual'];

describeDocker('a trial ends as an undisturbed one does', () => {
  const stage = new Stage({ flags: ['--max-concurrent', String(EVERY_POINT.length)] });
  let undisturbed;

  beforeAll(async () => {
    await stage.start();
    expect(await stage.play('undisturbed')).toMatchObject({ reward: 1, turns: 4 });
    undisturbed = await stage.messages('undisturbed');
    expect(undisturbed.at(-2).content).toContain('first\nsecond\n');
  });
  afterAll(() => stage.close());

  const parkAll = (prefix: string, points: Point[]) =>
    Promise.all(
      points.map(async (point) => {
        const id = `${prefix}-${point}`;
        const release = await stage.park(id, point);
        expect(await stage.get(id)).toMatchObject({ id, step: STEP_AT[point] });
        return { id, point, release };
      }),
    );

  /** Only a call that its worker never got the answer to may be made again. */
  async function expectUndisturbed(id: string, turnsAsked = [0, 1, 2, 3]) {
    const result = await stage.result(id);
    expect(result).toMatchObject({ id, status: 'scored', stop_reason: 'submitted', reward: 1, turns: 4 });
    if (id.endsWith('counterfactual'))
      expect(result.credit).toMatchObject({ status: 'ok', blocks: [{ delta: 1 }] });
    expect(await stage.messages(id)).toEqual(undisturbed);
    expect({ id, asked: stage.turnsAsked(id) }).toEqual({ id, asked: turnsAsked });
    expect(await stage.leftovers(id)).toEqual(NOTHING);
    return result;
  }

  /** What runs in a sandbox is let go only once the new worker has attached to it. */
  async function resumeOnNewWorker(parked: Awaited<ReturnType<typeof parkAll>>) {
    await stage.startWorker();
    return Promise.all(
      parked.map(async ({ id, point, release }) => {
        if (IN_SANDBOX.includes(point)) await stage.takenOver(id);
        await release();
        return expectUndisturbed(id, point === 'sampling' ? [0, 1, 2, 2, 3] : undefined);
      }),
    );
  }

  test('after SIGKILL of its worker at any step, and lists the retry', async () => {
    const parked = await parkAll('kill', EVERY_POINT);
    await stage.begin('kill-queued');
    await stage.worker.stop('SIGKILL');

    const results = await resumeOnNewWorker(parked);
    const steps = ['create', 'agent', 'agent', 'snapshot', 'verifier', 'counterfactual-0', 'destroy'];
    for (const [index, step] of steps.entries())
      expect(results[index].retries).toContainEqual(
        expect.objectContaining({ step, cause: expect.stringContaining('interrupted') }),
      );
    await expectUndisturbed('kill-queued');
  });

  test('after SIGTERM of its worker, which leaves the sandbox running', async () => {
    const parked = await parkAll('term', ['sampling', ...IN_SANDBOX]);
    expect(await stage.worker.stop('SIGTERM')).toMatchObject({ code: 0 });
    expect((await stage.containers()).map(({ State }) => State)).toEqual(parked.map(() => 'running'));
    await resumeOnNewWorker(parked);
  });

  test('after SIGKILL of the Temporal server at any step, with no call made again', async () => {
    const parked = await parkAll('server', EVERY_POINT);
    await stage.begin('server-queued');
    process.kill(stage.server.process.pid, 'SIGKILL');
    // The steps end while there is no server to tell.
    await Promise.all(parked.map(({ release }) => release()));
    await Promise.all([...parked.map(({ id }) => id), 'server-queued'].map((id) => expectUndisturbed(id)));
  });

  test('after the Temporal server has stood still for longer than a heartbeat may take', async () => {
    const parked = await parkAll('outage', ['sampling', 'command']);
    const { pid } = stage.server.process;
    process.kill(pid, 'SIGSTOP');
    await sleep(HEARTBEAT_TIMEOUT_MS + 2000).finally(() => process.kill(pid, 'SIGCONT'));
    for (const { id, release } of parked) {
      await stage.takenOver(id);
      await release();
    }
    for (const { id } of parked) await expectUndisturbed(id);
  });

  test('after SIGKILL of the gateway under a waiting client', async () => {
    const parked = await parkAll('gateway', ['sampling', 'command']);
    const waiting = stage.result('gateway-command').catch(() => 'hung up');
    await stage.gateway.stop('SIGKILL');
    expect(await waiting).toBe('hung up');
    await Promise.all(parked.map(({ release }) => release()));
    await stage.cleared();

    await stage.startGateway();
    for (const { id } of parked) await expectUndisturbed(id);
  });

  test('when a frozen worker wakes, with a stale reply, after another has taken over', async () => {
    let answerLate: (command: string) => void;
    const late = new Promise<string>((resolve) => (answerLate = resolve));
    await stage.begin('frozen', {
      files: prebuilt('env = { PARK = "command" }'),
      script: ({ turn }) => (stage.calls('frozen').length === 2 ? late : SCRIPT[turn]),
    });
    const [attached] = await parkAll('frozen', ['command']);
    await eventually('the second model call', () => stage.calls('frozen').length === 2);
    const frozen = stage.worker;
    frozen.child.kill('SIGSTOP');

    const second = await stage.startWorker();
    // The frozen worker's open polls swallow this trial's first tasks, and it runs them when it wakes.
    await stage.begin('frozen-meanwhile');
    await stage.parkedInside('frozen');
    await stage.takenOver(attached.id);
    await attached.release();
    await Promise.all([stage.result(attached.id), stage.result('frozen-meanwhile')]);

    answerLate('echo stale >>/tmp/ran');
    frozen.child.kill('SIGCONT');
    // The woken worker has to finish the trial itself.
    await second.stop('SIGTERM');
    stage.worker = frozen;
    await stage.takenOver('frozen');
    await stage.inside('frozen', 'touch /tmp/go');

    await expectUndisturbed('frozen', [0, 1, 1, 2, 3]);
    await stage.cleared();
    await expectUndisturbed(attached.id);
    await expectUndisturbed('frozen-meanwhile');
  });

  test('when its worker is killed between taking the only slot and saying so', async () => {
    await stage.worker.stop();
    const temporal = await proxyTemporal(stage.server.port);
    const slots = () => listDir(join(stage.dataDir, 'slots'));
    const oneSlot = ['--max-concurrent', '1'];
    try {
      await stage.startWorker({ flags: oneSlot, env: { TEMPORAL_ADDRESS: temporal.address } });
      // Once the lease is on disk, Temporal hears no more on any of the worker's connections.
      const holds = [1, 2, 3, 4].map(() => temporal.hold(() => slots().length > 0));
      await stage.begin('slot');
      await eventually('the slot to be taken', () => holds.some(({ reached }) => reached));
      await stage.worker.stop('SIGKILL');
    } finally {
      temporal.close();
    }
    expect(slots()).toHaveLength(1);
    expect(await stage.get('slot')).toMatchObject({ status: 'queued' });

    await stage.startWorker({ flags: oneSlot });
    const { retries } = await expectUndisturbed('slot');
    expect(retries).toContainEqual(expect.objectContaining({ step: 'acquire' }));
  });
});
