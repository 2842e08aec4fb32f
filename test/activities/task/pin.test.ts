import { afterEach, describe, expect, jest, test } from '@jest/globals';
import {
  chmodSync,
  cpSync,
  lstatSync,
  readdirSync,
  readFileSync,
  readlinkSync,
  rmSync,
  symlinkSync,
  truncateSync,
  utimesSync,
  writeFileSync,
} from 'node:fs';
import { join } from 'node:path';
import { TaskCache } from '../../../activities/task/cache';
import { TaskPins } from '../../../activities/task/pin';
import { DirectoryStore } from '../../../store/directory';
import { FileSet } from '../../../system/file-set';
import { Deployment } from '../../support/deployment';
import { startPolicy, SUBMIT } from '../../support/policy';
import { eventually } from '../../support/processes';
import { makeTask, tempDir, writeFiles } from '../../support/tasks';

const giving = (reward: number) => ({
  'tests/test.sh': `#!/bin/bash\necho ${reward} >"$TRIALFLOW_LOGS_DIR/verifier/reward.txt"\n`,
});

describe('a pinned task', () => {
  const store = new DirectoryStore(tempDir());
  const pin = async (dir, dataDir = tempDir()) => (await new TaskPins(store, dataDir).pin(dir)).sha256;
  afterEach(() => void jest.restoreAllMocks());

  test('comes back with its modes, times and links, and without what is no part of it', async () => {
    const long = `environment/${'long/'.repeat(40)}数 "x"\n`;
    const shared = writeFiles(tempDir(), { 'solve.sh': 'shared' });
    const dir = makeTask({
      [long]: Buffer.of(0, 255),
      'environment/empty': '',
      'report.html': 'junk',
      'solution/solve.sh': null,
    });
    symlinkSync(shared, join(dir, 'solution'));
    symlinkSync(shared, join(dir, 'tests', 'outside'));
    symlinkSync(join(shared, 'solve.sh'), join(dir, 'environment', '.dockerignore'));
    chmodSync(join(dir, 'tests', 'test.sh'), 0o4711);
    utimesSync(join(dir, 'tests', 'test.sh'), 1e9, 1e9);
    const copy = await new TaskCache(store, tempDir()).fetch(await pin(dir));
    expect(readdirSync(copy)).toEqual(['environment', 'instruction.md', 'solution', 'task.toml', 'tests']);
    expect([...readFileSync(join(copy, long))]).toEqual([0, 255]);
    expect(lstatSync(join(copy, 'solution', 'solve.sh')).size).toBe(6);
    expect(lstatSync(join(copy, 'solution')).isDirectory()).toBe(true);
    expect(lstatSync(join(copy, 'environment', '.dockerignore')).isFile()).toBe(true);
    expect(readlinkSync(join(copy, 'tests', 'outside'))).toBe(shared);
    expect(lstatSync(join(copy, 'tests', 'test.sh'))).toMatchObject({ mode: 0o104711, mtimeMs: 1e12 });
  });

  test('has one digest wherever it lies, and another after any edit', async () => {
    const [dir, dataDir, elsewhere] = [makeTask(giving(0)), tempDir(), join(tempDir(), 'other')];
    cpSync(dir, elsewhere, { recursive: true });
    const digests = [await pin(dir, dataDir)];
    expect(await pin(elsewhere)).toBe(digests[0]);
    for (const edit of [
      () => writeFiles(dir, giving(1)),
      () => chmodSync(join(dir, 'instruction.md'), 0o600),
      () => writeFiles(dir, { 'tests/new': '' }),
      () => rmSync(join(dir, 'solution'), { recursive: true }),
    ]) {
      edit();
      digests.push(await pin(dir, dataDir));
    }
    expect(new Set(digests).size).toBe(5);
  });

  test('is hashed and uploaded once while it is unchanged, by this process or the next', async () => {
    const [dir, dataDir] = [makeTask({ 'environment/unique': 'once' }), tempDir()];
    const [hash, upload] = [jest.spyOn(FileSet.prototype, 'hash'), jest.spyOn(store, 'upload')];
    const pins = new TaskPins(store, dataDir);
    await Promise.all([1, 2, 3].map(() => pins.pin(dir)));
    await pins.pin(dir);
    await pin(dir, dataDir);
    expect([hash.mock.calls.length, upload.mock.calls.length]).toEqual([1, 1]);
  });

  test('whose copy on a host is damaged is fetched again', async () => {
    const [sha256, cache] = [await pin(makeTask()), new TaskCache(store, tempDir())];
    const script = join(await cache.fetch(sha256), 'solution', 'solve.sh');
    await cache.fetch(sha256);
    truncateSync(script);
    await cache.fetch(sha256);
    expect(readFileSync(script, 'utf8')).toContain('hello');
  });

  test.each([
    ['is not UTF-8', (dir) => writeFileSync(Buffer.from(`${dir}/tests/caf\xe9`, 'latin1'), '')],
    ['leads out of the task', (dir) => symlinkSync('../../shared.env', join(dir, 'environment', '.env'))],
  ])('is refused if a file %s', async (why, spoil) => {
    const dir = makeTask();
    spoil(dir);
    await expect(pin(dir)).rejects.toThrow(why);
  });

  test('that is damaged in the store is never run, and the next pin mends it', async () => {
    const [dir, cache] = [makeTask({ 'environment/unique': 'torn' }), new TaskCache(store, tempDir())];
    const sha256 = await pin(dir);
    truncateSync(join(store.location, `_task-${sha256}`, 'task.tar'), 1100);
    await expect(cache.fetch(sha256)).rejects.toThrow('was damaged');
    expect(readFileSync(join(await cache.fetch(await pin(dir)), 'environment/unique'), 'utf8')).toBe('torn');
  });
});

describe('in a deployment', () => {
  let deployment: Deployment;
  afterEach(() => deployment.close());
  const NO_TASKS = { flags: ['--tasks-dir', ''] };
  const group = async (id, request) => {
    await deployment.http('PUT', `/v1/groups/${id}`, { agent: { name: 'nop' }, ...request });
    const { body } = await deployment.http('GET', `/v1/groups/${id}?wait=100`);
    return { ...body, members: await Promise.all(body.members.map((member) => deployment.get(member.id))) };
  };

  test('an edit reaches neither a running trial nor a queued one, but does reach a regrade', async () => {
    deployment = new Deployment({
      sandbox: 'local',
      tasks: { edited: giving(1) },
      flags: ['--max-concurrent', '1'],
    });
    await Promise.all([deployment.startGateway(), deployment.startWorker(NO_TASKS)]);
    let isEdited = false;
    const policy = await startPolicy(() => eventually('the edit', () => isEdited && SUBMIT));
    for (const id of ['running', 'queued'])
      await deployment.submit(id, { task: 'edited', policy: policy.spec });
    await eventually('a model call', () => policy.calls.length > 0);
    deployment.addTask('edited', giving(0));
    isEdited = true;
    const results = await Promise.all(['running', 'queued'].map((id) => deployment.result(id))).finally(
      policy.close,
    );
    const { task_sha256 } = results[0];
    expect(task_sha256).toMatch(/^[\da-f]{64}$/);
    expect(results).toMatchObject([{ reward: 1 }, { reward: 1, task_sha256 }]);

    const regrade = JSON.parse(
      (await deployment.cli(['regrade', 'running', '--json'], NO_TASKS).exited).stdout,
    );
    expect(regrade).toMatchObject({ reward: 0, task_sha256: expect.not.stringMatching(task_sha256) });

    deployment.addTask('broken', { 'task.toml': 'not toml' });
    expect((await deployment.run('broken', { task: 'broken', agent: { name: 'nop' } })).error).toEqual({
      kind: 'task',
      message: expect.stringContaining(`${join(deployment.tasksDir, 'broken', 'task.toml')}:1`),
    });
  });

  test('a group gets one content, among hosts whose copies differ or are missing', async () => {
    deployment = new Deployment({
      sandbox: 'local',
      tasks: { differs: giving(0) },
      flags: ['--max-concurrent', '1'],
    });
    const other = tempDir();
    for (const name of ['differs', 'rare']) makeTask(giving(1), join(other, name));
    await Promise.all([deployment.startGateway(NO_TASKS), deployment.startWorker()]);
    await Promise.all([
      deployment.startWorker({ host: deployment.addHost(), flags: ['--tasks-dir', other] }),
      deployment.startWorker({ host: deployment.addHost(), ...NO_TASKS }),
    ]);
    const hosts = new Set();
    for (const [index, task] of ['differs', 'rare', 'differs', 'rare', 'rare'].entries()) {
      const { rewards, members, task_sha256, has_variance } = await group(`g${index}`, { task, n: 4 });
      expect([rewards.length, has_variance]).toEqual([4, false]);
      expect(members.map((member) => member.task_sha256)).toEqual(Array(4).fill(task_sha256));
      if (task === 'rare') for (const { host } of members) hosts.add(host);
    }
    expect(hosts.size).toBeGreaterThan(1);
    expect((await deployment.run('nowhere', { task: 'nowhere', agent: { name: 'nop' } })).error).toEqual({
      kind: 'task',
      message: expect.stringContaining('No task "nowhere"'),
    });
  });

  test('a group waits for the first worker that has tasks', async () => {
    deployment = new Deployment({ sandbox: 'local' });
    await Promise.all([deployment.startGateway(NO_TASKS), deployment.startWorker(NO_TASKS)]);
    const early = group('early', { task: 'hello', n: 2 });
    await deployment.startWorker({ host: deployment.addHost() });
    expect(await early).toMatchObject({ rewards: [0, 0], task_sha256: expect.any(String) });
  });

  test('a dataset run says so when it goes on after an edit, and retention removes what nothing refers to', async () => {
    deployment = new Deployment({ sandbox: 'local', tasks: { edited: giving(1) } });
    const dataset = join(
      writeFiles(tempDir(), { 'd.jsonl': '{"task": "edited"}\n{"task": "hello"}\n' }),
      'd.jsonl',
    );
    const run = (k) => deployment.cli(['run', dataset, '--agent', 'oracle', '-k', k, '--json']).exited;
    const first = await run('1');
    expect(first.stderr).not.toContain('was edited');
    deployment.addTask('edited', giving(0));
    const second = await run('2');
    expect(second.stderr.match(/^The task .* was edited/gm)).toEqual([
      `The task ${join(deployment.tasksDir, 'edited')} was edited`,
    ]);

    const results = second.stdout
      .trim()
      .split('\n')
      .map((line) => JSON.parse(line));
    const [expired] = results.filter(({ task, reward }) => task === 'edited' && reward === 1);
    const tasks = () => readdirSync(deployment.trialsDir).filter((name) => name.startsWith('_task-'));
    const all = tasks();
    const age = (...path) => utimesSync(join(...path), 1e9, 1e9);
    age(deployment.trialsDir, expired.id, 'result.json');
    for (const name of all) age(deployment.trialsDir, name, 'task.json');
    age(deployment.dataDir, 'pinned-tasks', expired.task_sha256);
    await deployment.startWorker({ flags: ['--keep-trials-days', '1'] });
    await eventually(
      'the copy to go',
      () => readdirSync(join(deployment.dataDir, 'pinned-tasks')).length === 2,
    );
    expect(tasks()).toEqual(all.filter((name) => name !== `_task-${expired.task_sha256}`));
    expect(tasks()).toHaveLength(2);
  });
});
