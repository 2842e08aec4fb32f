import { afterAll, beforeAll, describe, expect, test } from '@jest/globals';
import Docker from 'dockerode';
import { mkdirSync, readFileSync, renameSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { NOTHING } from '../../support/deployment';
import { BASE_IMAGE, describeDocker } from '../../support/docker';
import { eventually } from '../../support/processes';
import { Stage, type Point } from '../../support/stage';

const ABORTED = { status: 'aborted', reward: null, error: null };

describeDocker('cleanup', () => {
  const stage = new Stage();
  const docker = new Docker();
  const containers: Docker.Container[] = [];

  async function startContainer(Labels: Record<string, string>, name?: string) {
    const container = await docker.createContainer({
      name,
      Image: BASE_IMAGE,
      Cmd: ['sleep', '600'],
      Labels,
      HostConfig: { AutoRemove: true, NetworkMode: 'none' },
    });
    containers.push(container);
    await container.start();
    return container;
  }

  beforeAll(() => stage.start());
  afterAll(async () => {
    await Promise.allSettled(containers.map((container) => container.remove({ force: true })));
    await stage.close();
  });

  describe('a cancel frees sandbox and slot, and no further model call is made', () => {
    test.concurrent.each<Point>(['build', 'sampling', 'command', 'snapshot', 'verify', 'counterfactual'])(
      'during %s, which would never end by itself',
      async (point) => {
        await stage.park(point, point);
        const asked = stage.turnsAsked(point);
        await stage.cancel(point);

        expect(await stage.result(point)).toMatchObject({ ...ABORTED, credit: null });
        expect(await stage.leftovers(point)).toEqual(NOTHING);
        expect(stage.turnsAsked(point)).toEqual(asked);
        if (point === 'sampling') await eventually('the hang-up', () => stage.calls(point).at(-1).dropped);
        if (point === 'build') await eventually('the build to stop', () => stage.builds(point).length === 0);
      },
    );

    test.concurrent.each<Point>(['create', 'create-reply'])(
      'while the engine is slow at %s, and the late container goes too',
      async (point) => {
        const release = await stage.park(point, point);
        await eventually('the first turn', () => stage.calls(point).length > 0);
        await stage.cancel(point);
        await eventually('cleanup to begin', async () => (await stage.get(point)).step === 'cleanup');
        release();

        expect(await stage.result(point)).toMatchObject(ABORTED);
        expect(await stage.leftovers(point)).toEqual(NOTHING);
        expect(stage.turnsAsked(point)).toEqual([0]);
      },
    );

    test.concurrent('when it overtakes the submission', async () => {
      expect((await stage.http('DELETE', '/v1/trials/early')).status).toBe(404);
      expect(await stage.play('early')).toMatchObject({ ...ABORTED, host: null });
      expect(stage.calls('early')).toEqual([]);
    });
  });

  describe('the reaper', () => {
    test.concurrent.each<Point>(['sampling', 'command', 'verify'])(
      'cleans up after a terminate during %s, and keeps the turns so far',
      async (point) => {
        const id = `terminate-${point}`;
        await stage.park(id, point);
        const asked = stage.turnsAsked(id);
        await stage.temporal.workflow.getHandle(id).terminate();

        const turns = point === 'verify' ? 4 : 2;
        expect(await stage.result(id)).toMatchObject({ ...ABORTED, turns, host: stage.hostId });
        expect(await stage.leftovers(id)).toEqual(NOTHING);
        expect(stage.turnsAsked(id)).toEqual(asked);
      },
    );

    test.concurrent(
      "removes this host's orphan, and neither a bystander nor another deployment's",
      async () => {
        const labels = (host: string) => ({
          'trialflow.host': host,
          'trialflow.trial': 'orphan',
          'trialflow.role': 'main',
        });
        const other = `not-${stage.hostId}`;
        const spared = await Promise.all([
          startContainer({}),
          startContainer(labels(other), `trialflow-${other}-orphan-main`),
        ]);
        // The reaper may remove it before it has started.
        await startContainer(labels(stage.hostId), `trialflow-${stage.hostId}-orphan-main`).catch(() => null);
        await stage.worker.logged('Reaped a sandbox that had no slot');
        await stage.cleared('orphan');
        // A trial's own cleanup spares them too, though one bears its id.
        expect(await stage.play('orphan')).toMatchObject({ reward: 1 });

        for (const container of spared) expect((await container.inspect()).State.Running).toBe(true);
      },
    );

    test.concurrent(
      'frees a slot that was taken after its trial ended, and keeps the trajectory',
      async () => {
        const release = await stage.park('stale', 'sampling');
        const slots = join(stage.dataDir, 'slots');
        const [name] = (await stage.leftovers('stale')).slots;
        const lease = readFileSync(join(slots, name, 'lease.json'));
        release();
        await stage.result('stale');
        const trajectory = await stage.trajectory('stale');

        // What a worker leaves when it wakes and runs an acquire task that it swallowed while frozen.
        mkdirSync(join(slots, '.draft'));
        writeFileSync(join(slots, '.draft', 'lease.json'), lease);
        renameSync(join(slots, '.draft'), join(slots, name));
        await stage.cleared('stale');

        expect(await stage.trajectory('stale')).toEqual(trajectory);
      },
    );
  });

  test('a cancel and a terminate that come while the worker is dead are honoured when it returns', async () => {
    await Promise.all([stage.park('dead-cancel', 'command'), stage.park('dead-terminate', 'command')]);
    await stage.worker.stop('SIGKILL');
    await stage.cancel('dead-cancel');
    await stage.temporal.workflow.getHandle('dead-terminate').terminate();
    expect(await stage.get('dead-terminate')).toMatchObject({ status: 'running', step: 'cleanup' });

    await stage.startWorker({ flags: ['--max-concurrent', '1'] });
    for (const id of ['dead-cancel', 'dead-terminate']) {
      expect(await stage.result(id)).toMatchObject({ ...ABORTED, turns: 2 });
      expect(stage.turnsAsked(id)).toEqual([0, 1]);
    }
    expect(await stage.leftovers()).toEqual(NOTHING);
  });

  test('queued trials that are cancelled or terminated never start, and the next one gets the slot', async () => {
    await stage.worker.stop();
    await stage.startWorker({ flags: ['--max-concurrent', '1'] });
    await stage.park('holder', 'command');
    for (const id of ['queued-cancel', 'queued-terminate', 'next']) {
      await stage.begin(id);
      await eventually(
        `${id} to queue`,
        async () => (await stage.pendingActivity(id))?.activityType.name === 'acquireSlot',
      );
    }
    await stage.cancel('queued-cancel');
    await stage.temporal.workflow.getHandle('queued-terminate').terminate();
    for (const id of ['queued-cancel', 'queued-terminate'])
      expect(await stage.result(id)).toMatchObject({ ...ABORTED, host: null });

    await stage.cancel('holder');
    expect(await stage.result('next')).toMatchObject({ reward: 1 });
    expect([...stage.calls('queued-cancel'), ...stage.calls('queued-terminate')]).toEqual([]);
    expect(await stage.leftovers()).toEqual(NOTHING);
  });
});
