/** What an attempt must leave alone when it is not the first. */
import { expect, test } from '@jest/globals';
import { ApplicationFailure } from '@temporalio/client';
import { describeDocker } from '../../support/docker';
import { eventually } from '../../support/processes';
import { prebuilt } from '../../support/stage';
import { useStages } from '../../support/stages';

// Once this has begun, it notes each use of the programs that writing a folder takes. Any use gives 0.
const WATCHFUL_VERIFIER = `#!/bin/bash
for name in mkdir chmod; do
  printf '#!/bin/bash\\necho %s >>/tmp/used\\nexec /bin/%s "$@"\\n' $name $name >/usr/local/bin/$name
  /bin/chmod +x /usr/local/bin/$name
done
touch /tmp/parked
until [[ -e /tmp/go ]]; do sleep 0.2; done
[[ -e /tmp/used ]] && reward=0 || reward=1
echo "$reward" >/logs/verifier/reward.txt
`;

describeDocker('a later attempt', () => {
  const start = useStages();

  test.concurrent(
    "finds the model call still under way on a large host, long after a small one's would have been dropped",
    async () => {
      // The heartbeat timeout is 30 s, so abandoned work lingers for 90 s. With the least timeout, that is 15 s.
      const stage = await start('--max-concurrent', '60');
      const release = await stage.park('lingering', 'sampling');
      const { activityId } = await stage.pendingActivity('lingering');
      const failure = ApplicationFailure.create({ message: 'Given up on', nextRetryDelay: '45s' });
      await stage.temporal.activity.fail({ workflowId: 'lingering', activityId }, failure);
      await stage.takenOver('lingering');
      release();

      expect(await stage.result('lingering')).toMatchObject({
        reward: 1,
        retries: [{ step: 'agent', attempt: 2 }],
      });
      expect(stage.turnsAsked('lingering')).toEqual([0, 1, 2, 3]);
    },
    240_000,
  );

  test.concurrent('runs no command beside the verifier in order to stage its tests again', async () => {
    const stage = await start();
    await stage.begin('staging', { script: [], files: prebuilt('', { 'tests/test.sh': WATCHFUL_VERIFIER }) });
    await stage.parkedInside('staging');
    await stage.worker.stop('SIGKILL');

    // The tests are staged by the time that the new worker asks for the verifier's outcome.
    const attached = stage.engine.hold((sent) => sent.includes('test-stdout.txt 2>&1'));
    await stage.startWorker();
    await eventually('the new worker to attach to the verifier', () => attached.reached);
    attached.release();
    await stage.inside('staging', 'touch /tmp/go');

    expect(await stage.result('staging')).toMatchObject({
      reward: 1,
      retries: [{ step: 'verifier', attempt: 2 }],
    });
  });
});
