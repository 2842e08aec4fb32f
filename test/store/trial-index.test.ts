import { expect, test } from '@jest/globals';
import { writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { groupBy, mean, rewardsOf } from '../../core/scoreboard';
import { TrialIndex } from '../../store/trial-index';
import { listDir } from '../../system/files';
import { fillStore, MARKUP } from '../reports/store';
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

test('a damaged index is made again', async () => {
  const dataDir = tempDir();
  (await indexIn(dataDir)).close();
  for (const file of listDir(join(dataDir, 'index')))
    writeFileSync(join(dataDir, 'index', file), 'junk'.repeat(999));
  expect((await indexIn(dataDir)).rows({}, -1)).toHaveLength(240);
});
