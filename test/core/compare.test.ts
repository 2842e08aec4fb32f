import { expect, test } from '@jest/globals';
import { compare } from '../../core/compare';

const run = (rewards: Record<string, (number | null)[]>) =>
  Object.entries(rewards).flatMap(([task, own]) => own.map((reward) => ({ task, reward }))) as never;

test('tasks are paired, and a trial without a reward is no 0', () => {
  const a = run({ up: [0, 0], same: [1, null], down: [1, 1], half: [0, 1], failed: [1] });
  const b = run({ up: [1], same: [1], down: [0, 1], half: [1], failed: [null], new: [0] });
  expect(compare(a, b)).toEqual({
    tasks: 4,
    difference: 0.25,
    // The differences have a standard error of 0.3227, and t is 3.182.
    interval: [expect.closeTo(-0.777, 3), expect.closeTo(1.277, 3)],
    changed: [
      { task: 'down', a: 1, b: 0.5 },
      { task: 'half', a: 0.5, b: 1 },
      { task: 'up', a: 0, b: 1 },
    ],
    only_a: 1,
    only_b: 1,
  });
});

test('the interval follows t beyond its table, and one task has none', () => {
  const tasks = (reward) =>
    run(Object.fromEntries(Array.from({ length: 12 }, (_, n) => [`t${n}`, [reward(n)]])));
  expect(
    compare(
      tasks(() => 0),
      tasks((n) => n % 2),
    ).interval[1],
  ).toBeCloseTo(0.5 + 2.201 * Math.sqrt(0.25 / 11), 3);
  expect(compare(run({ a: [0] }), run({ a: [1] }))).toMatchObject({ difference: 1, interval: null });
});
