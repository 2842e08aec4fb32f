/** What checkpoints saved in a run. Cancelled trials are left out. */
import { targetOf } from '../plan';
import { lossesIn, type Course } from './check';
import type { Draw } from './engine';
import { keptDraws } from './tokens';

const sum = (values: number[]): number => values.reduce((total, value) => total + value, 0);
const tokensIn = (draws: Draw[]): number => sum(draws.map(({ sampled }) => sampled.length));
const percent = (part: number, whole: number): number => Math.round((1000 * part) / whole) / 10;

const keptBy = ({ trial, draws }: Course): number =>
  trial.tokens ? tokensIn(keptDraws(trial.tokens, draws)) : 0;

/** Without checkpoints, a trial ends at the first loss that moved it, and samples no more. Any other is taken to waste nothing. */
function withoutCheckpoints(course: Course): { kept: number; sampled: number } {
  const { trial, draws, hits } = course;
  const { status, moves = [] } = trial.result ?? {};
  if (status === 'scored' && moves.every(({ cause }) => cause === 'drained'))
    return { kept: keptBy(course), sampled: keptBy(course) };
  const lostAt = lossesIn(hits)[0]?.at ?? Infinity;
  return { kept: 0, sampled: tokensIn(draws.filter(({ at }) => at < lostAt)) };
}

export function figuresOf(all: Course[]): Record<string, number> {
  const courses = all.filter(({ trial }) => trial.result?.status !== 'aborted');
  const lossesOf = (target: string): number =>
    new Set(all.flatMap(({ hits }) => hits.flatMap(({ kind, at }) => (targetOf(kind) === target ? at : []))))
      .size;
  const moves = courses.flatMap(({ trial }) => trial.result?.moves ?? []);
  const movesFor = (cause: string): number => moves.filter((move) => move.cause === cause).length;
  const sampled = sum(courses.map(({ draws }) => tokensIn(draws)));
  const without = courses.map(withoutCheckpoints);
  const scored = courses.filter(({ trial }) => trial.result?.status === 'scored');
  return {
    'Lost hosts that held a trial': lossesOf('host'),
    'Lost sandboxes': lossesOf('sandbox'),
    'Trials that were hit while a verifier ran': courses.filter(({ hits }) =>
      hits.some((hit) => hit.wasVerifying),
    ).length,
    'Moves off a lost host': movesFor('host_lost'),
    'Moves after a lost sandbox': movesFor('sandbox_lost'),
    'Moves off a drained host': movesFor('drained'),
    'Moves after the agent had ended': moves.filter(({ turn }) => turn === null).length,
    'Trials scored': scored.length,
    'Trials scored after a move': scored.filter(({ trial }) => trial.result?.moves?.length).length,
    'Trials that would have been scored without checkpoints': without.filter(({ kept }) => kept > 0).length,
    'Tokens sampled': sampled,
    'Tokens kept (%)': percent(sum(courses.map(keptBy)), sampled),
    'Tokens that would have been kept without checkpoints (%)': percent(
      sum(without.map(({ kept }) => kept)),
      sum(without.map((each) => each.sampled)),
    ),
  };
}
