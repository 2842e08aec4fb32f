/** Two runs, task by task. Pairing takes out how hard each task is, which is most of the noise. */
import { groupBy, mean, rewardsOf, sum, type Scored } from './scoreboard';

export interface Comparison {
  /** The tasks with a scored trial in both. */
  tasks: number;
  /** The mean over those of B's mean reward less A's. */
  difference: number | null;
  /** Student's 95% interval. Null for fewer than two tasks. */
  interval: [number, number] | null;
  /** The largest loss first. */
  changed: { task: string; a: number; b: number }[];
  only_a: number;
  only_b: number;
}

/** The 97.5th percentile of Student's t, from 1 degree of freedom. */
const T_TABLE = [12.706, 4.303, 3.182, 2.776, 2.571, 2.447, 2.365, 2.306, 2.262, 2.228];

/** Beyond the table, Fisher's expansion is within 0.001. */
const tFor = (freedom: number): number =>
  T_TABLE[freedom - 1] ?? 1.96 + 2.372 / freedom + 2.822 / freedom ** 2 + 2.556 / freedom ** 3;

function meansByTask(trials: Scored[]): Map<string, number> {
  const scored = trials.filter(({ reward }) => reward !== null);
  return new Map(
    [...groupBy(scored, ({ task }) => task)].map(([task, own]) => [task, mean(rewardsOf(own)) ?? 0]),
  );
}

export function compare(first: Scored[], second: Scored[]): Comparison {
  const [inA, inB] = [meansByTask(first), meansByTask(second)];
  const pairs = [...inA].flatMap(([task, a]) => {
    const b = inB.get(task);
    return b === undefined ? [] : { task, a, b };
  });
  const difference = mean(pairs.map(({ a, b }) => b - a));
  const { length } = pairs;
  const variance = sum(pairs.map(({ a, b }) => (b - a - (difference ?? 0)) ** 2)) / (length - 1);
  const margin = tFor(length - 1) * Math.sqrt(variance / length);
  return {
    tasks: length,
    difference,
    interval: difference !== null && length > 1 ? [difference - margin, difference + margin] : null,
    changed: pairs.filter(({ a, b }) => Math.abs(b - a) > 1e-9).sort((x, y) => x.b - x.a - (y.b - y.a)),
    only_a: inA.size - length,
    only_b: inB.size - length,
  };
}
