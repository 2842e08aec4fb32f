/** One trial, as lines for a terminal. */
import { listTurns } from '../core/checkpoints';
import type { Checkpoints, Credit, Move, PathList, TrialResult } from '../core/result';
import { entriesOf, textOf, type Entry } from '../core/trajectory';
import { asLoop, sequenceLabels } from '../core/turns';
import { megabytes, number, plural, problemOf, signed, table, turnsOf } from './text';

/** Programs log whole requests as one line of JSON. */
export const LONG_LINE = /^(.{200}).+/gm;

export type Excerpt = (text: string, prefix: string, maxLines: number) => string[];

export function excerpt(text: string, prefix: string, maxLines: number): string[] {
  const lines = text.trim() === '' ? [] : text.trimEnd().split('\n');
  const half = Math.floor(maxLines / 2);
  const kept =
    lines.length <= maxLines + 1
      ? lines
      : [...lines.slice(0, half), `… ${lines.length - 2 * half} more lines (--full)`, ...lines.slice(-half)];
  return kept.map((line) => prefix + line);
}

/** The first `inherited` turns are another trial's. */
export function turnLines(recorded: Entry[], cut: Excerpt, inherited = 0): string[] {
  const [entries, labels] = [asLoop(recorded), sequenceLabels(recorded)];
  let shownTurn: number | undefined;
  const [opening] = entriesOf(entries, 'messages');
  const turnsThatRan = new Set(
    entries.filter(({ type }) => type === 'command' || type === 'tool').map(({ turn }) => turn),
  );
  return entries.flatMap((entry) => {
    const lines: string[] = [];
    if (entry.type === 'reply') lines.push(...cut(textOf(entry.data.message), '  ', 8));
    // After the opening prompt, an answer in a turn that ran nothing is a correction.
    if (entry.type === 'messages' && entry !== opening && !turnsThatRan.has(entry.turn))
      lines.push(...entry.data.flatMap((message) => cut(textOf(message), '  ! ', 4)));
    if (entry.type === 'snapshot' && 'changed' in entry.data && entry.data.changed.length > 0)
      lines.push(...cut(entry.data.changed.join('\n'), '  changed: ', 6));
    if (entry.type === 'command') {
      const { command, output, stderr = '', returncode } = entry.data;
      lines.push(...cut(command, '  $ ', 30), ...cut(output + stderr, '    ', 10));
      if (returncode !== 0) lines.push(`    [${problemOf(entry.data)}]`);
    }
    if (entry.type === 'tool') {
      const { name, arguments: args, output, reward } = entry.data;
      lines.push(...cut(`${name} ${args}`, '  > ', 30), ...cut(output, '    ', 10));
      if (reward !== null) lines.push(`    [reward ${number(reward)}]`);
    }
    if (lines.length === 0 || entry.turn === shownTurn) return lines;
    shownTurn = entry.turn;
    const label = entry.turn < inherited ? 'inherited' : labels.get(entry.turn);
    return ['', `Turn ${entry.turn}${label === undefined ? '' : ` (${label})`}`, ...lines];
  });
}

const pathsText = ({ paths, paths_omitted }: PathList): string =>
  paths.join(', ') + (paths_omitted ? ` and ${paths_omitted} more` : '');

function creditLines({ status, why, selected, blocks, arrays }: Credit): string[] {
  const rows = blocks.map((block) => [
    `${block.idx}${block.idx === selected ? ' (selected)' : ''}`,
    turnsOf(block),
    block.reason,
    block.delta === null ? (block.why ?? '-') : signed(block.delta),
    pathsText(block),
  ]);
  const listing =
    rows.length > 0
      ? excerpt(table([['BLOCK', 'TURNS', 'REASON', 'DELTA', 'PATHS'], ...rows]), '  ', Infinity)
      : [];
  return [
    '',
    `Credit: ${status}${why === undefined ? '' : `, because ${why}`}`,
    ...listing,
    ...(arrays?.capped ? [`  The cap binds: the arrays are scaled by ${number(arrays.scale)}.`] : []),
  ];
}

function programLine({
  returncode,
  sequences,
  main_share,
  rewritten_replies,
}: NonNullable<TrialResult['program']>): string {
  const facts = [
    ...(returncode === null ? [] : [`exit ${returncode}`]),
    sequences === 1
      ? '1 sequence'
      : `${sequences} sequences, ${Math.round(100 * main_share)}% of the tokens in the main one`,
    `${rewritten_replies} of the replies rewritten`,
  ];
  return `Program: ${facts.join('; ')}`;
}

export function forkLine({ trial, turn, train_prefix }: NonNullable<TrialResult['fork_of']>): string {
  return `Forked from ${trial} at turn ${turn}${train_prefix ? ', and trains on the inherited turns too' : ''}`;
}

export function checkpointLines({ turns, exact, end, bytes, problems }: Checkpoints): string[] {
  const exactness = exact.length === turns.length ? 'all exact' : `exact: ${listTurns(exact) || 'none'}`;
  const facts = [
    turns.length > 0
      ? `turn${turns.length > 1 ? 's' : ''} ${listTurns(turns)} (${exactness})`
      : 'no turn has one',
    ...(end === null ? [] : [`the end (${end})`]),
    megabytes(bytes),
  ];
  return [
    `Checkpoints: ${facts.join('; ')}`,
    ...problems.map(({ turn, why }) => `  ${turn === null ? 'At the end' : `From turn ${turn}`}: ${why}`),
  ];
}

function moveLine({ from_host, cause, turn, dropped_turns, detail }: Move): string {
  const place =
    turn === null
      ? 'after the agent had ended'
      : `to turn ${turn}, dropping ${plural(dropped_turns, 'turn')}`;
  return `Moved from ${from_host} (${cause}) ${place}: ${detail}`;
}

export function verdictLines(result: TrialResult, verifierOutput: string, cut: Excerpt): string[] {
  const {
    reward,
    rewards,
    error,
    stop_detail,
    retries,
    timings,
    credit,
    test_changes: tests,
    program,
  } = result;
  return [
    '',
    `Verdict: ${reward === null ? 'no reward' : `reward ${number(reward)}`}${rewards ? `  ${JSON.stringify(rewards)}` : ''}`,
    ...(result.steps ?? []).map(
      (step) =>
        `  Step ${step.name}: ${step.not_run === null ? JSON.stringify(step.rewards) : `not run: ${step.not_run}`}`,
    ),
    ...cut(verifierOutput, '    ', 10),
    ...(stop_detail === null ? [] : [`The sandbox broke: ${stop_detail}`]),
    ...(program ? [programLine(program)] : []),
    ...(result.evidence === undefined ? [] : [`Evidence: ${result.evidence}`]),
    ...(result.no_patch === undefined ? [] : [`No patch: ${result.no_patch}`]),
    ...(result.patch_omits?.paths.length ? [`Left out of the patch: ${pathsText(result.patch_omits)}`] : []),
    ...(result.patch_omits?.rest_lost ? [`Only the patch was graded: ${result.patch_omits.rest_lost}`] : []),
    ...(tests?.paths.length
      ? [`Changed tests${tests.dropped ? ', not graded' : ''}: ${pathsText(tests)}`]
      : []),
    ...(result.abort_reason === undefined ? [] : [`Aborted: ${result.abort_reason}`]),
    ...(error ? [`Error (${error.kind}): ${error.message}`] : []),
    ...(credit ? creditLines(credit) : []),
    '',
    ...(result.checkpoints ? checkpointLines(result.checkpoints) : []),
    ...(result.moves ?? []).map(moveLine),
    ...retries.map(({ step, attempt, cause }) => `Retried ${step} (attempt ${attempt}): ${cause}`),
    `Seconds: ${Object.entries(timings)
      .map(([step, seconds]) => `${step} ${number(seconds)}`)
      .join(', ')}`,
  ];
}
