import { expect, test } from '@jest/globals';
import Database from 'libsql';
import { writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { groupBy, mean, rewardsOf } from '../../core/scoreboard';
import { Families } from '../../reports/forks';
import { TrialIndex } from '../../store/trial-index';
import { listDir } from '../../system/files';
import { addForks, fillStore, MARKUP } from '../reports/store';
import { tempDir } from '../support/tasks';

const store = fillStore(tempDir(), 30, 3);

async function indexIn(dataDir = tempDir()) {
  const index = new TrialIndex(store, dataDir, () => undefined);
  await index.reconcile();
  return index;
}

test('every filter and page gives what reading all the rows would', async () => {
  const index = await indexIn();
  const all = index.rows({}, -1);
  expect([all.length, all[0].id]).toEqual([240, 'task-29-7']);
  for (const [filter, fits] of [
    [{ labels: { half: '1', step: '2' } }, ({ labels }) => labels.half === '1' && labels.step === '2'],
    [{ task: MARKUP, labels: { half: '1' } }, ({ task }) => task === MARKUP],
    [{ status: 'failed' }, ({ status }) => status === 'failed'],
    [
      { groups: ['task-3', 'task-4'], minReward: 1 },
      ({ group, reward }) => /^task-[34]$/.test(group) && reward === 1,
    ],
    [{ maxReward: 0 }, ({ reward }) => reward === 0],
  ] as const)
    expect(index.rows(filter, 5, 1)).toEqual(all.filter(fits).slice(1, 6));
  expect(index.rows({ labels: { half: "' OR 1" } }, 5)).toEqual([]);
  expect(index.runNames()).toEqual(['made-up']);
});

test("a step's means leave out the trials without a reward", async () => {
  const index = await indexIn();
  const trials = index.rows({ labels: { step: '0' } }, -1);
  const groups = [...groupBy(trials, ({ group }) => group).values()].map(rewardsOf);
  expect(index.steps({}, 'step').find(({ step }) => step === '0')).toMatchObject({
    trials: 80,
    reward: expect.closeTo(mean(rewardsOf(trials))),
    flat: groups.filter((rewards) => new Set(rewards).size === 1).length / 10,
    failed: 1 / 80,
  });
  expect(index.tasks({ task: 'task-2' })).toEqual([{ task: 'task-2', scored: 7, solved: 1 }]);
});

test("an earlier release's index opens and finds forks, of which a tree takes the nearest and no namesake's", async () => {
  const [forked, dataDir] = [addForks(tempDir()), tempDir()];
  new TrialIndex(forked, dataDir, () => undefined).close();
  const file = listDir(join(dataDir, 'index')).find((name) => name.endsWith('.v1.db'));
  new Database(join(dataDir, 'index', file)).exec('DROP INDEX by_parent');
  const index = new TrialIndex(forked, dataDir, () => undefined);
  await index.reconcile();
  const [child] = index.forks('value-2', 9);
  expect([child.id, index.forks('root', 9).length]).toEqual(['child', 5]);

  const crowd = Array.from({ length: 400 }, (_, at) => ({ ...index.forks('root', 1)[0], id: `more-${at}` }));
  const families = new Families(forked, (id) => (id === 'root' ? crowd : index.forks(id, 9)));
  const family = await families.of(child);
  expect([family.is_partial, JSON.stringify(family).includes('grandchild')]).toEqual([true, true]);
  const older = await families.of({ ...child, submitted_at: '2020-01-01T00:00:00.000Z' });
  expect(older.root).toMatchObject({ id: 'value-2', status: 'deleted', is_shown: false });
  expect(
    await families.of({ ...child, fork_of: undefined, submitted_at: '2030-01-01T00:00:00.000Z' }),
  ).toBeUndefined();
});

test('a damaged index is made again', async () => {
  const dataDir = tempDir();
  (await indexIn(dataDir)).close();
  for (const file of listDir(join(dataDir, 'index')))
    writeFileSync(join(dataDir, 'index', file), 'junk'.repeat(999));
  expect((await indexIn(dataDir)).rows({}, -1)).toHaveLength(240);
});
