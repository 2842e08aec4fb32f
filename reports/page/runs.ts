/** Several runs side by side. The page below shows the chosen one. */
import { scoreboard } from '../../core/scoreboard';
import type { Overview } from '../data';
import { cells, h, table } from './dom';
import { counted, decimal, signed, whole } from './format';
import { go } from './state';

export function runsView({ runs = [], trials }: Overview, chosen: string): HTMLElement {
  const rows = runs.map(({ name, comparison }) => {
    const { scored, mean_reward } = scoreboard(trials.filter(({ run }) => run === name));
    const { difference = null, interval, tasks = 0, changed = [] } = comparison ?? {};
    const row = cells(
      h('button', { className: 'link', ariaPressed: String(name === chosen) }, name),
      whole(scored),
      decimal(mean_reward),
      signed(difference),
      interval ? `${signed(interval[0])} to ${signed(interval[1])}` : '–',
      comparison ? `${whole(changed.length)} of ${counted(tasks, 'task')}` : '–',
    );
    return h(
      'tr',
      { className: name === chosen ? 'chosen' : '', onclick: () => go({ run: name, trial: '' }) },
      ...row,
    );
  });
  const headings = ['Run', 'Scored', 'Mean reward', 'Against the first, by task', '95% interval', 'Changed'];
  return h('section', { className: 'panel', id: 'runs' }, table('figures clickable', headings, rows));
}
