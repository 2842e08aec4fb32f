/** Finished trials: their figures, and the lists under them. */
import type { TrialRow } from '../data';
import { h, type Child } from './dom';
import { whole } from './format';
import { filtered, FILTERS, taskList, trialList, type Listing } from './lists';
import { go, type State } from './state';
import { summary } from './summary';

const TONES = {
  pass: 'reward 1',
  partial: 'partial',
  miss: 'reward 0',
  failed: 'failed',
  aborted: 'aborted',
};

/** Every word must occur in the task, the id, a label or the error. */
function matching(trials: TrialRow[], search: string): TrialRow[] {
  const ofTask = trials.filter(({ task }) => task === search);
  if (ofTask.length > 0) return ofTask;
  const words = search.toLowerCase().split(/\s+/);
  return trials.filter(({ task, id, labels, error }) => {
    const terms = Object.entries(labels).map(([key, value]) => `${key}=${value}`);
    const text = [task, id, ...terms, error?.message].join(' ').toLowerCase();
    return words.every((word) => text.includes(word));
  });
}

function toolbar(trials: TrialRow[], state: State): HTMLElement {
  const choice = (isOn: boolean, change: Partial<State>, ...label: Child[]): HTMLElement =>
    h('button', { ariaPressed: String(isOn), onclick: () => go(change) }, ...label);
  const views = Object.entries({ tasks: 'By task', trials: 'Trials' }).map(([view, label]) =>
    choice(state.view === view, { view, sort: '' }, label),
  );
  const filters = Object.keys(FILTERS).map((show) => {
    const { length } = filtered(trials, { ...state, show });
    const isOn = state.show === show;
    return (
      (isOn || length > 0) &&
      choice(isOn, { show: isOn ? '' : show }, show, h('small', { title: 'trials' }, whole(length)))
    );
  });
  const cause = state.cause && choice(true, { cause: '' }, `${state.cause} ✕`);
  const legend = Object.entries(TONES).map(([tone, label]) => h('span', '', h('i', `swatch ${tone}`), label));
  return h(
    'div',
    'toolbar',
    h('div', 'views', ...views),
    h('div', 'filters', cause, ...filters),
    h('div', 'legend', ...legend),
  );
}

export function resultsView(all: TrialRow[], state: State): Listing {
  const trials = matching(all, state.search);
  const listed = filtered(trials, state);
  const { elements, order } =
    state.view === 'trials' ? trialList(listed, state.sort) : taskList(trials, new Set(listed), state.sort);
  const list = listed.length > 0 ? elements : [h('p', 'empty', 'No trial matches.')];
  const panel = h('section', { className: 'panel', id: 'list' }, toolbar(trials, state), ...list);
  return { elements: [...summary(trials, state), panel], order };
}
