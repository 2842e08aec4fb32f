/** A host with many slots sends few heartbeats. A worker that restarts there does not wait for their timeout. */
import { afterAll, beforeAll, expect, test } from '@jest/globals';
import { NOTHING } from '../../support/deployment';
import { describeDocker } from '../../support/docker';
import { Stage } from '../../support/stage';

describeDocker('on a host with 200 slots', () => {
  const stage = new Stage({ flags: ['--max-concurrent', '200'] });
  beforeAll(() => stage.start());
  afterAll(() => stage.close());

  test("a new worker ends a dead one's attempts itself, and leaves a living one's alone", async () => {
    const release = await stage.park('large', 'sampling');
    const first = stage.worker;
    const scheduled = await stage.pendingActivity('large');
    expect(Number(scheduled.activityOptions.heartbeatTimeout.seconds)).toBe(60);

    const second = await stage.startWorker();
    await stage.play('beside');
    await second.stop();
    expect(await stage.pendingActivity('large')).toMatchObject({ attempt: 1 });

    await first.stop('SIGKILL');
    await stage.takenOver('large', await stage.startWorker());
    expect(await stage.pendingActivity('large')).toMatchObject({
      attempt: 2,
      lastFailure: { message: 'The worker died' },
    });
    release();
    expect(await stage.result('large')).toMatchObject({ status: 'scored', reward: 1 });
    expect(await stage.leftovers()).toEqual(NOTHING);
  });

  test('a trial that is short of time gets a shorter timeout', async () => {
    const release = await stage.park('hurried', 'sampling', {
      request: { limits: { client_timeout_sec: 200 } },
    });
    const { heartbeatTimeout } = (await stage.pendingActivity('hurried')).activityOptions;
    expect(Number(heartbeatTimeout.seconds)).toBeLessThan(50);
    release();
    await stage.result('hurried');
  });

  test('a result that cannot be stored is retried, with its slot free', async () => {
    const mend = await stage.blockResult('unstored');
    expect(await stage.leftovers()).toEqual(NOTHING);
    mend();
    expect(await stage.result('unstored')).toMatchObject({ status: 'scored', reward: 1 });
  });
});
