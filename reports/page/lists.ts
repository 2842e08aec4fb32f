/** Rewards by task and group, and the table of trials. */
import { causeOf, groupBy, groupOf, mean, passes, rewardsOf } from '../../core/scoreboard';
import type { TrialRow } from '../data';
import { bar, cells, growing, h, segment, table, type Child } from './dom';
import { decimal, duration, signed, toneOf, verdictOf, whole } from './format';
import { go, type State } from './state';
import { slotSeconds } from './time';

/** Of one task. The table of trials has the rest. */
const MAX_SQUARES = 240;

export interface Listing {
  elements: Child[];
  /** The listed trials, which the arrow keys step through. */
  order: TrialRow[];
}

/** Each judges a trial, given the rewards of its group. */
export const FILTERS: Record<string, (trial: TrialRow, rewards: number[]) => boolean> = {
  'mixed groups': (_, rewards) => new Set(rewards).size > 1,
  'always solved': (_, rewards) => rewards.length > 0 && rewards.every(passes),
  'never solved': (_, rewards) => rewards.length > 0 && !rewards.some(passes),
  'no reward': ({ reward }) => reward === null,
  'credited edit': ({ delta }) => delta !== null && delta !== 0,
  'changed tests': ({ changed_tests }) => changed_tests,
};

export function filtered(trials: TrialRow[], { cause, show }: Pick<State, 'cause' | 'show'>): TrialRow[] {
  const fits = Object.hasOwn(FILTERS, show) ? FILTERS[show] : undefined;
  const rewards = new Map(
    [...groupBy(trials, groupOf)].map(([group, members]) => [group, rewardsOf(members)]),
  );
  return trials.filter(
    (trial) =>
      (cause === '' || causeOf(trial) === cause) && (!fits || fits(trial, rewards.get(groupOf(trial)) ?? [])),
  );
}

export function square(trial: TrialRow, className = ''): HTMLElement {
  const title = `${trial.id}: ${verdictOf(trial)}`;
  const onclick = (): void => go({ trial: trial.id });
  const element = h('button', {
    className: `square ${toneOf(trial)} ${className}`,
    title,
    ariaLabel: title,
    onclick,
  });
  element.dataset.trial = trial.id;
  return element;
}

type Columns<T> = Record<string, (item: T) => string | number | null>;

const collator = new Intl.Collator('en', { numeric: true });

/** `sort` is a column's name, with "-" before it for descending. What has no value comes last either way. */
function sorted<T>(items: T[], columns: Columns<T>, sort: string): T[] {
  const valueOf = Object.entries(columns).find(([name]) => name === sort.replace(/^-/, ''))?.[1];
  if (!valueOf) return items;
  const direction = sort.startsWith('-') ? -1 : 1;
  return items
    .map((item) => ({ item, value: valueOf(item) }))
    .sort(({ value: a }, { value: b }) => {
      if (a === null || b === null) return Number(a === null) - Number(b === null);
      return (
        direction *
        (typeof a === 'number' && typeof b === 'number' ? a - b : collator.compare(String(a), String(b)))
      );
    })
    .map(({ item }) => item);
}

function sortable<T>(
  className: string,
  columns: Columns<T>,
  sort: string,
  items: T[],
  draw: (item: T) => HTMLElement,
): Child[] {
  const headings = Object.keys(columns).map((name) => {
    const arrow = sort === name ? ' ↑' : sort === `-${name}` ? ' ↓' : '';
    return h(
      'button',
      { className: 'link', onclick: () => go({ sort: sort === name ? `-${name}` : name }) },
      name + arrow,
    );
  });
  const element = table(className, headings, []);
  return [element, growing(element.lastElementChild ?? element, items, draw)];
}

interface TaskRow {
  task: string;
  trials: TrialRow[];
}

const TASK_COLUMNS: Columns<TaskRow> = {
  Task: ({ task }) => task,
  'Mean reward': ({ trials }) => mean(rewardsOf(trials)),
  Passed: ({ trials }) => rewardsOf(trials).filter(passes).length,
  'Mean turns': ({ trials }) => mean(trials.map(({ turns }) => turns)),
  'Mean time': ({ trials }) => mean(trials.map(slotSeconds)),
  Groups: ({ trials }) => groupBy(trials, groupOf).size,
};

function taskRow({ task, trials }: TaskRow, listed: Set<TrialRow>): HTMLElement {
  const rewards = rewardsOf(trials);
  const groups = [...groupBy(trials.slice(0, MAX_SQUARES), groupOf).values()].map((members) =>
    h('span', 'group', ...members.map((trial) => square(trial, listed.has(trial) ? '' : 'faded'))),
  );
  const onclick = (): void => go({ search: task, view: 'trials', sort: '' });
  const more =
    trials.length > MAX_SQUARES &&
    h('button', { className: 'link', onclick }, `${whole(trials.length - MAX_SQUARES)} more`);
  const row = cells(
    h('button', { className: 'link', onclick }, task),
    h('span', 'mean', bar(segment('pass', mean(rewards) ?? 0)), decimal(mean(rewards))),
    `${rewards.filter(passes).length} of ${rewards.length}`,
    (mean(trials.map(({ turns }) => turns)) ?? 0).toFixed(1),
    duration(mean(trials.map(slotSeconds)) ?? 0),
    h('span', 'groups', ...groups, more),
  );
  return h('tr', '', ...row);
}

/** A task's figures cover all its trials. Those that the filters leave out are faded. */
export function taskList(trials: TrialRow[], listed: Set<TrialRow>, sort: string): Listing {
  const tasks = [...groupBy(trials, ({ task }) => task)]
    .map(([task, members]) => ({ task, trials: [...groupBy(members, groupOf).values()].flat() }))
    .filter((task) => task.trials.some((trial) => listed.has(trial)));
  const rows = sorted(tasks, TASK_COLUMNS, sort);
  return {
    elements: sortable('tasks', TASK_COLUMNS, sort, rows, (row) => taskRow(row, listed)),
    order: rows.flatMap((row) => row.trials).filter((trial) => listed.has(trial)),
  };
}

const TRIAL_COLUMNS: Columns<TrialRow> = {
  Trial: ({ id }) => id,
  Task: ({ task }) => task,
  Cause: causeOf,
  Reward: ({ reward }) => reward,
  Turns: ({ turns }) => turns,
  'Tokens out': ({ completion_tokens }) => completion_tokens,
  Time: slotSeconds,
  'Edit credit': ({ delta }) => delta,
};

function trialRow(trial: TrialRow): HTMLElement {
  const { id, task, reward, turns, completion_tokens: tokens, delta, error } = trial;
  const row = cells(
    h('button', 'link', h('i', `swatch ${toneOf(trial)}`), id),
    task,
    h('span', { title: error?.message ?? '' }, causeOf(trial)),
    decimal(reward),
    whole(turns),
    tokens === null ? '–' : whole(tokens),
    duration(slotSeconds(trial)),
    signed(delta),
  );
  const element = h('tr', { onclick: () => go({ trial: id }) }, ...row);
  element.dataset.trial = id;
  return element;
}

export function trialList(trials: TrialRow[], sort: string): Listing {
  const order = sorted(trials, TRIAL_COLUMNS, sort);
  return { elements: sortable('trials clickable', TRIAL_COLUMNS, sort, order, trialRow), order };
}
