/** The invariants of a trial that may move, judged from the engine's log, the ledger and the harness's list of what it hit. */
import { isDeepStrictEqual } from 'node:util';
import { CHECKPOINT_DEFAULTS } from '../../../core/request';
import type { TrialResult } from '../../../core/result';
import { checkCommands, ledgersIn, READING_MS, type Finding } from '../check';
import type { Hit } from '../inject';
import type { Observed } from '../load';
import { marksIn, TURNS } from '../task';
import type { Draw } from './engine';
import { ANSWER_TURN, endsInexact, hasProcessAt, termsOf, type Variant } from './task';
import { keptDraws, wrongFields } from './tokens';

/** All that is known of one trial. */
export interface Course {
  trial: Observed<Variant>;
  draws: Draw[];
  hits: Hit[];
}

const failing = (what: Finding['what'], holds: boolean, detail: unknown): Finding[] =>
  holds ? [] : [{ what, detail: typeof detail === 'string' ? detail : JSON.stringify(detail) }];

const describe = ({ turn, worker, at }: Draw): string =>
  `turn ${turn}, by ${worker} at ${new Date(at).toISOString()}`;

export const lossesIn = (hits: Hit[]): Hit[] => hits.filter(({ kind }) => kind !== 'drain-move');

const endOf = ({ result }: Observed): number =>
  result ? Date.parse(result.finished_at) + READING_MS : Infinity;

/** The freeze that this call woke from, if the trial had ended or gone on elsewhere by then. Only a later fault could bring it back. */
function freezeBefore(draw: Draw, { trial, draws, hits }: Course): Hit | undefined {
  const hit = hits.findLast(({ woke }) => woke?.worker === draw.worker && woke.at <= draw.at);
  if (!hit || draw.at > endOf(trial)) return hit;
  const isBetween = ({ at }: { at: number }): boolean => hit.at < at && at < draw.at;
  const hadLeft = draws.some((other) => other.worker !== draw.worker && isBetween(other));
  return hadLeft && !hits.some(isBetween) ? hit : undefined;
}

/** A host that wakes may send the one call that it had begun. */
function checkFencing(course: Course, stale: Draw[]): Finding[] {
  return stale.map((draw, index) => {
    const isFirst = !stale
      .slice(0, index)
      .some((other) => freezeBefore(other, course) === freezeBefore(draw, course));
    return { what: isFirst ? 'calls_in_flight' : 'unfenced_calls', detail: describe(draw) };
  });
}

/** Each return to an earlier turn takes a fault, and goes no further than the checkpoint that was stored by then. */
function checkDraws({ trial, draws, hits }: Course): Finding[] {
  let returns = 0;
  return draws.flatMap((draw, index) => {
    const previous = draws[index - 1];
    const before = hits.filter(({ at }) => at < draw.at);
    const goesBack =
      previous !== undefined && draw.turn < previous.turn + Number(previous.sample !== undefined);
    const commands = marksIn(JSON.stringify(draw.messages.filter(({ role }) => role === 'assistant')));
    const detail = describe(draw);
    return [
      ...failing('calls_after_result', draw.at <= endOf(trial), detail),
      ...failing('turns_sampled_twice', !goesBack || ++returns <= before.length, detail),
      ...failing('second_tries', !before.some(({ wasVerifying }) => wasVerifying), detail),
      ...failing(
        'wrong_checkpoints',
        before.every(({ storedTurn = 0 }) => draw.turn >= storedTurn),
        `it went back to ${detail}`,
      ),
      ...failing(
        'wrong_messages',
        isDeepStrictEqual(ledgersIn(draw.messages).at(-1) ?? [], commands),
        `the ledger is not its commands' at ${detail}`,
      ),
    ];
  });
}

/** A reason counts only if the harness's own record bears it out. */
function checkNull({ trial: { variant }, draws, hits }: Course, { error, status }: TrialResult): Finding {
  const { max_moves, max_dropped_turns } = { ...CHECKPOINT_DEFAULTS, ...termsOf(variant).checkpoints };
  const [losses, replies] = [lossesIn(hits), draws.filter(({ sample }) => sample !== undefined)];
  const reasons: [Finding['what'], string, boolean][] = [
    [
      'lost_inexact',
      'end has no exact checkpoint',
      endsInexact(variant) && replies.at(-1)?.turn === TURNS - 1,
    ],
    ['lost_to_max_moves', 'max_moves', losses.length > max_moves],
    [
      'lost_to_max_dropped_turns',
      'max_dropped_turns',
      replies.length - Math.max(...losses.map(({ storedTurn = 0 }) => storedTurn)) > max_dropped_turns,
    ],
  ];
  const reason = reasons.find(
    ([, words, holds]) => losses.length > 0 && holds && error?.message.includes(words),
  );
  return { what: reason?.[0] ?? 'trials_lost', detail: JSON.stringify(error ?? status) };
}

function checkScored({ trial, draws }: Course, result: TrialResult, reference: Observed): Finding[] {
  const kept = trial.tokens ? keptDraws(trial.tokens, draws) : [];
  // Choosing among a turn's draws would favour some. Only the last may count.
  const lastDraws = Array.from({ length: TURNS }, (_, turn) =>
    draws.findLast((draw) => draw.turn === turn && draw.sample !== undefined),
  );
  if (!trial.tokens || !isDeepStrictEqual(kept, lastDraws))
    return [
      { what: 'wrong_tokens', detail: `they hold the draws ${kept.map(({ sample }) => sample).join(', ')}` },
    ];

  const wrong = wrongFields(trial.tokens, kept);
  const reward = Number(kept[ANSWER_TURN]?.isRight);
  const sum = kept.reduce((total, { sample = 0 }) => total + sample, 0);
  const verdict = (of: TrialResult | undefined, scale: number): unknown[] => [
    of?.stop_reason,
    of?.turns,
    of?.credit?.status,
    of?.credit?.blocks.map(({ start_step, end_step, paths, delta }) => [
      start_step,
      end_step,
      paths,
      scale * (delta ?? NaN),
    ]),
  ];
  const got = [result.reward, result.rewards?.sum, ...verdict(result, 1)];
  const expected = [reward, sum, ...verdict(reference.result, reward)];
  const commands = marksIn(JSON.stringify(trial.messages?.filter(({ role }) => role === 'assistant') ?? []));
  return [
    ...failing('wrong_tokens', wrong.length === 0, wrong),
    ...failing('wrong_rewards', isDeepStrictEqual(got, expected), { got, expected }),
    ...failing(
      'wrong_messages',
      isDeepStrictEqual(
        commands,
        kept.map(({ turn, sample }) => ({ turn, sample })),
      ),
      'in its trajectory',
    ),
  ];
}

function checkOutcome(course: Course, reference: Observed): Finding[] {
  const { result, refusal, hit, mustAbort, variant } = course.trial;
  if (!result || refusal !== undefined)
    return [{ what: 'trials_lost', detail: refusal ?? 'no final result' }];
  const { status, reward, checkpoints } = result;
  const wronglyExact = checkpoints?.exact.filter((turn) => hasProcessAt(variant, turn)) ?? [];
  const isCancelled = status === 'aborted' && hit === 'trial-cancel';
  return [
    ...failing(
      'wrong_checkpoints',
      wronglyExact.length === 0,
      `a process ran at turns ${wronglyExact.join(', ')}`,
    ),
    ...failing(
      'wrong_rewards',
      status === 'scored' || reward === null,
      `it is ${status}, with a reward of ${reward}`,
    ),
    ...failing('cancels_ignored', !mustAbort || status === 'aborted', `it is ${status}`),
    ...(status === 'scored'
      ? checkScored(course, result, reference)
      : isCancelled
        ? []
        : [checkNull(course, result)]),
  ];
}

/** `reference` is a trial of the same variant that ran before the first fault, and gave the right answer. */
export function checkMoves(course: Course, reference: Observed): Finding[] {
  const { trial, draws } = course;
  const stale = draws.filter((draw) => freezeBefore(draw, course));
  const live = { ...course, draws: draws.filter((draw) => !stale.includes(draw)) };
  return [
    ...checkOutcome(live, reference),
    ...checkCommands(trial, [...draws.map(({ messages }) => messages), trial.messages ?? []]),
    ...checkDraws(live),
    ...checkFencing(course, stale),
  ].map((finding) => ({ ...finding, trial: trial.id }));
}
