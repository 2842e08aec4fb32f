/** A training run, step by step, and the tasks that teach it nothing. */
import type { StepRow, TaskTally } from '../../../core/rows';
import { cells, growing, h, table, type Child } from '../dom';
import { compact, counted, decimal, percent, whole } from '../format';
import { readState } from '../state';
import { empty, link, panel } from './parts';

const [WIDTH, HEIGHT, MARGIN] = [400, 120, 6];
/** Beyond this, points would hide the line. */
const MAX_DOTS = 120;

const MEASURES: [key: Exclude<keyof StepRow, 'step'>, title: string, format: (value: number) => string][] = [
  ['reward', 'Mean reward', decimal],
  ['solved', 'Solve rate', percent],
  ['turns', 'Turns a trial', compact],
  ['tokens', 'Completion tokens a trial', compact],
  ['flat', 'Groups without variance', percent],
  ['failed', 'Failed trials', percent],
];

function svg(
  tag: string,
  attributes: Record<string, string | number>,
  ...children: (Node | string)[]
): SVGElement {
  const element = document.createElementNS('http://www.w3.org/2000/svg', tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, String(value));
  element.append(...children);
  return element;
}

function chart(rows: StepRow[], [key, title, format]: (typeof MEASURES)[number]): HTMLElement {
  const known = rows.flatMap((row, index) =>
    row[key] === null ? [] : { step: row.step, value: row[key], index },
  );
  const values = known.map(({ value }) => value);
  const [low, high] = [Math.min(0, ...values), Math.max(...values, 0) || 1];
  const points = known.map(({ step, value, index }) => ({
    x: MARGIN + (WIDTH - 2 * MARGIN) * (rows.length > 1 ? index / (rows.length - 1) : 0.5),
    y: HEIGHT - MARGIN - ((HEIGHT - 2 * MARGIN) * (value - low)) / (high - low),
    label: `${step}: ${format(value)}`,
  }));
  const plot = svg(
    'svg',
    { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: 'img', 'aria-label': title },
    ...[MARGIN, HEIGHT - MARGIN].map((y) => svg('line', { x1: 0, x2: WIDTH, y1: y, y2: y })),
    svg('polyline', { points: points.map(({ x, y }) => `${x},${y}`).join(' ') }),
    ...points.map(({ x, y, label }) =>
      svg(
        'circle',
        { cx: x, cy: y, r: 3, opacity: Number(points.length <= MAX_DOTS) },
        svg('title', {}, label),
      ),
    ),
  );
  const latest = values.at(-1);
  return h(
    'section',
    'panel chart',
    h('h2', '', title, h('span', 'latest', latest === undefined ? '–' : format(latest))),
    h('div', 'scale note', h('span', '', format(high)), h('span', '', format(low))),
    plot,
    h('div', 'steps note', h('span', '', rows[0]?.step), h('span', '', rows.at(-1)?.step)),
  );
}

export function trainingView({ by, steps }: { by: string; steps: StepRow[] }): Child[] {
  const choices = Object.entries({ step: 'By step label', weights: 'By weight version' }).map(([key, text]) =>
    Object.assign(link({ by: key }, text), { ariaCurrent: String(key === by) }),
  );
  const nav = h('nav', 'tabs', ...choices);
  if (steps.length === 0)
    return [
      nav,
      empty(
        by === 'step' ? 'No finished trial has a "step" label.' : 'No finished trial has a weight version.',
      ),
    ];
  const collator = new Intl.Collator('en', { numeric: true });
  const rows = steps.toSorted((a, b) => collator.compare(a.step, b.step));
  const figures = table(
    'figures',
    [by === 'step' ? 'Step' : 'Weights', 'Trials', ...MEASURES.map(([, title]) => title)],
    [],
  );
  const row = (step: StepRow): HTMLElement => {
    const name =
      by === 'step'
        ? link({ page: 'results', filter: `${readState().filter} step=${step.step}`.trim() }, step.step)
        : step.step;
    return h(
      'tr',
      '',
      ...cells(
        name,
        whole(step.trials),
        ...MEASURES.map(([key, , format]) => (step[key] === null ? '–' : format(step[key]))),
      ),
    );
  };
  const end = growing(figures.lastElementChild ?? figures, rows.toReversed(), row);
  return [
    nav,
    h('div', 'charts', ...MEASURES.map((measure) => chart(rows, measure))),
    panel('steps', 'Latest first', figures, end),
  ];
}

export function tasksView(tasks: TaskTally[]): Child[] {
  if (tasks.length === 0) return [empty('No trial has been scored.')];
  const list = (id: string, title: string, fits: (task: TaskTally) => boolean): HTMLElement => {
    const found = tasks.filter(fits).sort((a, b) => b.scored - a.scored);
    const element = table('', ['Task', 'Scored trials'], []);
    const row = ({ task, scored }: TaskTally): HTMLElement =>
      h('tr', '', ...cells(link({ page: 'results', filter: `task:${task}` }, task), whole(scored)));
    const end = growing(element.lastElementChild ?? element, found, row);
    return panel(
      id,
      `${title}: ${whole(found.length)} of ${counted(tasks.length, 'task')}`,
      ...(found.length > 0 ? [element, end] : [empty('None.')]),
    );
  };
  const never = list('never', 'Never solved', ({ solved }) => solved === 0);
  return [
    h(
      'div',
      'panels',
      never,
      list('always', 'Always solved', ({ solved, scored }) => solved === scored),
    ),
  ];
}
