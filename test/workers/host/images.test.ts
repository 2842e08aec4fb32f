import { afterAll, beforeAll, expect, test } from '@jest/globals';
import { randomUUID } from 'node:crypto';
import { join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import { readNews } from '../../../store/live';
import { openStore } from '../../../store/open';
import { listDir } from '../../../system/files';
import { BASE_IMAGE } from '../../support/base-image';
import { describeDocker } from '../../support/docker';
import { stall } from '../../support/policy';
import { eventually } from '../../support/processes';
import { needsSandbox } from '../../support/skip';
import { Stage } from '../../support/stage';

const ORACLE = { agent: { name: 'oracle' } };
const building = (step: string) => ({
  'environment/Dockerfile': `FROM ${BASE_IMAGE}\nWORKDIR /app\nRUN ${step} ${randomUUID()}\n`,
});
const imagesOf = ({ dataDir }: { dataDir: string }) => listDir(join(dataDir, 'images'));

describeDocker("a queued trial's image", () => {
  const stage = new Stage({ flags: ['--max-concurrent', '3', '--prefetch', '1'] });
  beforeAll(() => stage.start());
  afterAll(() => stage.close());

  test('is built while it waits, one at a time, unless the trial is cancelled or would be refused', async () => {
    const blockers = ['a', 'b', 'c'];
    for (const id of blockers) await stage.begin(id, { script: stall });
    await eventually('the host to fill', () => stage.policy.calls.length === 3);
    stage.addTask('stuck', building(`sleep 600; : ${stage.hostId} stuck`));
    stage.addTask('next', building(':'));
    stage.addTask('refused', { ...building(':'), 'task.toml': '[environment.env]\nKEY = "${SECRET}"\n' });
    for (const task of ['refused', 'stuck', 'next']) {
      await stage.submit(task, { task, ...ORACLE });
      await eventually(`${task} to ask for a slot`, async () => {
        return (await stage.pendingActivity(task))?.activityType.name === 'acquireSlot';
      });
    }

    await eventually('the build', () => stage.builds('stuck').length > 0);
    expect(imagesOf(stage)).toHaveLength(1);
    await stage.cancel('stuck');
    await eventually('its build to end', () => stage.builds('stuck').length === 0);
    await eventually('the next build', () => imagesOf(stage).length === 2);
    expect(await stage.get('next')).toMatchObject({ status: 'queued' });

    await Promise.all(blockers.map((id) => stage.cancel(id)));
    expect(await stage.result('next')).toMatchObject({ reward: 1, retries: [] });
    expect(await stage.result('refused')).toMatchObject({ error: { kind: 'task' } });
    expect(imagesOf(stage)).toHaveLength(2);
    await stage.cleared();
  });

  test('draws a group to the host that has it, for as long as that has room', async () => {
    // The hosts share an engine, but a platform is part of an image's name.
    const cold = stage.addHost();
    const platform = `linux/${process.arch.replace('x64', 'amd64')}`;
    await stage.startWorker({
      host: cold,
      flags: ['--prefetch', '0'],
      env: { DOCKER_DEFAULT_PLATFORM: platform },
    });
    const store = await openStore(stage.trialsDir);
    await eventually(
      'both hosts to say that they are empty',
      async () => (await readNews(store)).filter(({ used }) => used === 0).length === 2,
    );
    const hostsOf = async (id: string, n: number) => {
      await stage.submitGroup(id, { task: 'next', policy: { ...stage.policy.spec, model: 'a' }, n });
      const members = Array.from({ length: n }, (_, index) => `${id}.${index}`);
      return eventually(`${id} to run`, async () => {
        const hosts = (await Promise.all(members.map((member) => stage.get(member)))).map(({ host }) => host);
        return !hosts.includes(null) && hosts;
      });
    };

    expect(await hostsOf('warm', 3)).toEqual(Array(3).fill(stage.hostId));
    expect(imagesOf(cold)).toEqual([]);
    expect(await hostsOf('overflow', 3)).toEqual(Array(3).fill(cold.hostId));
    for (const id of ['warm', 'overflow']) await stage.http('DELETE', `/v1/groups/${id}`);
    await stage.cleared();
  });
});

const SIDECAR = {
  'environment/Dockerfile': `FROM ${BASE_IMAGE}\n`,
  'environment/docker-compose.yaml': 'services:\n  db:\n    build: ./db\n',
};

for (const [sandbox, dockerfile, files] of [
  ['docker', 'environment/db/Dockerfile', SIDECAR],
  ['bubblewrap', 'environment/Dockerfile', {}],
] as const)
  needsSandbox(sandbox).describe(`${dockerfile} on ${sandbox}`, () => {
    const { TRIALFLOW_IMAGES_DIR } = process.env;
    const stage = new Stage({ sandbox, env: { TRIALFLOW_IMAGES_DIR }, flags: ['--max-concurrent', '1'] });
    beforeAll(() => stage.start());
    afterAll(() => stage.close());

    test('is built once its trial heads a long queue, which takes that build over with its slot', async () => {
      await stage.begin('blocker', { script: stall });
      await eventually('the host to fill', () => stage.policy.calls.length === 1);
      const ahead = Array.from({ length: 10 }, (_, index) => `ahead-${index}`);
      for (const id of ahead) await stage.submit(id, { task: 'blocker', ...ORACLE });
      const slow = building(`sleep 600; : ${stage.hostId} last`)['environment/Dockerfile'];
      stage.addTask('last', { ...files, [dockerfile]: slow });
      await stage.submit('last', { task: 'last', ...ORACLE });
      // Two looks at the queue.
      await sleep(2500);
      expect(stage.builds('last')).toEqual([]);

      await Promise.all(ahead.map((id) => stage.cancel(id)));
      await eventually('the build', () => stage.builds('last').length > 0);
      expect(await stage.get('last')).toMatchObject({ status: 'queued' });
      const [build] = stage.builds('last');
      await stage.cancel('blocker');
      await eventually('its slot', async () => (await stage.get('last')).status === 'running');
      // The fetch that nobody waits for ends within this.
      await sleep(7000);
      expect(stage.builds('last')).toContainEqual(build);
      await stage.cancel('last');
      await eventually('the build to end', () => stage.builds('last').length === 0);
      await stage.cleared();
    });
  });
