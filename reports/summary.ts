import type { TrialResult } from '../core/result';
import { scoreboard, sum, type Scoreboard } from '../core/scoreboard';
import { isOfCheck } from '../core/soundness';
import { number, plain, table, trialTable } from './text';

/** Beyond this, the lines of progress have to do. */
const MAX_LISTED_TRIALS = 100;
const MAX_NOTES = 20;

function totals({ trials, scored, mean_reward, pass_at_k, groups, outcomes }: Scoreboard): string[] {
  const rates = pass_at_k.map(
    (pass) =>
      `pass@${pass.k} ${number(pass.value)}${pass.groups < groups ? ` (${pass.groups} of ${groups} groups)` : ''}`,
  );
  const rows = outcomes.map((outcome) => [
    outcome.status,
    outcome.cause,
    String(outcome.trials),
    number(outcome.mean_reward),
  ]);
  return [
    ...(trials > 1 ? [table([['OUTCOME', 'CAUSE', 'TRIALS', 'MEAN REWARD'], ...rows]), ''] : []),
    `${scored} of ${trials} scored${mean_reward === null ? '' : `, mean reward ${number(mean_reward)}`}`,
    ...(trials > 1 && rates.length > 0 ? [rates.join(', ')] : []),
  ];
}

export function printSummary(results: TrialResult[], print: (text: string) => void): void {
  if (results.length === 0) return;
  const listing = results.length <= MAX_LISTED_TRIALS ? [trialTable(results), ''] : [];
  const [prompt, completion] = (['prompt_tokens', 'completion_tokens'] as const).map((key) =>
    sum(results.map(({ usage }) => usage?.[key] ?? 0)).toLocaleString('en'),
  );
  const tokens =
    completion === '0' ? [] : [`${prompt ?? ''} prompt tokens, ${completion ?? ''} completion tokens`];
  // Half of a check's trials are meant to fail.
  const board = { ...scoreboard(results), ...(results.some(isOfCheck) && { pass_at_k: [] }) };
  print(['', ...listing, ...totals(board), ...tokens].join('\n'));
  // Trials that fail for one reason get one message.
  const notes = new Set(
    results.flatMap(({ task, error, credit }) => [
      ...(error ? [`${task}: ${error.message}`] : []),
      ...(credit?.why === undefined ? [] : [`${task}: no credit, because ${credit.why}`]),
    ]),
  );
  for (const note of [...notes].slice(0, MAX_NOTES)) console.error(plain(note));
  if (notes.size > MAX_NOTES)
    console.error(`… and ${notes.size - MAX_NOTES} more. "trialflow report" has them all.`);
}
