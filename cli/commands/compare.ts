import { z } from 'zod';
import { compare } from '../../core/compare';
import type { TrialResult } from '../../core/result';
import { scoreboard } from '../../core/scoreboard';
import { select } from '../../reports/selection';
import { number, plural, signed, table } from '../../reports/text';
import { openStore } from '../../store/open';
import { parseFlags } from '../options/flag-values';
import { noteUnfinished } from '../options/selection';
import { readSettings } from '../options/settings';

function scoreOf(
  name: string,
  results: TrialResult[],
): { name: string; trials: number; scored: number; mean_reward: number | null } {
  const { trials, scored, mean_reward } = scoreboard(results);
  return { name, trials, scored, mean_reward };
}

export async function main([first = '', second = '']: string[], flags: unknown): Promise<number> {
  const { json } = parseFlags(z.object({ json: z.boolean().default(false) }), flags);
  const store = await openStore(readSettings(flags, { waiting: false }).trialsDir);
  const resultsOf = async (name: string): Promise<TrialResult[]> => {
    const selection = await select(store, [name], { label: {}, all: false });
    noteUnfinished(selection);
    return selection.results;
  };
  const [inA, inB] = [await resultsOf(first), await resultsOf(second)];
  const [a, b, comparison] = [scoreOf(first, inA), scoreOf(second, inB), compare(inA, inB)];
  if (json) {
    console.log(JSON.stringify({ a, b, ...comparison }, null, 2));
    return 0;
  }
  const { tasks, difference, interval, changed, only_a, only_b } = comparison;
  const scores = [a, b].map((run) => [run.name, `${run.scored} of ${run.trials}`, number(run.mean_reward)]);
  const bounds = interval
    ? `95% interval ${signed(interval[0])} to ${signed(interval[1])}`
    : 'one task gives no interval';
  const changes = changed.map((task) => [task.task, number(task.a), number(task.b), signed(task.b - task.a)]);
  const lines = [
    table([['RUN', 'SCORED', 'MEAN REWARD'], ...scores]),
    '',
    difference === null
      ? 'No task is scored in both.'
      : `${second} against ${first}, over ${plural(tasks, 'task')}: ${signed(difference)} (${bounds})`,
    ...(only_a + only_b > 0
      ? [`Left out: ${plural(only_a, 'task')} scored only in ${first}, and ${only_b} only in ${second}.`]
      : []),
    ...(changes.length > 0 ? ['', table([['TASK', first, second, 'CHANGE'], ...changes])] : []),
  ];
  console.log(lines.join('\n'));
  return 0;
}
