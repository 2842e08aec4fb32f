import { afterAll, afterEach, beforeAll, expect, test } from '@jest/globals';
import Docker from 'dockerode';
import { readdirSync, utimesSync } from 'node:fs';
import { join } from 'node:path';
import { listDir } from '../../../system/files';
import { NOTHING } from '../../support/deployment';
import { BASE_IMAGE, describeDocker } from '../../support/docker';
import { stall, startPolicy, SUBMIT } from '../../support/policy';
import { eventually } from '../../support/processes';
import { FIX, prebuilt, Stage } from '../../support/stage';

describeDocker('a host', () => {
  const stage = new Stage();
  const docker = new Docker();
  const ledger = join(stage.dataDir, 'images');

  beforeAll(async () => {
    await stage.prepare();
    await stage.startGateway();
  });
  afterEach(() => stage.worker?.stop());
  afterAll(async () => {
    await stage.close();
    for (const hash of listDir(ledger)) await docker.getImage(`trialflow-task:${hash}`).remove();
  });

  test('admits nothing while the disk is nearly full, says why, and leaves the trial in line', async () => {
    const flags = ['--min-free-disk-mb', '999999999999'];
    const full = await stage.startWorker({ flags });
    expect((await full.logged('Admitting no trials')).msg).toContain('--min-free-disk-mb');
    await stage.begin('waits');
    // This one's whole time in the queue passes without a slot.
    const late = await stage.play('late', { request: { limits: { client_timeout_sec: 9 } } });
    expect(late).toMatchObject({ error: { kind: 'deadline' }, host: null });
    expect(await stage.get('waits')).toMatchObject({ status: 'queued' });
    expect(await stage.leftovers()).toEqual(NOTHING);
    expect(await stage.cli(['doctor'], { flags }).exited).toMatchObject({
      code: 1,
      stdout: expect.stringMatching(/PROBLEM.*--min-free-disk-mb/),
    });

    await full.stop();
    await stage.startWorker();
    expect(await stage.result('waits')).toMatchObject({ reward: 1 });
  });

  test('removes the images and trials that are older than its settings, and no others', async () => {
    await stage.startWorker();
    const build = async (id: string) => {
      const before = listDir(ledger);
      const dockerfile = `FROM ${BASE_IMAGE}\nLABEL test=${stage.hostId}-${id}\nWORKDIR /app\n`;
      const files = { 'task.toml': '', 'environment/Dockerfile': dockerfile };
      expect(await stage.play(id, { files })).toMatchObject({ reward: 1 });
      return listDir(ledger).find((hash) => !before.includes(hash));
    };
    const hashes = { old: await build('old'), recent: await build('recent') };
    await stage.worker.stop();
    for (const [id, days] of [
      ['old', 4],
      ['recent', 2],
    ] as const) {
      const then = new Date(Date.now() - days * 86_400_000);
      for (const file of [join(ledger, hashes[id]), join(stage.trialsDir, id, 'result.json')])
        utimesSync(file, then, then);
    }

    await stage.startWorker({ flags: ['--keep-images-days', '3', '--keep-trials-days', '3'] });
    await eventually('the old image to go', () => !listDir(ledger).includes(hashes.old));
    // Stopping waits for the round of retention to end.
    await stage.worker.stop();
    const image = (hash: string) => docker.getImage(`trialflow-task:${hash}`).inspect();
    await expect(image(hashes.old)).rejects.toMatchObject({ statusCode: 404 });
    await expect(image(hashes.recent)).resolves.toHaveProperty('Id');
    expect(readdirSync(stage.trialsDir)).toContain('recent');
    expect(readdirSync(stage.trialsDir)).not.toContain('old');
  });

  /** Starts `trialflow run`, and returns once its second model call is under way. Only that call stalls. */
  async function startRun(task: string) {
    const policy = await startPolicy(({ turn }) =>
      policy.calls.length === 2 ? stall() : ([FIX, 'true'][turn] ?? SUBMIT),
    );
    const dir = stage.addTask(task, prebuilt());
    const run = stage.cli(['run', dir, '--base-url', policy.url, '--model', 'scripted']);
    await eventually('the second model call', () => policy.calls.length === 2).catch((error) => {
      policy.close();
      throw error;
    });
    const [id] = (await stage.leftovers()).slots[0].split('@');
    return { run, policy, id };
  }

  test.each([
    ['SIGTERM', 143],
    ['SIGKILL', null],
  ] as const)(
    'finishes the trial of a `run` that got %s, when a worker next starts',
    async (signal, code) => {
      const { run, policy, id } = await startRun(signal);
      try {
        expect(await run.stop(signal)).toMatchObject({ code });
        expect(await stage.containers(id)).toMatchObject([{ State: 'running' }]);

        await stage.startWorker();
        expect(await stage.result(id)).toMatchObject({ status: 'scored', reward: 1, turns: 3 });
        expect(policy.calls.map(({ turn }) => turn)).toEqual([0, 1, 1, 2]);
        expect(await stage.leftovers()).toEqual(NOTHING);
      } finally {
        policy.close();
      }
    },
  );

  test('finishes the trial of a `run` that is killed beside its running worker', async () => {
    await stage.startWorker();
    const { run, policy, id } = await startRun('beside');
    try {
      await run.stop('SIGKILL');
      expect(await stage.result(id)).toMatchObject({ status: 'scored', reward: 1, turns: 3 });
      expect(await stage.leftovers()).toEqual(NOTHING);
    } finally {
      policy.close();
    }
  });

  test('leaves a living `run` its own trials, though another with its settings has come and gone', async () => {
    const { run, policy, id } = await startRun('living');
    try {
      const brief = stage.cli(['run', stage.addTask('brief', prebuilt()), '--agent', 'oracle']);
      expect(await brief.exited).toMatchObject({ code: 0 });
      await stage.startWorker();
      expect(await stage.play('served')).toMatchObject({ reward: 1 });

      const { taskQueue } = await stage.temporal.workflow.getHandle(id).describe();
      const { pollers } = await stage.temporal.workflowService.describeTaskQueue({
        namespace: 'default',
        taskQueue: { name: taskQueue },
      });
      const pids = pollers.map(({ identity }) => parseInt(identity));
      expect(pids).toContain(run.child.pid);
      expect(pids).not.toContain(stage.worker.child.pid);
    } finally {
      await run.stop('SIGINT');
      policy.close();
    }
  });
});
