/** Where the time went. */
import { sum, type Scored } from '../../core/scoreboard';
import { bar, cells, h, segment, table } from './dom';
import { duration, percent } from './format';

type Timings = Partial<Scored['timings']>;

/** In a trial's order. The model and the commands are parts of the `agent` phase. */
const PARTS: [key: string, label: string, seconds: (timings: Timings) => number | undefined][] = [
  ['create', 'Create the sandbox', ({ create }) => create],
  ['model', 'Model', ({ model }) => model],
  ['commands', 'Commands', ({ commands }) => commands],
  [
    'loop',
    'Rest of the agent loop',
    ({ agent, model = 0, commands = 0 }) => agent && Math.max(agent - model - commands, 0),
  ],
  ['snapshot', 'Export the patch', ({ snapshot }) => snapshot],
  ['verify', 'Verify', ({ verify }) => verify],
  ['credit', 'Edit credit', ({ credit }) => credit],
  ['cleanup', 'Clean up', ({ cleanup }) => cleanup],
];

interface Part {
  key: string;
  label: string;
  /** One for each trial that had this part, in order. */
  seconds: number[];
}

function partOf(trials: Scored[], [key, label, secondsIn]: (typeof PARTS)[number]): Part {
  return {
    key,
    label,
    seconds: trials.flatMap(({ timings }) => secondsIn(timings) ?? []).sort((a, b) => a - b),
  };
}

const partsOf = (trials: Scored[]): Part[] =>
  PARTS.map((part) => partOf(trials, part)).filter(({ seconds }) => seconds.length > 0);

const totalOf = (parts: Part[]): number => sum(parts.map(({ seconds }) => sum(seconds)));

/** The time that a trial held its slot. */
export const slotSeconds = ({ timings }: Scored): number =>
  sum(PARTS.map(([, , secondsIn]) => secondsIn(timings) ?? 0));

const quantile = (sorted: number[], share: number): string =>
  duration(sorted[Math.ceil(share * sorted.length) - 1] ?? 0);
const keyed = ({ key, label }: Part): HTMLElement => h('span', '', h('i', `swatch ${key}`), label);

function timeBar(parts: Part[]): HTMLElement {
  const total = totalOf(parts);
  const segments = parts.map(({ key, label, seconds }) =>
    segment(key, sum(seconds) / total, `${label}: ${duration(sum(seconds))}`),
  );
  return h('div', 'timeline', bar(...segments));
}

export function trialTime(trial: Scored): HTMLElement {
  const parts = partsOf([trial]);
  const legend = parts.map((part) => h('span', '', keyed(part), ` ${duration(sum(part.seconds))}`));
  return h('div', '', timeBar(parts), h('div', 'legend', ...legend));
}

export function timePanel(trials: Scored[]): HTMLElement {
  const parts = partsOf(trials);
  const total = totalOf(parts);
  const row = (part: Part, share: string): HTMLElement =>
    h(
      'tr',
      '',
      ...cells(
        keyed(part),
        share,
        duration(sum(part.seconds)),
        quantile(part.seconds, 0.5),
        quantile(part.seconds, 0.95),
      ),
    );
  const queue = partOf(trials, ['queue', 'Queued, without a slot', ({ queue: seconds }) => seconds]);
  const rows = [
    ...parts.map((part) => row(part, percent(sum(part.seconds) / (total || 1)))),
    ...(queue.seconds.length > 0 ? [row(queue, '')] : []),
  ];
  return h(
    'section',
    { className: 'panel', id: 'time' },
    h('h2', '', 'Where the time went'),
    timeBar(parts),
    table('figures', ['Phase', 'Share', 'Total', 'Median', '95th'], rows),
  );
}
