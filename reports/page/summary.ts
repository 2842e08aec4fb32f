/** The top of the page: the same figures that `trialflow run` prints. */
import {
  groupBy,
  groupOf,
  mean,
  rewardsOf,
  scoreboard,
  sum,
  type Outcome,
  type Scoreboard,
} from '../../core/scoreboard';
import type { TrialRow } from '../data';
import { bar, cells, h, segment, table, type Child } from './dom';
import { compact, counted, decimal, duration, percent, whole } from './format';
import { go, type State } from './state';
import { timePanel } from './time';

const BINS = ['0', 'to 0.25', 'to 0.5', 'to 0.75', 'below 1', '1'];

export const tile = (label: string, value: string, note: Child): HTMLElement =>
  h('div', 'tile', h('div', 'label', label), h('div', 'value', value), h('div', 'note', note));

function wallSeconds(trials: TrialRow[]): number {
  const first = trials.reduce((time, trial) => Math.min(time, Date.parse(trial.submitted_at)), Infinity);
  const last = trials.reduce((time, trial) => Math.max(time, Date.parse(trial.finished_at)), 0);
  return (last - first) / 1000;
}

function passTile({ pass_at_k, groups }: Scoreboard): HTMLElement {
  const [first, ...more] = pass_at_k;
  const rates = more.map(({ k, value, groups: counting }) => {
    const title = `Over the ${counted(counting, 'group')} with ${k} or more scored trials`;
    return h(
      'span',
      { title },
      `@${k} ${percent(value)}${counting < groups ? ` (${counted(counting, 'group')})` : ''}`,
    );
  });
  return tile(
    'pass@1',
    first ? percent(first.value) : '–',
    rates.length > 0 ? h('span', 'rates', ...rates) : 'a pass is a reward of 1',
  );
}

function tiles(trials: TrialRow[], board: Scoreboard): HTMLElement {
  const unscored = board.trials - board.scored;
  const seconds = wallSeconds(trials);
  const prompt = sum(trials.map((trial) => trial.prompt_tokens ?? 0));
  const completion = sum(trials.map((trial) => trial.completion_tokens ?? 0));
  return h(
    'section',
    'tiles',
    tile('Mean reward', decimal(board.mean_reward), `over ${counted(board.scored, 'scored trial')}`),
    passTile(board),
    tile(
      'Groups with a gradient',
      percent(board.groups_with_variance / board.groups),
      `rewards differ in ${whole(board.groups_with_variance)} of ${whole(board.groups)}`,
    ),
    tile(
      'Without a reward',
      whole(unscored),
      `${percent(unscored / board.trials)} of ${counted(board.trials, 'trial')}`,
    ),
    completion > 0 && tile('Completion tokens', compact(completion), `after ${compact(prompt)} in prompts`),
    tile(
      'Wall time',
      duration(seconds),
      seconds > 0 && `${decimal(+((60 * board.trials) / seconds).toPrecision(3))} trials a minute`,
    ),
  );
}

function outcomeRow(
  { status, cause, trials, mean_reward }: Outcome,
  total: number,
  state: State,
): HTMLElement {
  const isChosen = state.cause === cause;
  const onclick = (): void => go({ cause: isChosen ? '' : cause });
  const name = h('button', { className: 'link', ariaPressed: String(isChosen) }, cause);
  const share = bar(segment(status, trials / total, percent(trials / total)));
  const row = cells(name, h('span', `status ${status}`, status), share, whole(trials), decimal(mean_reward));
  return h('tr', { className: isChosen ? 'chosen' : '', onclick }, ...row);
}

/** How hard the tasks are for this policy: the ends give no gradient. Rewards outside 0 to 1 count as those ends. */
function difficulty(trials: TrialRow[]): HTMLElement {
  const means = [...groupBy(trials, groupOf).values()].flatMap((members) => mean(rewardsOf(members)) ?? []);
  const binOf = (value: number): number =>
    value <= 0 ? 0 : value >= 1 ? BINS.length - 1 : Math.ceil(4 * value);
  const counts = BINS.map((_, bin) => means.filter((value) => binOf(value) === bin).length);
  const columns = counts.map((count, bin) => {
    const column = h('span', `column ${bin === 0 ? 'miss' : bin === BINS.length - 1 ? 'pass' : 'partial'}`);
    column.style.height = `${(44 * count) / Math.max(...counts, 1)}px`;
    return h('div', '', whole(count), column, h('span', 'note', BINS[bin]));
  });
  return h('div', '', h('h2', '', 'Groups by mean reward'), h('div', 'histogram', ...columns));
}

export function summary(trials: TrialRow[], state: State): HTMLElement[] {
  if (trials.length === 0) return [];
  const board = scoreboard(trials);
  const rows = board.outcomes.map((outcome) => outcomeRow(outcome, board.trials, state));
  const outcomes = h(
    'section',
    { className: 'panel', id: 'outcomes' },
    h('h2', '', 'Outcomes by cause'),
    table('figures clickable', ['Cause', 'Status', '', 'Trials', 'Mean reward'], rows),
    h('p', 'note', 'Click a cause to list its trials. Only scored trials count in a mean.'),
    difficulty(trials),
  );
  return [tiles(trials, board), h('div', 'panels', outcomes, timePanel(trials))];
}
