/** The side panel that shows one trial. */
import { selectedBlock } from '../../core/credit/arrays';
import type { Credit, Move, PendingTrial, Trial, TrialResult } from '../../core/result';
import { causeOf } from '../../core/scoreboard';
import type { TrialDetail, TrialRow } from '../data';
import { cells, h, table, type Child } from './dom';
import { counted, decimal, outcomeOf, signed, toneOf, whole } from './format';
import { familyView } from './forks';
import { square } from './lists';
import { go } from './state';
import { trialTime } from './time';
import { excerpt, fileView, folded, turnId, turnView } from './turns';

const MAX_SIBLINGS = 64;
/** Files after these start closed. */
const OPEN_FILES = 8;

const jumpTo = (id: string) => (): void => document.getElementById(id)?.scrollIntoView({ block: 'start' });

const part = (id: string, title: string, ...children: Child[]): HTMLElement =>
  h('section', { id }, h('h3', '', title), ...children);

function creditPart({ status, why, selected, blocks }: Credit): HTMLElement {
  const rows = blocks.map(
    ({ idx, start_step: start, end_step: end, reason, delta, paths, paths_omitted }) => {
      const turns = h(
        'button',
        { className: 'link', onclick: jumpTo(turnId(start)) },
        start === end ? `turn ${start}` : `turns ${start}–${end}`,
      );
      const files = paths.join(', ') + (paths_omitted ? ` and ${paths_omitted} more` : '');
      const row = cells(turns, h('code', '', files), reason, signed(delta));
      return h('tr', idx === selected ? 'credited' : '', ...row);
    },
  );
  const meaning = {
    ok: 'What the verdict loses when that block alone is taken out.',
    no_eligible_block: 'No block could be taken out by itself.',
    unavailable: `Unavailable, because ${why ?? 'of an unknown fault'}`,
  }[status];
  return part(
    'credit',
    'Edit credit',
    h('p', 'note', meaning),
    rows.length > 0 && table('blocks', ['Block', 'Files', 'Eligible', 'Worth'], rows),
  );
}

function movesPart(moves: Move[]): HTMLElement {
  const rows = moves.map(({ from_host, cause, detail, turn, dropped_turns }) => {
    const at =
      turn === null
        ? 'after the agent'
        : h('button', { className: 'link', onclick: jumpTo(turnId(turn)) }, `turn ${turn}`);
    return h('tr', '', ...cells(from_host, `${cause}: ${detail}`, at, whole(dropped_turns)));
  });
  return part('moves', 'Moves', table('blocks', ['From host', 'Because', 'Went on', 'Turns dropped'], rows));
}

function alerts({ error, stop_detail, retries, test_changes: tests }: TrialResult): Child[] {
  return [
    error && h('pre', 'alert failed', `${error.kind}: ${error.message}`),
    stop_detail && h('pre', 'alert', `The sandbox broke: ${stop_detail}`),
    !!tests?.paths.length &&
      h(
        'pre',
        'alert',
        `Changed tests${tests.dropped ? ', which were not graded' : ''}: ${tests.paths.join(', ')}`,
      ),
    excerpt(
      retries.map(({ step, attempt, cause }) => `Retried ${step} (attempt ${attempt}): ${cause}`).join('\n'),
      'alert',
    ),
  ];
}

function factsOf({
  turns,
  usage,
  rewards,
  reward,
  weight_versions: weights,
  labels,
  steps = [],
}: TrialResult): HTMLElement {
  const named = Object.entries(rewards ?? {});
  const facts = [
    counted(turns, 'turn'),
    typeof usage?.completion_tokens === 'number' && `${whole(usage.completion_tokens)} tokens out`,
    weights && `weights ${weights.min}${weights.max === weights.min ? '' : ` to ${weights.max}`}`,
    ...(named.length > 1 || reward === null
      ? named.map(([name, value]) => `verdict ${name} ${decimal(value)}`)
      : []),
    ...steps.map((step) => `step ${step.name}: ${step.not_run ?? JSON.stringify(step.rewards)}`),
    ...Object.entries(labels).map(([key, value]) => `${key}=${value}`),
  ];
  return h('p', 'chips', ...facts.map((fact) => fact && h('span', 'tag', fact)));
}

export const verdictTag = (trial: Trial): HTMLElement =>
  h('span', `verdict ${toneOf(trial)}`, outcomeOf(trial));

function progressPart({ progress }: PendingTrial): HTMLElement {
  if (!progress) return h('p', 'note', 'Waiting for a slot.');
  const { doing, since, command = '', waiting, last_error } = progress;
  const heading = h('h4', '', `Now: ${doing}, since ${new Date(since).toLocaleTimeString()}`);
  return h(
    'div',
    'turn now',
    heading,
    excerpt(command, 'command'),
    excerpt(waiting ?? last_error ?? '', 'alert'),
  );
}

/** `step` moves through the listed trials. */
export function trialHeader(
  trial: Trial,
  group: TrialRow[],
  step: (by: number) => void,
  actions: Child[],
): HTMLElement {
  const button = (text: string, title: string, onclick: () => void): HTMLElement =>
    h('button', { title, ariaLabel: title, onclick }, text);
  const from = Math.max(group.findIndex(({ id }) => id === trial.id) - MAX_SIBLINGS / 2, 0);
  const siblings = group.slice(from, from + MAX_SIBLINGS).map((member) => square(member));
  const jumps = Object.entries({ turns: 'Turns', diff: 'Diff', verifier: 'Verifier' }).map(([id, title]) =>
    h('button', { className: 'link', onclick: jumpTo(id) }, title),
  );
  return h(
    'header',
    '',
    h(
      'div',
      'title',
      verdictTag(trial),
      h('h2', '', trial.id),
      button('←', 'Previous trial (←)', () => step(-1)),
      button('→', 'Next trial (→)', () => step(1)),
      button('✕', 'Close (Esc)', () => go({ trial: '' })),
    ),
    h(
      'nav',
      '',
      h(
        'span',
        'note',
        `${trial.task} · ${'finished_at' in trial ? causeOf(trial) : (trial.progress?.doing ?? 'waiting')}`,
      ),
      h('span', 'group', ...siblings),
      ...actions,
      h('span', 'jumps', ...jumps),
    ),
  );
}

/** Flat, so that a live trial's new turn redraws none of the earlier ones. */
export function trialBody({
  result,
  setup = [],
  turns,
  diff,
  verifier_output,
  log,
  notes,
  family,
  ...marks
}: TrialDetail): Child[] {
  const isFinal = 'finished_at' in result;
  const credit = isFinal ? result.credit : null;
  const credited = selectedBlock(credit);
  const none = (text: string): HTMLElement => h('p', 'note', text);
  const files = diff?.map((file, index) => fileView(file, credited, index < OPEN_FILES)) ?? [];
  return [
    setup.length > 0 && h('p', 'note', setup.join(' · ')),
    ...(isFinal ? [factsOf(result), ...alerts(result), trialTime(result)] : []),
    ...notes.map(none),
    family && part('forks', 'Forks', ...familyView(family, result.id)),
    isFinal && !!result.moves?.length && movesPart(result.moves),
    credit && creditPart(credit),
    h('h3', { id: 'turns' }, 'Turns'),
    ...(marks.checkpoints?.problems ?? []).map(({ turn, why }) =>
      none(`No exact checkpoint ${turn === null ? 'at the end' : `at turn ${turn}`}: ${why}`),
    ),
    ...turns.flatMap((turn) => turnView(turn, credited, marks)),
    isFinal ? turns.length === 0 && none('None to show.') : progressPart(result),
    !!log?.trim() && folded("The program's log", excerpt(log, 'output')),
    part(
      'diff',
      'Diff',
      ...files,
      files.length === 0 && none(diff ? 'No file changed.' : 'No patch to show.'),
    ),
    part('verifier', 'Verifier', excerpt(verifier_output, 'output') ?? none('No output to show.')),
  ];
}
